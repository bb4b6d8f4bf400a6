"""GGUF metadata, restated as the configs that transformers would have saved."""

from typing import Any

from transom.errors import StartupError
from transom.loading.gguf.file import GgufFile
from transom.models.config import GLOBAL, LOCAL, Config
from transom.models.gguf_dialect import GgufModel
from transom.models.registry import gguf_dialect

# From the metadata's names to the config's, for those that every architecture shares. A family's dialect has the rest.
_REQUIRED = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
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
    "head_dim": "head_dim",  # Ollama's spelling
}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def model_config(file: GgufFile) -> dict[str, Any]:
    header = Config(file.metadata, subject="The GGUF file")
    architecture = str(header.get("general.architecture"))
    if architecture == "clip":
        raise StartupError(f"{file.path} is an image projector; give the model's own GGUF file.")
    dialect = gguf_dialect(architecture)
    own = {key.removeprefix(f"{architecture}."): value for key, value in file.metadata.items()}
    metadata = Config(own, subject=f"The GGUF file's {architecture} metadata")
    shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
    if "token_embd.weight" not in shapes:
        raise StartupError(f"{file.path} is not a whole {architecture} model; choose another file.")
    if own.get("expert_count") and not dialect.has_experts:
        raise StartupError(
            f"{file.path} is a {architecture} model with experts, which is not supported; choose another."
        )
    config: dict[str, Any] = {key: header.count(f"{architecture}.{name}") for name, key in _REQUIRED.items()}
    config |= {key: own[name] for name, key in {**_OPTIONAL, **dialect.config_keys}.items() if name in own}
    config |= {
        "model_type": architecture,
        "vocab_size": shapes["token_embd.weight"][0],
        "tie_word_embeddings": "output.weight" not in shapes,
        "attention_bias": "blk.0.attn_q.bias" in shapes,
        "mlp_bias": "blk.0.ffn_up.bias" in shapes,
    }
    if isinstance(config.get("sliding_window_pattern"), list):
        config["layer_types"] = [LOCAL if local else GLOBAL for local in config.pop("sliding_window_pattern")]
    model = GgufModel(path=file.path, metadata=metadata, config=Config(config), shapes=shapes, read_floats=file.floats)
    return config | dialect.restate(model)


def generation_config(file: GgufFile) -> dict[str, Any]:
    config = {key: file.metadata.get(f"general.sampling.{name}") for key, name in _SAMPLING.items()}
    tokenizer = {key.removeprefix("tokenizer.ggml."): value for key, value in file.metadata.items()}
    stop_ids = [tokenizer.get(f"{name}_token_id") for name in ("eos", "eot", "eom")]
    stop_ids += tokenizer.get("eos_token_ids", [])
    return config | {
        "eos_token_id": [token for token in stop_ids if token is not None],
        "suppress_tokens": tokenizer.get("suppress_tokens"),
    }
