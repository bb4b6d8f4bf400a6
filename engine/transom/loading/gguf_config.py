"""GGUF metadata, restated as the configs that transformers would have saved."""

import logging
from typing import Any

from transom.errors import StartupError
from transom.loading.gguf_file import GgufFile
from transom.models.config import Config
from transom.models.registry import family_of

logger = logging.getLogger(__name__)

_REQUIRED = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
}
_OPTIONAL = {
    "max_position_embeddings": "context_length",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "sliding_window_pattern": "attention.sliding_window_pattern",
    "rope_theta": "rope.freq_base",
    "rope_local_base_freq": "rope.freq_base_swa",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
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
    if file.metadata.get("split.count", 1) > 1:
        raise StartupError(f"{file.path} is part of a split GGUF; join the parts with `llama-gguf-split --merge`.")
    family = family_of(metadata.get("general.architecture")).name
    own = {key.removeprefix(f"{family}."): value for key, value in file.metadata.items()}
    if own.get("expert_count") or "token_embd.weight" not in file.tensors:
        raise StartupError(f"{file.path} is not a whole dense {family} model; choose another file.")
    config: dict[str, Any] = {key: metadata.count(f"{family}.{name}") for key, name in _REQUIRED.items()}
    config |= {key: own[name] for key, name in _OPTIONAL.items() if name in own}
    config |= {
        "model_type": family,
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": "blk.0.attn_q.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in file.tensors,
    }
    model = (family, config["num_hidden_layers"])
    narrow = config["hidden_size"] // config["num_attention_heads"]
    config["query_pre_attn_scalar"] = narrow if model in _27B_MODELS else config.get("head_dim")
    if family == "gemma3":  # transformers' default window is that of no released Gemma 3
        metadata.count("gemma3.attention.sliding_window")

    if "rope_freqs.weight" in file.tensors:
        config["rope_scaling"] = {"rope_type": "divisors", "divisors": file.read("rope_freqs.weight", 0, 1)[0].tolist()}
    elif own.get("rope.scaling.type") != "none" and (
        factor := own.get("rope.scaling.factor", own.get("rope.scale_linear"))
    ):
        config["rope_scaling"] = {"rope_type": own.get("rope.scaling.type", "linear"), "factor": factor}
    elif model in _SCALED_ROPE_MODELS:
        logger.info("Using this Gemma 3's own RoPE scaling of 8, which the file leaves out")
        config["rope_scaling"] = {"rope_type": "linear", "factor": 8}
    return config


def generation_config(file: GgufFile) -> dict[str, Any]:
    config = {key: file.metadata.get(f"general.sampling.{name}") for key, name in _SAMPLING.items()}
    stop_ids = (file.metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom"))
    return config | {"eos_token_id": [token for token in stop_ids if token is not None]}
