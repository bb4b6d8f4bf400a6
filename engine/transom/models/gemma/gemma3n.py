"""Gemma 3n. Its AltUp carries four residual streams: it predicts them all, runs the layer on one, and corrects all."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import TYPE_CHECKING

from transom.description.spec import ModelSpec
from transom.errors import StartupError
from transom.models.config import Config
from transom.models.decoder import Decoder
from transom.models.family import Family
from transom.models.gemma.config import (
    GemmaDefaults,
    gemma_layer,
    gemma_spec,
    local_or_global_rope,
    with_per_layer_embeddings,
    with_shared_caches,
)
from transom.models.gemma.gguf_dialects import GEMMA3N_GGUF
from transom.models.gemma.per_layer import PerLayerInputs, PerLayerUpdate
from transom.models.gemma.towers import AUDIO_MODULES, VISION_MODULES
from transom.models.interface import Batch, LayerBatch, Weights
from transom.models.layers import Attention, GatedMLP, Linear, read_head_norms
from transom_kernels.geometry import HeadNorms

if TYPE_CHECKING:
    from torch import Tensor

_DEFAULTS = GemmaDefaults(vocab_size=262_400, trained_length=32_768, period=5, window=512, kv_heads=2, logit_softcap=30)
_SPARSE_LAYERS = 10  # by default the first ones, in a model that has more


@dataclass(frozen=True, kw_only=True)
class Gemma3nSpec(ModelSpec):
    """Adds the sizes of AltUp and LAuReL, and the sparsity of each MLP."""

    streams: int
    laurel_rank: int
    scales_output: bool
    sparsities: tuple[float, ...]  # for each layer, the share of its gates that are cut to zero


class Gemma3nDecoder(Decoder):
    """Projects the embeddings to several streams, runs the layers on them, and averages them again."""

    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        assert isinstance(spec, Gemma3nSpec)
        norms = read_head_norms(spec, weights, values=True).layers
        self._layers = [Gemma3nLayer(spec, index, weights, norms[index]) for index in range(len(spec.layers))]
        super().__init__(spec, weights)
        self._per_layer_inputs = PerLayerInputs(spec, weights)
        hidden = spec.hidden_size
        others = range(spec.streams - 1)
        self._to_streams = [Linear(weights, {f"altup_projections.{i}": hidden}, hidden) for i in others]
        self._from_streams = [Linear(weights, {f"altup_unembed_projections.{i}": hidden}, hidden) for i in others]

    def __call__(self, stream: Tensor, batch: Batch) -> Tensor:
        ops = self.ops
        own_inputs = self._per_layer_inputs(stream, batch)
        projected = [project(stream) for project in self._to_streams]
        streams = ops.plain(lambda: _levelled(stream, projected))  # [streams, rows, hidden]
        for layer, layer_batch, own_input in zip(self._layers, batch.layers, own_inputs, strict=True):
            streams = layer(streams, own_input, layer_batch)
        restored = [project(x) for project, x in zip(self._from_streams, streams[1:], strict=True)]
        mean = ops.plain(lambda: _levelled(streams[0], restored).mean(dim=0))  # [output rows, hidden]
        return ops.norm(mean, self.final_gain, self.spec.norm_eps)


class Gemma3nLayer:
    """A Gemma layer on the first stream, with a low-rank path (LAuReL) beside its attention, inside AltUp."""

    def __init__(self, spec: Gemma3nSpec, index: int, weights: Weights, norms: HeadNorms) -> None:
        self._ops = weights.backend
        self._eps = spec.norm_eps
        name = f"layers.{index}"
        hidden = spec.hidden_size
        self._attention = Attention(spec, index, weights, norms=norms)
        self._mlp = _SparseMLP(spec, index, weights) if spec.sparsities[index] else GatedMLP(spec, index, weights)
        self._per_layer = PerLayerUpdate(spec, index, weights)
        self._input_gain = weights.gain(f"{name}.input_layernorm", hidden)
        self._after_attention = weights.gain(f"{name}.post_attention_layernorm", hidden)
        self._before_mlp = weights.gain(f"{name}.pre_feedforward_layernorm", hidden)
        self._after_mlp = weights.gain(f"{name}.post_feedforward_layernorm", hidden)

        self._laurel_in = Linear(weights, {f"{name}.laurel.linear_left": spec.laurel_rank}, hidden)
        self._laurel_out = Linear(weights, {f"{name}.laurel.linear_right": hidden}, spec.laurel_rank)
        self._laurel_gain = weights.gain(f"{name}.laurel.post_laurel_norm", hidden)

        streams = spec.streams
        self._router_gain = weights.gain(f"{name}.altup.router_norm", hidden) / hidden
        self._router = Linear(weights, {f"{name}.altup.modality_router": streams}, hidden, exact=True)
        self._prediction = weights.tensor(f"{name}.altup.prediction_coefs.weight", streams**2, streams)
        self._correction = weights.tensor(f"{name}.altup.correction_coefs.weight", streams, streams)
        self._output_scale = weights.tensor(f"{name}.altup.correct_output_scale", hidden)
        if not spec.scales_output:  # it is saved all the same
            self._output_scale.fill_(1)

    def __call__(self, streams: Tensor, own_input: Tensor, batch: LayerBatch) -> Tensor:
        ops = self._ops
        eps = self._eps
        routes = self._router(ops.norm(streams[0], self._router_gain, eps))  # [rows, streams]
        predicted = ops.plain(self._predict, streams, routes)  # [streams, rows, hidden]

        normed = ops.norm(predicted[0], self._input_gain, eps)  # [rows, hidden]
        update = self._attention(normed, batch)  # [kept rows, hidden]
        predicted = batch.keep_output_rows(predicted, dim=1)
        normed = batch.keep_output_rows(normed)
        laurel = ops.norm(self._laurel_out(self._laurel_in(normed)), self._laurel_gain, eps)
        active = ops.plain(lambda first: first + normed + laurel, predicted[0])
        mlp_input = ops.add_norm(active, update, self._after_attention, self._before_mlp, eps, 0.5**0.5)
        router_input = ops.add_norm(active, self._mlp(mlp_input), self._after_mlp, self._router_gain, eps)

        corrected = ops.plain(self._correct, predicted, active, self._router(router_input))
        scaled = ops.plain(lambda: (corrected[0] * self._output_scale).to(corrected.dtype))
        update = ops.norm(self._per_layer(scaled, own_input), self._per_layer.gain, eps)
        ops.plain(corrected[1:].add_, update)  # every stream but the first
        return corrected  # [streams, kept rows, hidden]

    def _predict(self, streams: Tensor, routes: Tensor) -> Tensor:
        mixing = _coefficients(routes, self._prediction).unflatten(1, (len(streams), -1))  # [rows, to, from]
        mixed = mixing.to(streams.dtype).bmm(streams.transpose(0, 1))  # [rows, streams, hidden]
        return streams.add(mixed.transpose(0, 1)).contiguous()

    def _correct(self, predicted: Tensor, active: Tensor, routes: Tensor) -> Tensor:
        shares = (_coefficients(routes, self._correction) + 1).T.to(active.dtype)  # [streams, rows]
        return (predicted + shares[:, :, None] * (active - predicted[0])).contiguous()


class _SparseMLP(GatedMLP):
    """A gate counts only by what it has above a quantile of the normal distribution that fits its row."""

    def __init__(self, spec: Gemma3nSpec, index: int, weights: Weights) -> None:
        super().__init__(spec, index, weights)
        self._shard = weights.shard
        self._width = spec.mlp_sizes[index]
        self._cutoff = NormalDist().inv_cdf(spec.sparsities[index])  # in standard deviations

    def __call__(self, x: Tensor) -> Tensor:
        gate_up = self._gate_up(x)  # [rows, 2 * width]
        gate = gate_up[:, : gate_up.shape[1] // 2]
        centre = self._row_means(gate.float)  # [rows, 1]
        variance = self._row_means(lambda: (gate - centre).square())
        self._ops.plain(lambda: gate.sub_(centre + self._cutoff * variance.sqrt()).relu_())
        return self._down(self._ops.gated(gate_up, self._activation))  # [rows, hidden]

    def _row_means(self, values: Callable[[], Tensor]) -> Tensor:
        """Means over the whole width, of which each rank has a part."""
        return self._shard.sum(self._ops.plain(lambda: values().sum(dim=1, keepdim=True) / self._width))


def _coefficients(routes: Tensor, weight: Tensor) -> Tensor:
    """`tanh(routes) @ weight.T`, spelled out because torch's product rounds a row differently in different batches."""
    return (routes.float().tanh()[:, None, :] * weight).sum(dim=2)  # [rows, outputs]


