"""How publishers usually quantise a model to 4 bits, to plan for a checkpoint that is not at hand."""

import functools
import re

from transom.description.spec import ModelSizes
from transom.loading.codings import GGUF_CODINGS, Coding, Codings
from transom.loading.tensors import EMBEDDING, HEAD

_W4A16 = Coding(bits=4, block=32, scale_type="bfloat16")
_SENSITIVE = re.compile(r"layers\.(\d+)\..*(v_proj|down_proj)")
_SHORT_BLOCKS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}  # what llama.cpp falls back to where 256 does not divide a row


def published_codings(weight_format: str, sizes: ModelSizes) -> Codings:
    """The codings for a value of --weight-format."""
    return _w4a16 if weight_format == "w4a16" else functools.partial(_q4_k_m, sizes)


def _w4a16(name: str, width: int) -> Coding | None:
    left_alone = name.startswith(("embed_tokens", HEAD)) or "router" in name
    return None if left_alone else _W4A16


def _q4_k_m(sizes: ModelSizes, name: str, width: int) -> Coding | None:
    if "router" in name or width % 32:
        return None
    kind = "Q6_K" if _gets_more_bits(sizes, name) else "Q4_K"
    return GGUF_CODINGS[_SHORT_BLOCKS[kind] if width % 256 else kind]


def _gets_more_bits(sizes: ModelSizes, name: str) -> bool:
    """llama.cpp's choice: the head, and two matrices in the first and last eighth of the layers and every third."""
    if not (sensitive := _SENSITIVE.match(name)):
        return name == (EMBEDDING if sizes.tied_head else HEAD)
    index = int(sensitive[1])
    count = len(sizes.layers)
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2
