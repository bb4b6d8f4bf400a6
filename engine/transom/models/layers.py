"""The layers that families share. They hold no cache, and compute only through the back end, which may replay it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from transom.loading.weights import Weights
    from transom.models.spec import ModelSpec
    from transom.runner.batch import Batch
    from transom_kernels.reference.backend import Backend


class Linear:
    """Projections of one input, fused into one matrix."""

    def __init__(self, weights: Weights, outputs: dict[str, int], inputs: int, bias: bool) -> None:
        self._ops = weights.backend
        self._matrix = weights.matrix({f"{name}.weight": size for name, size in outputs.items()}, inputs)
        self._bias = weights.bias({f"{name}.bias": size for name, size in outputs.items()}) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        y = self._matrix.linear(x)
        return y if self._bias is None else self._ops.shift(y, self._bias)


class Attention:
    def __init__(self, spec: ModelSpec, index: int, weights: Weights, qk_gains: Tensor | None = None) -> None:
        self._ops, self._spec, self._index, self._qk_gains = weights.backend, spec, index, qk_gains
        heads, kv, name = spec.layers[index].query_heads, spec.layers[index].kv, f"layers.{index}.self_attn"
        projections = {
            f"{name}.q_proj": heads * kv.key_width,
            f"{name}.k_proj": kv.heads * kv.key_width,
            f"{name}.v_proj": kv.heads * kv.value_width,
        }
        self._qkv = Linear(weights, projections, spec.hidden_size, spec.attention_bias)
        self._out = Linear(weights, {f"{name}.o_proj": spec.hidden_size}, heads * kv.value_width, spec.attention_bias)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        spec, layer = self._spec, batch.layers[self._index]
        q = self._ops.rotate_and_store(
            self._qkv(x), self._qk_gains, spec.norm_eps, layer.rotation, layer.pages, layer.written
        )
        mixed = self._ops.attend(
            layer.continuing(q), layer.pages, layer.queries, spec.attention_scale, spec.attention_softcap
        )
        return self._out(mixed)


class GatedMLP:
    def __init__(self, spec: ModelSpec, index: int, weights: Weights) -> None:
        self._ops, self._activation, name = weights.backend, spec.activation, f"layers.{index}.mlp"
        widening = {f"{name}.gate_proj": spec.mlp_size, f"{name}.up_proj": spec.mlp_size}
        self._gate_up = Linear(weights, widening, spec.hidden_size, spec.mlp_bias)
        self._down = Linear(weights, {f"{name}.down_proj": spec.hidden_size}, spec.mlp_size, spec.mlp_bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._ops.gated(self._gate_up(x), self._activation))


@dataclass
class Block:
    """`x += norm(attention(norm(x)))`, then `x += norm(mlp(norm(x)))`. The outer norms are optional."""

    ops: Backend
    index: int
    eps: float
    attention: Attention
    mlp: GatedMLP
    before_attention: Tensor
    before_mlp: Tensor
    after_attention: Tensor | None = None
    after_mlp: Tensor | None = None

    def __call__(self, stream: Tensor, normed: Tensor, next_gain: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Takes and returns the stream with its norm, since each add is fused with the norm that follows it."""
        update = self.attention(normed, batch)
        stream = batch.layers[self.index].continuing(stream)
        update = self.mlp(self.ops.add_norm(stream, update, self.after_attention, self.before_mlp, self.eps))
        return stream, self.ops.add_norm(stream, update, self.after_mlp, next_gain, self.eps)
