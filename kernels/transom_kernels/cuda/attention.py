"""Cutting a step's rows into tiles for attention. Nothing here depends on a context's length."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from transom_kernels.cuda.attention_kernels import MAX_PARTS, MAX_SPLIT_TILES, attend_tiles, merge_parts
from transom_kernels.cuda.blocks import Geometry, geometry
from transom_kernels.cuda.chips import Chip
from transom_kernels.cuda.launch import block_for, launch
from transom_kernels.geometry import ceil_div
from transom_kernels.paging import LayerPages, PagedRows

_PROGRAMS_PER_MULTIPROCESSOR = 6  # a few waves, so that the last one matters little
_SHORT_RUN = 8  # rows; draft checks are bound by memory, as decode is


class AttentionTiling(NamedTuple):
    """The constants that size attention's programs."""

    QUERIES: int
    KEYS: int
    num_warps: int
    num_stages: int


@functools.cache
def _tilings(
    layer: Geometry, group: int, itemsize: int, cache_itemsize: int, chip: Chip
) -> tuple[AttentionTiling, AttentionTiling]:
    """For decode, and for prefill.

    Decode keeps two K/V tiles in shared memory, so that one loads while the other is used. Since the page table is
    read first, that takes five stages. Prefill takes what fits.
    """
    fewest = max(16, block_for(group))
    width = max(layer.key_block, layer.value_block)
    if itemsize == 4:  # no tensor cores: this type is for checking
        decode = AttentionTiling(QUERIES=fewest, KEYS=16, num_warps=8, num_stages=1)
        return decode, decode._replace(QUERIES=max(fewest, min(64, 4096 // width)))
    columns = layer.key_block + layer.value_block
    widened = cache_itemsize == 1  # widening takes registers
    if columns <= 256:
        keys = 64
    elif columns <= 512 or chip.roomy or widened:
        keys = 32
    else:
        keys = 16
    decode = AttentionTiling(QUERIES=fewest, KEYS=keys, num_warps=8 if widened and width > 256 else 4, num_stages=5)
    if width <= 128:
        prefill = AttentionTiling(QUERIES=128, KEYS=64, num_warps=8, num_stages=5)
    elif width <= 256 and chip.roomy:
        prefill = AttentionTiling(QUERIES=128, KEYS=64, num_warps=8, num_stages=3)
    elif width <= 256:
        prefill = AttentionTiling(QUERIES=32, KEYS=32, num_warps=4, num_stages=5)
    elif chip.roomy:
        prefill = AttentionTiling(QUERIES=64, KEYS=32, num_warps=8, num_stages=5 if layer.rotated else 3)
    else:
        prefill = AttentionTiling(QUERIES=32, KEYS=32 if widened else 16, num_warps=8, num_stages=5)
    return decode, prefill._replace(QUERIES=max(fewest, prefill.QUERIES))


def attend(
    q: Tensor, pages: LayerPages, rows: PagedRows, scale: float, softcap: float | None, sinks: Tensor | None, chip: Chip
) -> Tensor:
    layer = geometry(pages.strides, pages.shape)
    group = q.shape[1] // pages.shape.heads
    decode, prefill = _tilings(layer, group, q.itemsize, pages.arena.itemsize, chip)
    out = q.new_empty(len(q), q.shape[1] * layer.value_width)

    def run(
        programs: int,
        tiling: AttentionTiling,
        tiles: Tensor,
        spans: Tensor | None = None,
        partials: Tensor | None = None,
        log_totals: Tensor | None = None,
    ) -> None:
        launch(
            attend_tiles,
            (programs * layer.heads,),
            q,
            pages.arena,
            pages.offset,
            rows.table,
            rows.table.shape[1],
            rows.sequence,
            rows.first,
            rows.last,
            float(scale),
            sinks,
            out,
            tiles,
            len(tiles),
            spans,
            partials,
            log_totals,
            G=layer,
            GROUP=group,
            SOFTCAP=float(softcap or 0),
            **tiling._asdict(),
        )

    longest = max(rows.run_lengths, default=0)
    whole = rows.tiles(prefill.QUERIES // group, single=False)
    if longest <= _SHORT_RUN or 4 * len(whole) * layer.heads < chip.multiprocessors:  # too few to fill the chip
        whole = whole[:0]
        split = rows.tiles(decode.QUERIES // group)
        split_rows = min(longest, decode.QUERIES // group)
    else:
        split = rows.tiles(1, single=True)
        split_rows = 1
    run(len(whole), prefill, whole)

    wanted = ceil_div(_PROGRAMS_PER_MULTIPROCESSOR * chip.multiprocessors, layer.heads)
    for tiles in split.split(MAX_SPLIT_TILES.value):
        programs = len(tiles) + min(wanted, len(tiles) * MAX_PARTS.value)
        log_totals = q.new_empty(programs * layer.heads * decode.QUERIES, dtype=torch.float32)
        partials = log_totals.new_empty(len(log_totals), layer.value_width)
        spans = torch.empty_like(tiles)
        run(programs, decode, tiles, spans, partials, log_totals)
        grid = (len(tiles), layer.heads, split_rows * group)
        launch(merge_parts, grid, out, tiles, spans, partials, log_totals, G=layer, GROUP=group, QUERIES=decode.QUERIES)
    return out
