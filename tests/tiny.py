"""Tiny random models written by transformers, and transformers' own scores for them."""

import functools
import importlib.util
import random
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, processors

WINDOW = 21  # no multiple of 16
SPECIAL = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"]
LETTERS = list("▁\nabcdefghijklmnopqrstuvwxyz")
MERGES = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("i", "n"), ("e", "r"), ("▁", "a"), ("o", "n"), ("in", "g")]
PIECES = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)] + LETTERS + ["".join(pair) for pair in MERGES]
IDS = {piece: token for token, piece in enumerate(PIECES)}
VOCAB = len(PIECES)
POISON = VOCAB - 1

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 4096,
    "bos_token_id": 2,
    "eos_token_id": 1,
}
_OWN = {
    "gemma2": {
        "num_hidden_layers": 4,
        "sliding_window": WINDOW,
        "query_pre_attn_scalar": 17,
        "attn_logit_softcapping": 2.0,  # low enough that scores reach it
        "final_logit_softcapping": 4.0,
    },
    "gemma3_text": {
        "num_hidden_layers": 4,
        "sliding_window": WINDOW,
        "query_pre_attn_scalar": 17,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        },
    },
    "llama": {
        "num_hidden_layers": 2,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5e4,
            "factor": 4.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    },
}
FAMILIES = list(_OWN)


def tiny_config(family, **changes):
    return transformers.AutoConfig.for_model(family, **_COMMON | _OWN[family] | changes)


def randomised(model):
    """Norm gains too: at their initial values, a misplaced norm goes unseen."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            spread = 0.3 if parameter.ndim == 1 else parameter.shape[1] ** -0.5 * 1.5
            centre = float("norm" in name and model.config.model_type == "llama")
            parameter.normal_(centre, spread, generator=generator)
    return model.eval()


def tiny_model(family, **changes):
    config = tiny_config(family, **changes)
    return randomised(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def real_template(name):
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return (folder / f"{name}.jinja").read_text()


def tiny_tokenizer(template="gemma3"):
    """Built as Gemma's is: BPE with byte fallback."""
    inner = Tokenizer(models.BPE(IDS, MERGES, unk_token="<unk>", byte_fallback=True))
    inner.normalizer = normalizers.Replace(" ", "▁")
    inner.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    inner.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 2)])
    inner.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<bos>", eos_token="<eos>", chat_template=template and real_template(template)
    )


def save(model, folder, template="gemma3", **options):
    model.save_pretrained(folder, **options)
    tiny_tokenizer(template).save_pretrained(folder)
    return folder


@functools.cache
def reference_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def random_prompt(length, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=length)


@torch.no_grad()
def reference_logprobs(model, tokens):
    """`[len(tokens) - 1, vocabulary]`: row i scores token i + 1."""
    return model(torch.tensor([tokens])).logits[0, :-1].log_softmax(dim=-1)


def worst_error(model, result):
    """Over every position of a scored prompt and its reply, and over each position's alternatives."""
    output = result.outputs[0]
    tokens = result.prompt_token_ids + output.token_ids
    scores = output.prompt_logprobs + output.logprobs
    expected = reference_logprobs(model, tokens)[-len(scores) :]
    return max(
        abs(logprob - float(row[token]))
        for row, actual, entry in zip(expected, tokens[-len(scores) :], scores, strict=True)
        for token, logprob in [(actual, entry.chosen), *entry.top]
    )
