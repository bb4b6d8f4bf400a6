"""The names of tensors in a GGUF file, and in transformers."""

from transom.models.gguf_dialect import GgufDialect

# Those that every architecture shares. A family's dialect has the rest.
_WORDS = {
    "token_embd": "embed_tokens",
    "output": "lm_head",
    "output_norm": "norm",
    "blk": "layers",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def transformers_name(saved_name: str, dialect: GgufDialect) -> str:
    """A GGUF tensor's name in transformers. Those that belong to no module are listed with their last word."""
    words = {**_WORDS, **dialect.tensor_names}
    parts = saved_name.split(".")
    ending = words.get(".".join(parts[-2:]))
    renamed = [words.get(word, word) for word in parts]
    return ".".join([*renamed[:-2], ending] if ending else renamed)
