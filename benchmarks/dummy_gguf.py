"""Writes a Gemma 3 GGUF of a released shape with random weights, for timing. llama.cpp loads it too."""

import argparse
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import torch

from transom.loading.gguf.block_types import BLOCK_TYPES, Array, BlockType

_HEAD_WIDTH = 256
_SPREAD = 0.02
_MXFP4_EXPONENT = 120  # which gives about that spread
_DISTINCT_BLOCKS = 100_003  # they repeat after this, out of step with any row


@dataclass(frozen=True, kw_only=True)
class Shape:
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    window: int
    rope_scaling: float = 1


class Mix(NamedTuple):
    """The block types of a file."""

    usual: str
    sensitive: str  # for values and the MLP's output, in half of the layers
    embedding: str


class Matrix(NamedTuple):
    name: str
    rows: int
    columns: int
    kind: str


_4B = Shape(layers=34, hidden=2560, mlp=10240, heads=8, kv_heads=4, window=1024, rope_scaling=8)
SHAPES = {
    "1b": Shape(layers=26, hidden=1152, mlp=6912, heads=4, kv_heads=1, window=512),
    "4b": _4B,
    "12b": Shape(layers=48, hidden=3840, mlp=15360, heads=16, kv_heads=8, window=1024, rope_scaling=8),
    "slice": replace(_4B, layers=6),  # enough of the 4B to time a prompt, and quick to write
}
# Published files keep some matrices finer. A name that is not listed here means that type throughout.
MIXES = {name: Mix(name, name, name) for name in BLOCK_TYPES} | {
    "Q4_0": Mix("Q4_0", "Q4_0", "Q8_0"),
    "Q4_K_M": Mix("Q4_K", "Q6_K", "Q6_K"),
    "Q5_K_M": Mix("Q5_K", "Q6_K", "Q6_K"),
}


def dummy_file(name: str, tokenizer: Path, folder: Path) -> Path:
    """The file for a name such as 4b-Q4_K_M, written unless it is there already."""
    size, _, mix = name.partition("-")
    if size not in SHAPES or mix not in MIXES:
        raise SystemExit(f"{name} should be one of {', '.join(SHAPES)}, a hyphen, and one of {', '.join(MIXES)}.")
    path = folder / f"dummy-{name}.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".part")
        _write(unfinished, SHAPES[size], MIXES[mix], tokenizer)
        unfinished.rename(path)
    return path


def _write(path: Path, shape: Shape, mix: Mix, tokenizer: Path) -> None:
    writer = gguf.GGUFWriter(path, "gemma3")
    _describe(writer, shape)
    fields = gguf.GGUFReader(tokenizer).fields
    for key, field in fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), *field.types)
    matrices = list(_matrices(shape, mix, vocabulary=len(fields["tokenizer.ggml.tokens"].data)))
    gains = {name: np.ones(width, np.float32) for name, width in _norms(shape)}

    for matrix in matrices:
        rows, row_bytes = _byte_shape(matrix)
        kind = gguf.GGMLQuantizationType[matrix.kind]
        writer.add_tensor_info(f"{matrix.name}.weight", (rows, row_bytes), np.dtype(np.uint8), rows * row_bytes, kind)
    for name, gain in gains.items():
        writer.add_tensor_info(f"{name}.weight", gain.shape, gain.dtype, gain.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()

    blocks = {kind: _random_blocks(BLOCK_TYPES[kind]) for kind in mix}
    for index, matrix in enumerate(matrices):
        writer.write_tensor_data(np.resize(np.roll(blocks[matrix.kind], index, axis=0), _byte_shape(matrix)))
    for gain in gains.values():
        writer.write_tensor_data(gain)
    writer.close()


def _describe(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.mlp)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(_HEAD_WIDTH)
    writer.add_value_length(_HEAD_WIDTH)
    writer.add_sliding_window(shape.window)
    writer.add_context_length(32768)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    if shape.rope_scaling != 1:
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(shape.rope_scaling)


def _matrices(shape: Shape, mix: Mix, vocabulary: int) -> Iterator[Matrix]:
    queries = shape.heads * _HEAD_WIDTH
    keys = shape.kv_heads * _HEAD_WIDTH
    yield Matrix("token_embd", vocabulary, shape.hidden, mix.embedding)
    for layer, sensitive in zip(range(shape.layers), itertools.cycle([mix.usual, mix.sensitive])):
        yield Matrix(f"blk.{layer}.attn_q", queries, shape.hidden, mix.usual)
        yield Matrix(f"blk.{layer}.attn_k", keys, shape.hidden, mix.usual)
        yield Matrix(f"blk.{layer}.attn_v", keys, shape.hidden, sensitive)
        yield Matrix(f"blk.{layer}.attn_output", shape.hidden, queries, mix.usual)
        yield Matrix(f"blk.{layer}.ffn_gate", shape.mlp, shape.hidden, mix.usual)
        yield Matrix(f"blk.{layer}.ffn_up", shape.mlp, shape.hidden, mix.usual)
        yield Matrix(f"blk.{layer}.ffn_down", shape.hidden, shape.mlp, sensitive)


def _norms(shape: Shape) -> Iterator[tuple[str, int]]:
    yield "output_norm", shape.hidden
    for layer in range(shape.layers):
        for place in ("attn", "post_attention", "ffn", "post_ffw"):
            yield f"blk.{layer}.{place}_norm", shape.hidden
        for place in ("attn_q", "attn_k"):
            yield f"blk.{layer}.{place}_norm", _HEAD_WIDTH


def _byte_shape(matrix: Matrix) -> tuple[int, int]:
    kind = BLOCK_TYPES[matrix.kind]
    if matrix.columns % kind.format.block:
        raise SystemExit(
            f"{matrix.kind} needs rows that are a multiple of {kind.format.block} wide; use another shape."
        )
    return matrix.rows, matrix.columns // kind.format.block * sum(kind.layout.values())


def _random_blocks(kind: BlockType) -> Array:
    """Random codes and steps, under scales that give weights of the usual spread. Offsets are zero."""
    chance = np.random.default_rng(0)
    blocks = chance.integers(256, size=(_DISTINCT_BLOCKS, sum(kind.layout.values())), dtype=np.uint8)
    starts = dict(zip(kind.layout, itertools.accumulate(kind.layout.values(), initial=0), strict=False))
    if "exponent" in starts:
        blocks[:, starts["exponent"]] = _MXFP4_EXPONENT
        return blocks

    def fill(field: str, values: Array | float) -> None:
        if field in starts:
            blocks[:, starts[field] : starts[field] + 2].view(np.float16)[:, 0] = values

    for field in ("offset", "minimum"):
        fill(field, 0)
    fill("scale", 1)
    levels = kind.unpack(torch.from_numpy(blocks[:1000])).dequantised()
    # Signs at random cancel the mean that the codes have.
    fill("scale", chance.choice([-1, 1], len(blocks)) * _SPREAD / float(levels.square().mean().sqrt()))
    return blocks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", help="a shape and a type, such as 1b-Q4_0 or 4b-Q4_K_M")
    parser.add_argument("--tokenizer", type=Path, required=True, help="any Gemma 3 GGUF")
    parser.add_argument("--folder", type=Path, default=Path())
    arguments = parser.parse_args()
    for name in arguments.names:
        print(dummy_file(name, arguments.tokenizer, arguments.folder))


if __name__ == "__main__":
    main()
