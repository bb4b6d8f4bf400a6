"""Gemma 3n. Its AltUp carries four residual streams: it predicts them all, runs the block on one, and corrects all."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import TYPE_CHECKING

from transom.description.spec import LayerSpec, ModelSpec
from transom.errors import StartupError
from transom.models.config import Config
from transom.models.decoder import Decoder
from transom.models.layers import Attention, Block, GatedMLP, Linear
from transom.models.per_layer import PerLayerGemma, PerLayerInputs, PerLayerUpdate

if TYPE_CHECKING:
    from torch import Tensor

    from transom.loading.weights import Weights
    from transom.runner.batch import Batch, LayerBatch


@dataclass(frozen=True, kw_only=True)
class Gemma3nSpec(ModelSpec):
    streams: int
    laurel_rank: int
    scales_output: bool
    sparsities: tuple[float, ...]


class Gemma3n(PerLayerGemma):
    name = "gemma3n"
    _vocab_size, _trained_length, _period, _kv_heads = 262_400, 32_768, 5, 2

    def describe(self, config: Config) -> ModelSpec:
        spec = self._with_sharing(config, shared=15, per_layer_width=256)
        count, hidden = len(spec.layers), spec.hidden_size
        streams, rank = config.count("altup_num_inputs", 4), config.count("laurel_rank", 64)
        sparsities = config.get("activation_sparsity_pattern", [0.95 * (count > 10 > i) for i in range(count)])
        if config.values.get("altup_active_idx") or not isinstance(sparsities, list) or len(sparsities) != count:
            raise StartupError("Gemma 3n needs altup_active_idx = 0, and an activation sparsity for each layer.")
        spec = replace(spec, other_parameters=2 * hidden * ((streams - 1) * hidden + count * rank))
        scales_output = config.flag("altup_correct_scale", True)
        return Gemma3nSpec(
            **vars(spec), streams=streams, laurel_rank=rank, scales_output=scales_output, sparsities=tuple(sparsities)
        )

    def build(self, spec: ModelSpec, weights: Weights) -> Decoder:
        assert isinstance(spec, Gemma3nSpec)
        blocks = [_Block(spec, i, weights, self._attention(spec, i, weights)) for i in range(len(spec.layers))]
        return _Decoder(spec, weights, blocks)

    def _layer(self, config: Config, index: int, kind: str) -> LayerSpec:
        return replace(super()._layer(config, index, kind), bidirectional_spans=False)

    def _softcaps(self, config: Config) -> tuple[float | None, float | None]:
        return None, config.softcap("final_logit_softcapping", 30)


class _Decoder(Decoder):
    def __init__(self, spec: Gemma3nSpec, weights: Weights, blocks: list[_Block]) -> None:
        super().__init__(spec, weights)
        self._blocks, self._inputs, hidden = blocks, PerLayerInputs(spec, weights), spec.hidden_size
        self._widen, self._narrow = (
            [Linear(weights, {f"altup_{name}.{i}": hidden}, hidden) for i in range(spec.streams - 1)]
            for name in ("projections", "unembed_projections")
        )

    def __call__(self, stream: Tensor, batch: Batch) -> Tensor:
        ops, inputs = self.ops, self._inputs(stream, batch)
        streams = ops.plain(_levelled, stream, *(project(stream) for project in self._widen))
        for block, layer, own in zip(self._blocks, batch.layers, inputs, strict=True):
            streams = block(streams, own, layer)
        others = (project(x) for project, x in zip(self._narrow, streams[1:], strict=True))
        mean = ops.plain(lambda *each: _levelled(*each).mean(dim=0), streams[0], *others)
        return ops.norm(mean, self.final_gain, self.spec.norm_eps)


def _levelled(first: Tensor, *others: Tensor) -> Tensor:
    """`[streams, rows, hidden]`, with the others scaled to the first's magnitude."""

    def power(x: Tensor) -> Tensor:
        return x.float().square().mean(dim=1, keepdim=True)

    streams = first.repeat(1 + len(others), 1, 1)
    for stream, x in zip(streams[1:], others, strict=True):
        stream.copy_(x * (power(first) / power(x).clamp(min=1e-5)).sqrt())
    return streams