def _levelled(first: Tensor, others: list[Tensor]) -> Tensor:
    """All the streams as `[streams, rows, hidden]`, with the others scaled to the first's magnitude."""

    def power(x: Tensor) -> Tensor:
        return x.float().square().mean(dim=1, keepdim=True)

    streams = first.repeat(1 + len(others), 1, 1)
    for stream, x in zip(streams[1:], others, strict=True):
        stream.copy_(x * (power(first) / power(x).clamp(min=1e-5)).sqrt())
    return streams


def _describe(config: Config) -> ModelSpec:
    layer_types = config.layer_types(_DEFAULTS.period)
    layers = [gemma_layer(config, _DEFAULTS, layer_type, local_or_global_rope) for layer_type in layer_types]
    spec = gemma_spec(config, _DEFAULTS, family="gemma3n", layers=layers, attention_scale=1.0)
    spec = with_shared_caches(spec, config.count_or_zero("num_kv_shared_layers", 15))
    spec = with_per_layer_embeddings(spec, config)

    count = len(layers)
    sparse = _SPARSE_LAYERS if count > _SPARSE_LAYERS else 0
    sparsities = config.get("activation_sparsity_pattern", [0.95] * sparse + [0.0] * (count - sparse))
    if config.values.get("altup_active_idx") or not isinstance(sparsities, list) or len(sparsities) != count:
        raise StartupError("Gemma 3n needs altup_active_idx = 0, and an activation sparsity for each layer.")

    streams = config.count("altup_num_inputs", 4)
    laurel_rank = config.count("laurel_rank", 64)
    altup_parameters = 2 * (streams - 1) * spec.hidden_size**2
    laurel_parameters = 2 * count * laurel_rank * spec.hidden_size
    spec = replace(spec, other_parameters=altup_parameters + laurel_parameters)
    return Gemma3nSpec(
        **vars(spec),
        streams=streams,
        laurel_rank=laurel_rank,
        scales_output=config.flag("altup_correct_scale", True),
        sparsities=tuple(sparsities),
    )


GEMMA3N = Family(
    name="gemma3n",
    title="Gemma 3n",
    describe=_describe,
    build=Gemma3nDecoder,
    stop_tokens=("<eos>", "<end_of_turn>"),
    needs_bos=True,
    vision_modules=VISION_MODULES,
    skipped_modules=AUDIO_MODULES,
    gguf=GEMMA3N_GGUF,
)
