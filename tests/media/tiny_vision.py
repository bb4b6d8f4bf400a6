"""Tiny random models that take images, written by transformers, with its own processors as the reference."""

import base64
import functools
import io
from unittest import mock

import numpy as np
import PIL.Image
import torch
import transformers

import tiny
from transom.frontend.media.reader import open_image_reader
from transom.loading.checkpoint import open_checkpoint
from transom.media_worker.unified_processor import UnifiedImageProcessor
from transom.options import EngineOptions

KINDS = ["gemma3", "causal", "two_way", "unified"]

_GEMMA3_TOKENS = {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>"}
_GEMMA4_TOKENS = {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
_GEMMA4_OTHERS = {"boa_token": "<|audio>", "audio_token": "<|audio|>", "eoa_token": "<audio|>"}
_GEMMA4_TURNS = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|video|>"]
_VOCAB = tiny.VOCAB + 11
_IMAGE_IDS = {"boi_token_id": tiny.VOCAB, "image_token_id": tiny.VOCAB + 1, "eoi_token_id": tiny.VOCAB + 2}

_TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
_PATCHES = {"patch_size": 4, "pooling_kernel_size": 3}
_GEMMA4_TOWER = _TOWER | _PATCHES | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 420}
_GEMMA4_TEXT = {
    "vocab_size": _VOCAB,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": tiny.WINDOW,
    "max_position_embeddings": 4096,
    "final_logit_softcapping": 30.0,
}
_LIKE_E2B = {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": _VOCAB}
_LIKE_31B = {"use_bidirectional_attention": "vision", "attention_k_eq_v": True, "num_global_key_value_heads": 1}


def config(kind):
    """Every image is longer than the window: 36 tokens in Gemma 3, and up to 70 in Gemma 4."""
    if kind == "gemma3":
        return transformers.Gemma3Config(
            text_config=tiny.tiny_config("gemma3_text", vocab_size=_VOCAB).to_dict(),
            vision_config=_TOWER | {"image_size": 96, "patch_size": 4, "vision_use_head": False},
            mm_tokens_per_image=36,
            **{key.replace("_id", "_index"): value for key, value in _IMAGE_IDS.items()},
        )
    model_type, text, tower = {
        "causal": ("gemma4", _LIKE_E2B, _GEMMA4_TOWER | {"use_clipped_linears": True}),
        "two_way": ("gemma4", _LIKE_31B | {"hidden_size_per_layer_input": 0}, _GEMMA4_TOWER | {"standardize": True}),
        "unified": ("gemma4_unified", _LIKE_31B, _PATCHES | {"mm_embed_dim": 32, "output_proj_dims": 32}),
    }[kind]
    return transformers.AutoConfig.for_model(
        model_type, text_config=_GEMMA4_TEXT | text, vision_config=dict(tower), **_IMAGE_IDS
    )


@functools.cache
@torch.no_grad()
def model(kind):
    made = transformers.AutoModelForImageTextToText.from_config(config(kind), attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(0)
    for name, tensor in made.state_dict().items():
        if tensor.ndim == 0:  # clipping bounds, tight enough to matter
            tensor.fill_(-1.5 if name.endswith("min") else 1.5)
        elif tensor.ndim == 1:
            plain_gain = not name.endswith("bias") and (kind != "gemma3" or "vision_tower" in name)
            # Gemma 4's scores are unscaled, so gains of 1 on both sides would let one key take all the attention.
            centre = plain_gain * (0.5 if name.endswith(("q_norm.weight", "k_norm.weight")) else 1.0)
            tensor.normal_(centre, 0.2, generator=generator)
        else:
            tensor.normal_(0, tensor[0].numel() ** -0.5 * 1.5, generator=generator)
    return made


def tokenizer(kind):
    made = tiny.tiny_tokenizer("gemma3" if kind == "gemma3" else "gemma4")
    named = _GEMMA3_TOKENS if kind == "gemma3" else _GEMMA4_TOKENS | _GEMMA4_OTHERS
    made.backend_tokenizer.add_special_tokens([*named.values(), *([] if kind == "gemma3" else _GEMMA4_TURNS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=made.backend_tokenizer,
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token="<pad>",
        chat_template=made.chat_template,
        extra_special_tokens=named,
    )


@functools.cache
def processor(kind):
    if kind == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(
            size={"height": 96, "width": 96}, image_mean=[0.4, 0.5, 0.6], image_std=[0.3, 0.5, 0.4]
        )
        return transformers.Gemma3Processor(images, tokenizer(kind), image_seq_length=36)
    if kind == "unified":
        whole, images = transformers.Gemma4UnifiedProcessor, UnifiedImageProcessor
    else:
        whole, images = transformers.Gemma4Processor, transformers.Gemma4ImageProcessorPil
    with mock.patch.object(whole, "check_argument_for_proper_class"):  # a video processor would need torchvision
        return whole(None, images(max_soft_tokens=70, **_PATCHES), tokenizer(kind), None)


def save(kind, folder, **options):
    model(kind).save_pretrained(folder, **options)
    tokenizer(kind).save_pretrained(folder)
    processor(kind).image_processor.save_pretrained(folder)
    return folder


def photo(seed, size=(90, 60)):
    """Patches of colour, which survive resizing as noise would not."""
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 9, 3), np.uint8)
    return PIL.Image.fromarray(coarse).resize(size, PIL.Image.Resampling.BILINEAR)


def file_of(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file if isinstance(file, bytes) else file_of(file)).decode()


def user(*parts):
    """A message of texts and PIL images, as OpenAI's clients send it."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return {"role": "user", "content": content}


def reference_inputs(kind, messages, **options):
    """transformers' rendering of a chat, and its model inputs."""
    images, shown = [], []
    for message in messages:
        parts = message["content"]
        if not isinstance(parts, str):
            urls = [part["image_url"]["url"] for part in parts if "image_url" in part]
            images += map(transformers.image_utils.load_image, urls)
            parts = [{"type": "image"} if "image_url" in part else part for part in parts]
        shown.append(message | {"content": parts})
    text = processor(kind).tokenizer.apply_chat_template(shown, tokenize=False, add_generation_prompt=True)
    return text, processor(kind)(text=[text], images=[images], add_special_tokens=False, return_tensors="pt", **options)


def opened(folder, **flags):
    options = EngineOptions(**flags)
    return open_checkpoint(str(folder), options), options


def reader(folder, **flags):
    return open_image_reader(*opened(folder, **flags))


NO_MARKERS = dict.fromkeys(range(tiny.VOCAB, _VOCAB), -100.0)  # transformers cannot score a reply that holds one


@torch.no_grad()
def reference_scores(kind, messages, reply, two_way=True, **options):
    """The prompt's tokens, and the log-probabilities that follow each token but the reply's last."""
    _, inputs = reference_inputs(kind, messages, **options)
    prompt = inputs["input_ids"][0].tolist()
    kinds = "token_type_ids" if kind == "gemma3" else "mm_token_type_ids"
    inputs["input_ids"] = torch.tensor([prompt + reply])
    inputs[kinds] = torch.nn.functional.pad(inputs[kinds] * two_way, (0, len(reply)))
    inputs["attention_mask"] = None
    if kind == "unified":
        # transformers has two rules for 12B. Its plain forward pass opens images on every layer, and past the window.
        # This one, which it generates with on a static cache, is the rule that it documents and that Google gives 31B.
        rows = torch.empty(1, len(prompt + reply), 0)
        masks = model(kind).create_masks_for_generate(model(kind).config, rows, None, None, None, inputs[kinds])
        inputs["attention_mask"] = masks
    return prompt, model(kind)(**inputs).logits[0, :-1].log_softmax(dim=-1)
