"""Gemma 3. Its layer is Gemma 2's, with norms on queries and keys in place of the cap on scores."""

from dataclasses import replace

from transom.description.spec import ModelSpec
from transom.models.config import Config
from transom.models.decoder import Decoder, SequentialDecoder
from transom.models.family import Family
from transom.models.gemma.config import GemmaDefaults, gemma_layer, gemma_spec, local_or_global_rope, query_scale
from transom.models.gemma.gemma2 import GemmaLayer
from transom.models.gemma.gguf_dialects import GEMMA3_GGUF
from transom.models.gemma.towers import GEMMA3_TOWER
from transom.models.interface import Weights
from transom.models.layers import Attention, read_head_norms

_DEFAULTS = GemmaDefaults(
    vocab_size=262_208, trained_length=131_072, period=6, window=4096, kv_heads=4, logit_softcap=None
)


def _build(spec: ModelSpec, weights: Weights) -> Decoder:
    layers = []
    for index, norms in enumerate(read_head_norms(spec, weights).layers):
        attention = Attention(spec, index, weights, norms=norms)
        layers.append(GemmaLayer(spec, index, weights, attention))
    return SequentialDecoder(spec, weights, layers)


def _describe(config: Config) -> ModelSpec:
    layers = []
    for layer_type in config.layer_types(_DEFAULTS.period):
        layer = gemma_layer(config, _DEFAULTS, layer_type, local_or_global_rope)
        layers.append(replace(layer, bidirectional_spans=True))
    return gemma_spec(config, _DEFAULTS, family="gemma3", layers=layers, attention_scale=query_scale(config))


GEMMA3 = Family(
    name="gemma3",
    title="Gemma 3",
    describe=_describe,
    build=_build,
    stop_tokens=("<eos>", "<end_of_turn>"),
    needs_bos=True,
    gain_offset=1.0,
    gguf=GEMMA3_GGUF,
    towers={"gemma3": GEMMA3_TOWER},
)
