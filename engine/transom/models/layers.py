"""The layers that families share. They hold no cache, and compute only through the back end, which may replay it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from transom_kernels.geometry import HeadNorms

if TYPE_CHECKING:
    from torch import Tensor

    from transom.description.spec import ModelSpec
    from transom.loading.weights import Weights
    from transom.runner.batch import LayerBatch


class Linear:
    """Projections of one input, fused into one matrix.

    Across ranks, either the outputs are dealt out in runs of `output_unit`, or the inputs in runs of `input_unit`.
    """

    def __init__(
        self,
        weights: Weights,
        outputs: dict[str, int],
        inputs: int,
        bias: bool = False,
        *,
        output_unit: int = 0,
        input_unit: int = 0,
        exact: bool = False,
    ) -> None:
        self._ops, self._sum = weights.backend, weights.shard.sum if input_unit else None
        named = {f"{name}.weight": size for name, size in outputs.items()}
        self._matrix = weights.matrix(named, inputs, output_unit, input_unit, exact)
        biases = {f"{name}.bias": size for name, size in outputs.items()}
        self._bias = weights.vector(biases, output_unit).to(self._ops.activation_dtype) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        y = self._matrix.linear(x)
        y = self._sum(y) if self._sum else y
        return y if self._bias is None else self._ops.plain(y.add_, self._bias)


class Attention:
    def __init__(
        self,
        spec: ModelSpec,
        index: int,
        weights: Weights,
        norms: HeadNorms | None = None,
        sinks: Tensor | None = None,
        scale_queries: Callable[[Tensor, Tensor], Tensor] | None = None,  # by their positions
    ) -> None:
        self._ops, self._spec = weights.backend, spec
        self.norms, self._sinks, self._scale_queries = norms, sinks, scale_queries
        layer, name, bias = spec.layers[index], f"layers.{index}.self_attn", spec.attention_bias
        heads, kv = layer.query_heads, layer.kv
        projections = {f"{name}.q_proj": heads * kv.key_width}
        if layer.shares_cache:
            weights.discard(f"{name}.k_", f"{name}.v_")  # some checkpoints still carry them
        else:
            projections[f"{name}.k_proj"] = kv.heads * kv.key_width
            projections |= {} if kv.rotated else {f"{name}.v_proj": kv.heads * kv.value_width}
        self._qkv = Linear(weights, projections, spec.hidden_size, bias, output_unit=kv.key_width)
        narrowing = {f"{name}.o_proj": spec.hidden_size}
        self._out = Linear(weights, narrowing, heads * kv.value_width, bias, input_unit=kv.value_width)

    def __call__(self, x: Tensor, layer: LayerBatch) -> Tensor:
        ops, spec = self._ops, self._spec
        q = layer.attending(ops.rotate_and_store(self._qkv(x), self.norms, layer.rotation, layer.pages, layer.written))
        if self._scale_queries:
            q = ops.plain(self._scale_queries, q, layer.queries.position)
        mixed = ops.attend(q, layer.pages, layer.queries, spec.attention_scale, spec.attention_softcap, self._sinks)
        return self._out(mixed)


def head_norms(spec: ModelSpec, index: int, weights: Weights, values: bool) -> HeadNorms:
    """A layer that shares a cache takes the keys' gain from its owner."""
    layer = spec.layers[index]
    names = [f"layers.{index}.self_attn.{norm}" for norm in ("q_norm", "k_norm")]
    if not layer.shares_cache:
        weights.key_gains[layer.cache.name] = weights.gain(names[1], layer.kv.key_width)
    gains = weights.stacked([weights.gain(names[0], layer.kv.key_width), weights.key_gains[layer.cache.name]])
    return HeadNorms(gains, spec.norm_eps, values)


