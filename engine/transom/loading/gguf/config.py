"""GGUF metadata, restated as the configs that transformers would have saved."""

import logging
import math
from typing import Any

from transom.errors import StartupError
from transom.loading.gguf.file import GgufFile
from transom.models.config import GLOBAL, LOCAL, Config

logger = logging.getLogger(__name__)

_REQUIRED = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
}
_OPTIONAL = {
    "context_length": "max_position_embeddings",
    "feed_forward_length": "intermediate_size",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "altup.num_inputs": "altup_num_inputs",
    "altup.active_idx": "altup_active_idx",
    "expert_count": "num_experts",
    "expert_used_count": "top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    # Ollama's own keys
    "head_dim": "head_dim",
    "rope.global.freq_base": "rope_theta",
    "rope.local.freq_base": "rope_local_base_freq",
    "rope.freq_base_local": "rope_local_base_freq",
    "altup.correct_scale": "altup_correct_scale",
}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}

# What the format does not record is known from the released models' depths.
_27B_MODELS = {("gemma2", 46), ("gemma3", 62)}
_SCALED_ROPE_MODELS = {("gemma3", 34), ("gemma3", 48), ("gemma3", 62)}


def model_config(file: GgufFile) -> dict[str, Any]:
    metadata = Config(file.metadata)
    family = str(metadata.get("general.architecture"))
    if family == "clip":
        raise StartupError(f"{file.path} is an image projector; give the model's own GGUF file.")
    if family not in _FAMILIES:
        raise StartupError(
            f"The architecture {family!r} is not supported as GGUF; use safetensors, or one of {', '.join(_FAMILIES)}."
        )
    own = {key.removeprefix(f"{family}."): value for key, value in file.metadata.items()}
    if "token_embd.weight" not in file.tensors:
        raise StartupError(f"{file.path} is not a whole {family} model; choose another file.")
    if own.get("expert_count") and family != "gemma4":
        raise StartupError(f"{file.path} is a {family} model with experts, which is not supported; choose another.")
    config: dict[str, Any] = {key: metadata.count(f"{family}.{name}") for key, name in _REQUIRED.items()}
    config |= {key: own[name] for name, key in _OPTIONAL.items() if name in own}
    config |= {
        "model_type": family,
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": "blk.0.attn_q.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in file.tensors,
    }
    if isinstance(config.get("sliding_window_pattern"), list):
        config["layer_types"] = [LOCAL if local else GLOBAL for local in config.pop("sliding_window_pattern")]
    if family.startswith(("gemma3", "gemma4")):  # transformers' default windows are not the released models'
        metadata.count(f"{family}.attention.sliding_window")
    return config | _FAMILIES[family](file, Config(own), Config(config))


def generation_config(file: GgufFile) -> dict[str, Any]:
    config = {key: file.metadata.get(f"general.sampling.{name}") for key, name in _SAMPLING.items()}
    tokenizer = {key.removeprefix("tokenizer.ggml."): value for key, value in file.metadata.items()}
    stop_ids = [tokenizer.get(f"{name}_token_id") for name in ("eos", "eot", "eom")]
    stop_ids += tokenizer.get("eos_token_ids", [])
    return config | {
        "eos_token_id": [token for token in stop_ids if token is not None],
        "suppress_tokens": tokenizer.get("suppress_tokens"),
    }


def _llama(file: GgufFile, own: Config, config: Config) -> dict[str, Any]:
    if "rope_freqs.weight" in file.tensors:
        return {"rope_scaling": {"rope_type": "divisors", "divisors": file.floats("rope_freqs.weight")}}
    kind = own.get("rope.scaling.type", "linear")
    factor = own.values.get("rope.scaling.factor", own.values.get("rope.scale_linear"))
    return (
        {"rope_scaling": {"rope_type": kind, "factor": factor}} if kind != "none" and factor not in (None, 0, 1) else {}
    )


