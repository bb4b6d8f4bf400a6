"""How a kernel finds a token's keys and values."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from transom_kernels.geometry import BLOCK_TOKENS, KVShape
from transom_kernels.transfer import upload


class PageStrides(NamedTuple):
    """Element counts that place one head's block. Keys, values and an 8-bit cache's scales follow one another.

    The order inside each is the back end's.
    """

    page: int
    layer_offset: int
    block: int
    head: int
    values_offset: int
    scales_offset: int
    page_tokens: int


@dataclass(frozen=True, eq=False)
class LayerPages:
    """One layer's share of every page in the arena."""

    arena: Tensor  # [pages, page elements]; int8 and float8_e4m3fn have a scale for each token and head
    offset: int
    page_tokens: int
    shape: KVShape

    @cached_property
    def strides(self) -> PageStrides:
        block = BLOCK_TOKENS * self.shape.token_elements(self.arena.itemsize)
        values = BLOCK_TOKENS * self.shape.stored_key_width
        scales = values + BLOCK_TOKENS * self.shape.stored_value_width
        return PageStrides(
            page=self.arena.shape[1],
            layer_offset=self.offset,
            block=block,
            head=block // self.shape.heads,
            values_offset=values,
            scales_offset=scales,
            page_tokens=self.page_tokens,
        )


@dataclass(frozen=True, eq=False)
class PagedRows:
    """The rows of a step, as layers of one kind see them. All tensors are int32.

    Position `p` of sequence `s` is in page `table[s, p // page_tokens % slots]`. That one rule reads a ring and a
    growing list alike. A row attends to positions `first` to `last`, both included.
    """

    table: Tensor  # [sequences, slots]
    sequence: Tensor  # [rows]
    position: Tensor
    first: Tensor
    last: Tensor
    run_lengths: list[int]  # how many consecutive rows each sequence has
    _tiles: dict[tuple[int, bool | None], Tensor] = field(default_factory=dict)

    def tiles(self, size: int, *, single: bool | None = None) -> Tensor:
        """Cut runs into `[tiles, 2]` of (first row, rows). `single` picks only one-row runs, or only longer ones."""
        if (size, single) not in self._tiles:
            tiles: list[tuple[int, int]] = []
            start = 0
            for length in self.run_lengths:
                if single is None or single == (length == 1):
                    tiles += [(start + done, min(size, length - done)) for done in range(0, length, size)]
                start += length
            self._tiles[size, single] = upload(np.array(tiles, np.int32).reshape(-1, 2), self.table.device)
        return self._tiles[size, single]