class GatedMLP:
    def __init__(self, spec: ModelSpec, index: int, weights: Weights) -> None:
        self._ops, self._activation, name = weights.backend, spec.activation, f"layers.{index}.mlp"
        hidden, width, unit = spec.hidden_size, spec.mlp_sizes[index], weights.shard.unit_for(spec.mlp_sizes[index])
        widening = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        self.gate_up = Linear(weights, widening, hidden, spec.mlp_bias, output_unit=unit)
        self._down = Linear(weights, {f"{name}.down_proj": hidden}, width, spec.mlp_bias, input_unit=unit)

    def __call__(self, x: Tensor) -> Tensor:
        return self.finish(self.gate_up(x))

    def finish(self, gate_up: Tensor) -> Tensor:
        return self._down(self._ops.gated(gate_up, self._activation))


class Experts:
    """Gated MLPs, of which each row takes a few. Across ranks, each one's width is dealt out."""

    def __init__(self, spec: ModelSpec, name: str, weights: Weights, bias: bool) -> None:
        self._ops, self._spec, self._sum = weights.backend, spec, weights.shard.sum
        (total, _, width), hidden = spec.experts, spec.hidden_size
        own = weights.shard.span(width, weights.shard.unit_for(width))
        halves = [range(half * width + own.start, half * width + own.stop) for half in range(2 * total)]
        self._width = len(own)
        self._gate_up = weights.stack(f"{name}.gate_up_proj", (total, 2 * width, hidden), rows=halves)
        self._down = weights.stack(f"{name}.down_proj", (total, hidden, width), columns=own)
        self._biases: list[Tensor] = []
        if bias:
            first = weights.tensor(f"{name}.gate_up_proj_bias", total, 2 * width).view(total, 2, width)
            second = weights.tensor(f"{name}.down_proj_bias", total, hidden) * (weights.shard.rank == 0)
            self._biases = [first[:, :, own.start : own.stop].flatten(1), second]

    def __call__(self, x: Tensor, scores: Tensor, scales: Tensor | None = None) -> Tensor:
        experts, shares = self._ops.route(scores, self._spec.experts.chosen, scales)
        wide = self._biased(self._gate_up.grouped(x, experts, 2 * self._width), 0, experts)
        y = self._down.grouped(self._ops.gated(wide, self._spec.activation), experts, self._spec.hidden_size)
        return self._sum(self._ops.mix(self._biased(y, 1, experts), shares))

    def _biased(self, y: Tensor, which: int, experts: Tensor) -> Tensor:
        return self._ops.plain(lambda: y.add_(self._biases[which][experts.flatten()])) if self._biases else y


class Block:
    """`x += attention(norm(x))`, then `x += mlp(norm(x))`. Gemma's also norm each update.

    Each add is fused with the norm that follows it, so the stream travels with its norm.
    """

    def __init__(
        self,
        spec: ModelSpec,
        index: int,
        weights: Weights,
        attention: Attention,
        mlp: Callable[[Tensor], Tensor],
        norms_updates: bool = False,
    ) -> None:
        def gain(name: str) -> Tensor:
            return weights.gain(f"layers.{index}.{name}_layernorm", spec.hidden_size)

        self.ops, self.eps, self.attention, self.mlp = weights.backend, spec.norm_eps, attention, mlp
        self.before_attention = gain("input")
        self.before_mlp = gain("pre_feedforward" if norms_updates else "post_attention")
        self.after_attention = gain("post_attention") if norms_updates else None
        self.after_mlp = gain("post_feedforward") if norms_updates else None

    def attend(self, stream: Tensor, normed: Tensor, layer: LayerBatch) -> tuple[Tensor, Tensor]:
        update, stream = self.attention(normed, layer), layer.keep_output_rows(stream)
        return stream, self.ops.add_norm(stream, update, self.after_attention, self.before_mlp, self.eps)

    def feed_forward(self, stream: Tensor, normed: Tensor, own_input: Tensor | None, next_gain: Tensor) -> Tensor:
        """Updates the stream in place, and returns its norm."""
        return self.ops.add_norm(stream, self.mlp(normed), self.after_mlp, next_gain, self.eps)