class _Block(Block):
    def __init__(self, spec: Gemma3nSpec, index: int, weights: Weights, attention: Attention) -> None:
        self._gated_mlp, self._shard, self._width = GatedMLP(spec, index, weights), weights.shard, spec.mlp_sizes[index]
        mlp = self._sparse_mlp if spec.sparsities[index] else self._gated_mlp
        super().__init__(spec, index, weights, attention, mlp, norms_updates=True)
        self._cutoff = NormalDist().inv_cdf(spec.sparsities[index] or 0.5)
        self._per_layer = PerLayerUpdate(spec, index, weights)
        hidden, n, altup, laurel = spec.hidden_size, spec.streams, f"layers.{index}.altup", f"layers.{index}.laurel"
        self._laurel_in = Linear(weights, {f"{laurel}.linear_left": spec.laurel_rank}, hidden)
        self._laurel_out = Linear(weights, {f"{laurel}.linear_right": hidden}, spec.laurel_rank)
        self._laurel_gain = weights.gain(f"{laurel}.post_laurel_norm", hidden)
        self._router_gain = weights.gain(f"{altup}.router_norm", hidden) / hidden
        self._router = Linear(weights, {f"{altup}.modality_router": n}, hidden, exact=True)
        self._prediction = weights.tensor(f"{altup}.prediction_coefs.weight", n * n, n).T
        self._correction = weights.tensor(f"{altup}.correction_coefs.weight", n, n).T
        self._output_scale = weights.tensor(f"{altup}.correct_output_scale", hidden) ** spec.scales_output

    def __call__(self, streams: Tensor, own_input: Tensor, layer: LayerBatch) -> Tensor:
        ops, eps = self.ops, self.eps
        predicted = ops.plain(self._predict, streams, self._route(streams[0]))
        normed = ops.norm(predicted[0], self.before_attention, eps)
        update = self.attention(normed, layer)
        predicted, normed = layer.keep_output_rows(predicted, dim=1), layer.keep_output_rows(normed)
        laurel = ops.norm(self._laurel_out(self._laurel_in(normed)), self._laurel_gain, eps)
        active = ops.plain(lambda first: first + normed + laurel, predicted[0])
        before_mlp = ops.add_norm(active, update, self.after_attention, self.before_mlp, eps, 0.5**0.5)
        routed = ops.add_norm(active, self.mlp(before_mlp), self.after_mlp, self._router_gain, eps)
        corrected = ops.plain(self._correct, predicted, active, self._router(routed))
        scaled = ops.plain(lambda: (corrected[0] * self._output_scale).to(corrected.dtype))
        ops.plain(corrected[1:].add_, ops.norm(self._per_layer(scaled, own_input), self._per_layer.gain, eps))
        return corrected

    def _route(self, x: Tensor) -> Tensor:
        return self._router(self.ops.norm(x, self._router_gain, self.eps))

    def _predict(self, streams: Tensor, routes: Tensor) -> Tensor:
        mixing = (routes.float().tanh() @ self._prediction).unflatten(1, (len(streams), -1))  # [rows, to, from]
        return streams.add(mixing.to(streams.dtype).bmm(streams.transpose(0, 1)).transpose(0, 1)).contiguous()

    def _correct(self, predicted: Tensor, active: Tensor, routes: Tensor) -> Tensor:
        shares = (routes.float().tanh() @ self._correction + 1).T.to(active.dtype)  # [streams, rows]
        return (predicted + shares[:, :, None] * (active - predicted[0])).contiguous()

    def _sparse_mlp(self, x: Tensor) -> Tensor:
        """Only what a gate has above a quantile of its row's fitted normal distribution counts."""
        gate_up = self._gated_mlp.gate_up(x)
        gate = gate_up[:, : gate_up.shape[1] // 2]

        def mean(of: Callable[[], Tensor]) -> Tensor:
            return self._shard.sum(self.ops.plain(lambda: of().sum(dim=1, keepdim=True) / self._width))

        centre = mean(gate.float)
        variance = mean(lambda: (gate - centre).square())
        self.ops.plain(lambda: gate.sub_(centre + self._cutoff * variance.sqrt()).relu_())
        return self._gated_mlp.finish(gate_up)