def _gemma(file: GgufFile, own: Config, config: Config) -> dict[str, Any]:
    model = (config.get("model_type"), config.count("num_hidden_layers"))
    narrow = config.count("hidden_size") // config.count("num_attention_heads")
    found = _llama(file, own, config)
    if not found and model in _SCALED_ROPE_MODELS:
        logger.info("Using this Gemma 3's own RoPE scaling of 8, which the file leaves out")
        found["rope_scaling"] = {"rope_type": "linear", "factor": 8}
    if model == ("gemma3", 26):  # Ollama's files of the 1B give a cap that it was not trained with
        found["final_logit_softcapping"] = None
    return found | {"query_pre_attn_scalar": narrow if model in _27B_MODELS else config.values.get("head_dim")}


def _per_layer_inputs_and_sharing(file: GgufFile, own: Config, config: Config, rope: dict[str, Any]) -> dict[str, Any]:
    table = file.tensors.get("per_layer_token_embd.weight", file.tensors["token_embd.weight"])
    local_theta, theta = config.number("rope_local_base_freq", 1e4), config.number("rope_theta", 1e6)
    return {
        "model_type": f"{config.get('model_type')}_text",
        "vocab_size_per_layer_input": table.shape[0],
        "hidden_size_per_layer_input": config.get("hidden_size_per_layer_input", 0),
        "num_kv_shared_layers": int(own.get("attention.shared_kv_layers")),  # a float in early files
        "rope_parameters": {
            LOCAL: {"rope_type": "default", "rope_theta": local_theta},
            GLOBAL: {"rope_type": "default", "rope_theta": theta} | rope,
        },
    }


def _gemma3n(file: GgufFile, own: Config, config: Config) -> dict[str, Any]:
    laurel = file.tensors.get("blk.0.laurel_l.weight")
    cutoffs = own.get("activation_sparsity_scale")  # in standard deviations
    return _per_layer_inputs_and_sharing(file, own, config, {}) | {
        "laurel_rank": laurel and laurel.shape[0],
        "final_logit_softcapping": config.get("final_logit_softcapping", 30.0),
        "activation_sparsity_pattern": [round((1 + math.erf(cutoff / math.sqrt(2))) / 2, 6) for cutoff in cutoffs],
    }


def _gemma4(file: GgufFile, own: Config, config: Config) -> dict[str, Any]:
    # The columns that do not rotate have their frequencies divided by 1e30.
    divisors = file.floats("rope_freqs.weight") if "rope_freqs.weight" in file.tensors else []
    rotated = divisors.count(1)
    if not rotated or any(divisor < 1e20 for divisor in divisors[rotated:]):
        raise StartupError(f"{file.path} lacks Gemma 4's proportional rope_freqs; convert the model again.")
    kinds = config.get("layer_types")
    kv_heads, widths = (
        value if isinstance(value, list) else [value] * len(kinds)
        for value in (config.get("num_key_value_heads"), config.get("intermediate_size"))
    )
    if not len(kv_heads) == len(widths) == len(kinds) or GLOBAL not in kinds:
        raise StartupError(f"{file.path} does not describe each of its layers; convert the model again.")
    rope = {"rope_type": "proportional", "partial_rotary_factor": rotated / len(divisors)}
    global_layer = {"head_dim": config.count("head_dim")}
    return _per_layer_inputs_and_sharing(file, own, config, rope) | {
        "head_dim": own.count("attention.key_length_swa"),
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(index): global_layer | {"num_key_value_heads": kv_heads[index]}
            for index, kind in enumerate(kinds)
            if kind == GLOBAL
        },
        "attention_k_eq_v": f"blk.{kinds.index(GLOBAL)}.attn_v.weight" not in file.tensors,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "enable_moe_block": bool(config.values.get("num_experts")),
    }


_FAMILIES = {"gemma2": _gemma, "gemma3": _gemma, "gemma3n": _gemma3n, "gemma4": _gemma4, "llama": _llama}
