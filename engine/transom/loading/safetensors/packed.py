"""Quantised safetensors: compressed-tensors, FP8 and MXFP4. A matrix `X` is saved in parts, such as `X_scale`."""

import dataclasses

import torch
from torch import Tensor

from transom.errors import StartupError
from transom.loading.gguf.block_types import MXFP4, bit_fields, centred, mxfp4_scales
from transom.loading.safetensors.quantisation import Quantisation
from transom.loading.stored import Extent, Stored, stacked
from transom_kernels.geometry import ceil_div
from transom_kernels.quantised import Format, Quantised

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_CODES = (torch.int8, torch.float8_e4m3fn)
_PARTS = ("", "_packed", "_shape", "_scale", "_scale_inv", "_zero_point")
# Activations and the cache are not rounded to the checkpoint's formats, so their scales have no use.
_UNUSED = (".input_scale", ".input_zero_point", ".output_scale", ".output_zero_point", "activation_scale")
_UNUSED_IN_ATTENTION = tuple(f"attn.{kind}_{part}" for kind in "qkv" for part in ("scale", "zero_point"))


def assembled(saved: dict[str, Extent], quantisation: Quantisation) -> dict[str, Stored]:
    """Each tensor under the name that it would have unquantised."""
    left = {name: extent for name, extent in saved.items() if not name.endswith(_UNUSED + _UNUSED_IN_ATTENTION)}
    tensors = {}
    for part, extent in saved.items():
        name = part.removesuffix("_packed").removesuffix("_blocks")
        scaled = f"{name}_scale" in left or f"{name}_scale_inv" in left
        if part.endswith("_blocks") and f"{name}_scales" in left:
            tensors[name] = _mxfp4(name, left.pop(part), left.pop(f"{name}_scales"))
        elif (part.endswith("_packed") or extent.dtype in _CODES) and scaled:
            parts = {suffix: left.pop(name + suffix) for suffix in _PARTS if name + suffix in left}
            tensors[name] = _scaled(name, parts, quantisation)
    for name, extent in left.items():
        if extent.dtype not in (*_FLOATS, torch.float64, torch.int64):
            raise _unreadable(name, f"is quantised to {str(extent.dtype).removeprefix('torch.')} in an unknown layout")
        tensors[name] = extent.stored()
    return tensors


def _mxfp4(name: str, blocks: Extent, exponents: Extent) -> Stored:
    if blocks.shape != (*exponents.shape, 16) or {blocks.dtype, exponents.dtype} != {torch.uint8}:
        raise _unreadable(name, "has blocks and scales that are not MXFP4's")
    *outer, count = exponents.shape
    packed = dataclasses.replace(blocks, shape=(*outer, 16 * count))

    def take(rows: Tensor) -> Quantised:
        return Quantised(MXFP4, _unsigned(packed.take(rows), 4), mxfp4_scales(exponents.take(rows)))

    return Stored((*outer, 32 * count), take, MXFP4)


def _scaled(name: str, parts: dict[str, Extent], quantisation: Quantisation) -> Stored:
    packed = "_packed" in parts
    codes = parts["_packed" if packed else ""]
    scales = parts.get("_scale") or parts["_scale_inv"]
    if len(codes.shape) == 3 and scales.shape[:1] == codes.shape[:1]:
        each = {
            suffix: [part] * codes.shape[0] if suffix == "_shape" else part.unbind() for suffix, part in parts.items()
        }
        experts = [
            _scaled(name, dict(zip(each, own, strict=True)), quantisation) for own in zip(*each.values(), strict=True)
        ]
        return stacked(experts, (len(experts), *experts[0].shape))
    if len(codes.shape) != 2 or scales.dtype not in _FLOATS or (packed and codes.dtype != torch.int32):
        raise _unreadable(name, "is quantised in an unknown layout")
    height = codes.shape[0]
    width, bits = _width_and_bits(name, parts, quantisation)
    tile_rows, block = _tile(name, (height, width), scales, quantisation)
    grid = dataclasses.replace(scales, shape=(ceil_div(height, tile_rows), ceil_div(width, block)))
    # Float codes are symmetric, though some savers write their zeros out.
    floating = codes.dtype.is_floating_point
    zeros = None if floating else parts.get("_zero_point")
    form = Format(
        bits=bits,
        block=block if block < width else 0,
        scale_dtype=torch.float32 if zeros else grid.dtype,  # a zero point times its scale is exact only in float32
        offsets=zeros is not None,
        floating=floating,
    )

    def take(rows: Tensor) -> Quantised:
        levels = codes.take(rows)
        row_scales = grid.take(rows // tile_rows).to(form.scale_dtype)
        if packed:
            levels = _unsigned(levels, bits)[:, :width]
        if zeros is None:
            return Quantised(form, torch.from_numpy(centred(levels.numpy(), bits)) if packed else levels, row_scales)
        offsets = row_scales * _zero_points(zeros, grid.shape, rows // tile_rows, bits)
        return Quantised(form, levels if packed else levels.view(torch.uint8) ^ 128, row_scales, offsets)

    matrix = Stored((height, width), take, form)
    return matrix.unpacked() if form.block % 32 else matrix


def _width_and_bits(name: str, parts: dict[str, Extent], quantisation: Quantisation) -> tuple[int, int]:
    if "_packed" not in parts:
        return parts[""].shape[1], 8
    words = parts["_packed"].shape[1]
    saved = int(parts["_shape"].stored().whole().flatten()[-1]) if "_shape" in parts else None
    widths = {bits: saved or words * 32 // bits for bits in quantisation.bits}
    fits = [(width, bits) for bits, width in widths.items() if ceil_div(width * bits, 32) == words]
    if len(fits) != 1:
        raise _unreadable(name, "is packed to a width that its quantization_config does not explain")
    return fits[0]


def _tile(name: str, shape: tuple[int, int], scales: Extent, quantisation: Quantisation) -> tuple[int, int]:
    grid = (*scales.shape, 1, 1)[:2]
    for tile in (*quantisation.tiles, (1, shape[1]), shape):
        if tuple(map(ceil_div, shape, tile)) == grid:
            return tile
    raise _unreadable(name, f"has scales of shape {list(scales.shape)}, which its quantization_config does not explain")


def _zero_points(zeros: Extent, grid: tuple[int, ...], rows: Tensor, bits: int) -> Tensor:
    """These rows' zero points, counted from the lowest code. Packed ones run down the rows, several to a word."""
    if zeros.dtype != torch.int32:
        return dataclasses.replace(zeros, shape=grid).take(rows).int() + (1 << bits - 1)
    per_word = 32 // bits
    return zeros.take(rows // per_word) >> (rows % per_word * bits)[:, None] & (1 << bits) - 1


def _unsigned(packed: Tensor, bits: int) -> Tensor:
    return torch.from_numpy(bit_fields(packed.view(torch.uint8).numpy(), bits, 1))


def _unreadable(name: str, problem: str) -> StartupError:
    return StartupError(f"The checkpoint's {name} {problem}; use the original checkpoint or a GGUF file.")
