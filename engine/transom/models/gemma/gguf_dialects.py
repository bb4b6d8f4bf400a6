"""Gemma as GGUF, from llama.cpp's converter and from Ollama's."""

import logging
import math
from typing import Any

from transom.errors import StartupError
from transom.models.config import GLOBAL, LOCAL
from transom.models.gguf_dialect import GgufDialect, GgufModel, rope_scaling

logger = logging.getLogger(__name__)

# What the format does not record is known from the released models' depths.
_GEMMA2_27B_LAYERS = 46
_GEMMA3_1B_LAYERS = 26
_GEMMA3_27B_LAYERS = 62
_GEMMA3_SCALED_ROPE_LAYERS = (34, 48, 62)

_KEYS = {
    "rope.freq_base_swa": "rope_local_base_freq",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    # Ollama's own
    "rope.global.freq_base": "rope_theta",
    "rope.local.freq_base": "rope_local_base_freq",
    "rope.freq_base_local": "rope_local_base_freq",
}
_PER_LAYER_KEYS = {"embedding_length_per_layer_input": "hidden_size_per_layer_input"}
_GEMMA3N_KEYS = {
    "altup.num_inputs": "altup_num_inputs",
    "altup.active_idx": "altup_active_idx",
    "altup.correct_scale": "altup_correct_scale",
}
_GEMMA4_KEYS = {
    "expert_count": "num_experts",
    "expert_used_count": "top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
}

_TENSORS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_PER_LAYER_TENSORS = {
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_GEMMA3N_TENSORS = {
    "altup_proj": "altup_projections",
    "altup_unembd_proj": "altup_unembed_projections",
    "altup_correct_coef": "altup.correction_coefs",
    "altup_correct_scale.weight": "altup.correct_output_scale",
    "altup_predict_coef": "altup.prediction_coefs",
    "altup_router": "altup.modality_router",
    "altup_router_norm": "altup.router_norm",
    "laurel_l": "laurel.linear_left",
    "laurel_r": "laurel.linear_right",
    "laurel_post_norm": "laurel.post_laurel_norm",
}
_GEMMA4_TENSORS = {
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.weight": "router.proj.weight",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_gate_inp.per_expert_scale": "router.per_expert_scale",  # Ollama's spelling of the next
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_up_exps.weight": "experts.gate_up_proj",
    "ffn_down_exps.weight": "experts.down_proj",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}


def _gemma2(model: GgufModel) -> dict[str, Any]:
    is_27b = model.config.count("num_hidden_layers") == _GEMMA2_27B_LAYERS
    return rope_scaling(model) | _query_scalar(model, is_27b)


def _gemma3(model: GgufModel) -> dict[str, Any]:
    _require_window(model)
    layers = model.config.count("num_hidden_layers")
    keys = rope_scaling(model)
    if not keys and layers in _GEMMA3_SCALED_ROPE_LAYERS:
        logger.info("Using this Gemma 3's own RoPE scaling of 8, which the file leaves out")
        keys["rope_scaling"] = {"rope_type": "linear", "factor": 8}
    if layers == _GEMMA3_1B_LAYERS:  # Ollama's files give a cap that it was not trained with
        keys["final_logit_softcapping"] = None
    return keys | _query_scalar(model, is_27b=layers == _GEMMA3_27B_LAYERS)


def _gemma3n(model: GgufModel) -> dict[str, Any]:
    _require_window(model)
    laurel = model.shapes.get("blk.0.laurel_l.weight")
    cutoffs = model.metadata.get("activation_sparsity_scale")  # in standard deviations
    return _per_layer_inputs_and_sharing(model, global_rope={}) | {
        "laurel_rank": laurel[0] if laurel else None,
        "final_logit_softcapping": model.config.get("final_logit_softcapping", 30.0),
        "activation_sparsity_pattern": [round((1 + math.erf(cutoff / math.sqrt(2))) / 2, 6) for cutoff in cutoffs],
    }


def _gemma4(model: GgufModel) -> dict[str, Any]:
    _require_window(model)
    config = model.config
    global_rope = _proportional_rope(model)
    layer_types = config.get("layer_types")

    def for_each_layer(key: str) -> list[Any]:
        value = config.get(key)
        return value if isinstance(value, list) else [value] * len(layer_types)

    kv_heads = for_each_layer("num_key_value_heads")
    mlp_sizes = for_each_layer("intermediate_size")
    if not len(kv_heads) == len(mlp_sizes) == len(layer_types) or GLOBAL not in layer_types:
        raise StartupError(f"{model.path} does not describe each of its layers; convert the model again.")
    return _per_layer_inputs_and_sharing(model, global_rope) | {
        "head_dim": model.metadata.count("attention.key_length_swa"),
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(index): {"head_dim": config.count("head_dim"), "num_key_value_heads": kv_heads[index]}
            for index, layer_type in enumerate(layer_types)
            if layer_type == GLOBAL
        },
        "attention_k_eq_v": f"blk.{layer_types.index(GLOBAL)}.attn_v.weight" not in model.shapes,
        "intermediate_size": mlp_sizes[0],
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "enable_moe_block": bool(config.values.get("num_experts")),
    }


