"""The parts that families share. They hold no cache, and compute only through the back end, which may replay it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from transom.description.spec import ModelSpec
from transom.models.interface import LayerBatch, Weights
from transom_kernels.geometry import HeadNorms

if TYPE_CHECKING:
    from torch import Tensor


class Linear:
    """Projections of one input, fused into one matrix.

    Across ranks, either the outputs are dealt out in runs of `output_unit`, or the inputs in runs of `input_unit`.
    """

    def __init__(
        self,
        weights: Weights,
        outputs: dict[str, int],
        inputs: int,
        *,
        bias: bool = False,
        output_unit: int = 0,
        input_unit: int = 0,
        exact: bool = False,
    ) -> None:
        self._ops = weights.backend
        self._sum_over_ranks = weights.shard.sum if input_unit else None
        matrices = {f"{name}.weight": size for name, size in outputs.items()}
        self._matrix = weights.matrix(matrices, inputs, output_unit=output_unit, input_unit=input_unit, exact=exact)
        biases = {f"{name}.bias": size for name, size in outputs.items()}
        self._bias = weights.vector(biases, output_unit).to(self._ops.activation_dtype) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        y = self._matrix.linear(x)  # [rows, outputs]
        if self._sum_over_ranks:
            y = self._sum_over_ranks(y)
        if self._bias is not None:
            y = self._ops.plain(y.add_, self._bias)
        return y


class Attention:
    """Grouped-query attention with RoPE. The batch says which keys each row sees, and where they are kept."""

    def __init__(
        self,
        spec: ModelSpec,
        index: int,
        weights: Weights,
        *,
        norms: HeadNorms | None = None,
        sinks: Tensor | None = None,
        scale_queries: Callable[[Tensor, Tensor], Tensor] | None = None,  # by their positions
    ) -> None:
        self._ops = weights.backend
        self._scale = spec.attention_scale
        self._softcap = spec.attention_softcap
        self._norms = norms
        self._sinks = sinks
        self._scale_queries = scale_queries

        name = f"layers.{index}.self_attn"
        layer = spec.layers[index]
        kv = layer.kv
        projections = {f"{name}.q_proj": layer.query_heads * kv.key_width}
        if layer.shares_cache:
            weights.discard(f"{name}.k_", f"{name}.v_")  # some checkpoints still carry them
        else:
            projections[f"{name}.k_proj"] = kv.heads * kv.key_width
            if not kv.rotated:  # otherwise keys and values come from one projection
                projections[f"{name}.v_proj"] = kv.heads * kv.value_width
        self._qkv = Linear(weights, projections, spec.hidden_size, bias=spec.attention_bias, output_unit=kv.key_width)
        self._out = Linear(
            weights,
            {f"{name}.o_proj": spec.hidden_size},
            layer.query_heads * kv.value_width,
            bias=spec.attention_bias,
            input_unit=kv.value_width,
        )

    def __call__(self, x: Tensor, batch: LayerBatch) -> Tensor:
        ops = self._ops
        qkv = self._qkv(x)  # [rows, queries + keys + values]
        # One kernel norms each head, applies RoPE, and writes the keys and values to the cache.
        q = ops.rotate_and_store(qkv, self._norms, batch.rotation, batch.pages, batch.written)  # [rows, heads, width]
        del qkv  # the largest tensor here, and a step's peak is measured to size the cache
        batch.report(q)
        q = batch.keep_output_rows(q)  # [kept rows, heads, width]
        if self._scale_queries:
            q = ops.plain(self._scale_queries, q, batch.queries.position)
        mixed = ops.attend(q, batch.pages, batch.queries, self._scale, self._softcap, self._sinks)
        return self._out(mixed)  # [kept rows, hidden]


class ModelHeadNorms(NamedTuple):
    """The norms on the heads of a whole model."""

    layers: list[HeadNorms]
    key_gains: dict[str, Tensor]  # by the name of a kind of cache, those of the last layer that owns one


def read_head_norms(
    spec: ModelSpec, weights: Weights, *, values: bool = False, key_gains: Mapping[str, Tensor] | None = None
) -> ModelHeadNorms:
    """Norms on queries and keys, and with `values` on those too.

    A layer that shares a cache needs its owner's gain on keys. Where the owners are another model's layers, as a
    drafter's are, `key_gains` gives theirs.
    """
    key_gains = dict(key_gains or {})
    norms = []
    for index, layer in enumerate(spec.layers):
        name = f"layers.{index}.self_attn"
        if not layer.shares_cache:
            key_gains[layer.cache.name] = weights.gain(f"{name}.k_norm", layer.kv.key_width)
        gains = weights.gain(f"{name}.q_norm", layer.kv.key_width).repeat(2, 1)  # [queries and keys, width]
        gains[1].copy_(key_gains[layer.cache.name])
        norms.append(HeadNorms(gains=gains, eps=spec.norm_eps, values=values))
    return ModelHeadNorms(norms, key_gains)


class GatedMLP:
    """`down(activation(gate(x)) * up(x))`."""

    def __init__(self, spec: ModelSpec, index: int, weights: Weights) -> None:
        self._ops = weights.backend
        self._activation = spec.activation
        name = f"layers.{index}.mlp"
        hidden = spec.hidden_size
        width = spec.mlp_sizes[index]
        unit = weights.shard.unit_for(width)
        gate_and_up = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        self._gate_up = Linear(weights, gate_and_up, hidden, bias=spec.mlp_bias, output_unit=unit)
        self._down = Linear(weights, {f"{name}.down_proj": hidden}, width, bias=spec.mlp_bias, input_unit=unit)

    def __call__(self, x: Tensor) -> Tensor:
        gate_up = self._gate_up(x)  # [rows, 2 * width]
        gated = self._ops.gated(gate_up, self._activation)  # [rows, width]
        return self._down(gated)  # [rows, hidden]


class Experts:
    """Gated MLPs, of which each row takes a few. Across ranks, each one's width is dealt out."""

    def __init__(self, spec: ModelSpec, name: str, weights: Weights, *, bias: bool) -> None:
        self._ops = weights.backend
        self._spec = spec
        self._sum_over_ranks = weights.shard.sum
        total = spec.experts.total
        width = spec.experts.width
        hidden = spec.hidden_size
        own = weights.shard.part(width, weights.shard.unit_for(width))
        self._width = len(own)
        own_rows = [range(half * width + own.start, half * width + own.stop) for half in range(2 * total)]
        self._gate_up = weights.expert_matrices(f"{name}.gate_up_proj", (total, 2 * width, hidden), rows=own_rows)
        self._down = weights.expert_matrices(f"{name}.down_proj", (total, hidden, width), columns=own)
        self._gate_up_bias: Tensor | None = None
        self._down_bias: Tensor | None = None
        if bias:
            whole = weights.tensor(f"{name}.gate_up_proj_bias", total, 2 * width).view(total, 2, width)
            self._gate_up_bias = whole[:, :, own.start : own.stop].flatten(1)
            self._down_bias = weights.tensor(f"{name}.down_proj_bias", total, hidden)
            if weights.shard.rank > 0:  # the ranks' results are summed, so only one may add it
                self._down_bias.zero_()

    def __call__(self, x: Tensor, scores: Tensor, scales: Tensor | None = None) -> Tensor:
        """`scores` is the router's `[rows, experts]`, and `scales` has a factor for each expert's share."""
        ops = self._ops
        experts, shares = ops.route(scores, self._spec.experts.chosen, scales)  # each [rows, chosen]
        gate_up = self._gate_up.grouped(x, experts, 2 * self._width)  # [rows * chosen, 2 * width]
        gate_up = self._biased(gate_up, self._gate_up_bias, experts)
        gated = ops.gated(gate_up, self._spec.activation)  # [rows * chosen, width]
        y = self._down.grouped(gated, experts, self._spec.hidden_size)  # [rows * chosen, hidden]
        y = self._biased(y, self._down_bias, experts)
        return self._sum_over_ranks(ops.mix(y, shares))  # [rows, hidden]

    def _biased(self, y: Tensor, bias: Tensor | None, experts: Tensor) -> Tensor:
        if bias is None:
            return y
        return self._ops.plain(lambda: y.add_(bias[experts.flatten()]))
