"""Writes a tiny transformers model as llama.cpp's converter would."""

import gguf
import numpy as np
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import tiny

_ARCHITECTURES = {"gemma2": "GEMMA2", "gemma3_text": "GEMMA3", "llama": "LLAMA"}


def write_gguf(model, path, edit=lambda _writer: None, quantise=None):
    config = model.config
    architecture = gguf.MODEL_ARCH[_ARCHITECTURES[config.model_type]]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_family_keys(writer, config)
    _add_tokenizer(writer)
    edit(writer)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        data = parameter.detach().numpy()
        if config.model_type != "llama" and "norm" in name:
            data = data + 1
        if config.model_type == "llama" and ("q_proj" in name or "k_proj" in name):
            data = data.reshape(-1, 2, config.head_dim // 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        saved = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if config.model_type != "llama" and "post_attention_layernorm" in name:
            saved = f"blk.{name.split('.')[2]}.post_attention_norm.weight"
        kind = quantise if data.ndim == 2 else None
        writer.add_tensor(saved, gguf.quantize(data, kind) if kind else data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_family_keys(writer, config):
    if config.model_type == "llama":
        theta = config.rope_parameters["rope_theta"]
        writer.add_rope_freq_base(theta)
        plain = theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        scaled = ROPE_INIT_FUNCTIONS["llama3"](config)[0].numpy()
        writer.add_tensor("rope_freqs.weight", (plain / scaled).astype(np.float32))
        return
    writer.add_sliding_window(config.sliding_window)
    if config.model_type == "gemma2":
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
        writer.add_final_logit_softcapping(config.final_logit_softcapping)
    else:
        writer.add_rope_freq_base(1e6)
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(8.0)


def _add_tokenizer(writer):
    kinds = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tiny.PIECES)
    writer.add_token_scores([-float(token) for token in range(tiny.VOCAB)])
    writer.add_token_types(
        [
            kinds.CONTROL if p in tiny.SPECIAL else kinds.BYTE if p.startswith("<0x") else kinds.NORMAL
            for p in tiny.PIECES
        ]
    )
    writer.add_bos_token_id(2)
    writer.add_eos_token_id(1)
    writer.add_add_space_prefix(False)
    writer.add_chat_template(tiny.real_template("gemma3"))