def _require_window(model: GgufModel) -> None:
    """transformers' default windows are not the released models', so the file must give its own."""
    model.metadata.count("attention.sliding_window")


def _query_scalar(model: GgufModel, is_27b: bool) -> dict[str, Any]:
    config = model.config
    if is_27b:
        return {"query_pre_attn_scalar": config.count("hidden_size") // config.count("num_attention_heads")}
    return {"query_pre_attn_scalar": config.values.get("head_dim")}


def _proportional_rope(model: GgufModel) -> dict[str, Any]:
    """The file divides the frequencies of the columns that do not rotate by 1e30."""
    divisors = model.read_floats("rope_freqs.weight") if "rope_freqs.weight" in model.shapes else []
    rotated = divisors.count(1)
    if not rotated or any(divisor < 1e20 for divisor in divisors[rotated:]):
        raise StartupError(f"{model.path} lacks Gemma 4's proportional rope_freqs; convert the model again.")
    return {"rope_type": "proportional", "partial_rotary_factor": rotated / len(divisors)}


def _per_layer_inputs_and_sharing(model: GgufModel, global_rope: dict[str, Any]) -> dict[str, Any]:
    config = model.config
    table = model.shapes.get("per_layer_token_embd.weight", model.shapes["token_embd.weight"])
    return {
        "model_type": f"{config.get('model_type')}_text",
        "vocab_size_per_layer_input": table[0],
        "hidden_size_per_layer_input": config.get("hidden_size_per_layer_input", 0),
        "num_kv_shared_layers": int(model.metadata.get("attention.shared_kv_layers")),  # a float in early files
        "rope_parameters": {
            LOCAL: {"rope_type": "default", "rope_theta": config.number("rope_local_base_freq", 1e4)},
            GLOBAL: {"rope_type": "default", "rope_theta": config.number("rope_theta", 1e6)} | global_rope,
        },
    }


GEMMA2_GGUF = GgufDialect(restate=_gemma2, config_keys=_KEYS, tensor_names=_TENSORS, vocabulary_may_be_mislabelled=True)
GEMMA3_GGUF = GgufDialect(restate=_gemma3, config_keys=_KEYS, tensor_names=_TENSORS, vocabulary_may_be_mislabelled=True)
GEMMA3N_GGUF = GgufDialect(
    restate=_gemma3n,
    config_keys=_KEYS | _PER_LAYER_KEYS | _GEMMA3N_KEYS,
    tensor_names=_TENSORS | _PER_LAYER_TENSORS | _GEMMA3N_TENSORS,
    numbered_matrices=("altup_projections.", "altup_unembed_projections."),
    vocabulary_may_be_mislabelled=True,
)
GEMMA4_GGUF = GgufDialect(
    restate=_gemma4,
    config_keys=_KEYS | _PER_LAYER_KEYS | _GEMMA4_KEYS,
    has_experts=True,
    tensor_names=_TENSORS | _PER_LAYER_TENSORS | _GEMMA4_TENSORS,
    vocabulary_may_be_mislabelled=True,
)
