"""How the CPU lays out a matrix: in panels of 16 columns, each read from start to end.

A dense panel is `[depth, 16]`, or `[depth / 2, 16, 2]` in bfloat16. Cached keys and values are dense panels too.

A packed panel is a run of blocks, each a header of scales and then its codes. Floating codes are `[depth, 16]`.
Integer codes come in *units*, 32 deep, of eight *quads*. A quad is `[16, 4]`: four bytes deep for each column, which
is what one lane of a dot product takes. A unit's quads are squeezed into `bits` such vectors, as `fields` says.
"""

from dataclasses import dataclass
from typing import NamedTuple, TypeGuard

import torch

from transom_kernels.geometry import ceil_div, round_up
from transom_kernels.quantised import Format

PANEL = 16
UNIT = 32
QUAD = 4
QUAD_BYTES = PANEL * QUAD


class HeaderPart(NamedTuple):
    offset: int  # in bytes
    vectors: int  # of 16 values, one for each column


class Field(NamedTuple):
    """Where some bits of one quad's codes lie in a unit. It is the same place in every byte."""

    quad: int
    low_bit: int  # in the code
    width: int
    vector: int
    position: int  # of the low bit, in the byte


@dataclass(frozen=True)
class Packing:
    """A format as the CPU holds it. Integer codes unpack to unsigned bytes, which are their levels plus `zero`."""

    format: Format

    @property
    def zero(self) -> int:
        form = self.format
        if form.levels:
            return -min(form.levels)
        return 0 if form.offsets else 1 << form.bits - 1

    @property
    def highest(self) -> int:
        """The largest byte that a code unpacks to."""
        form = self.format
        return max(form.levels) + self.zero if form.levels else (1 << form.bits) - 1

    @property
    def run(self) -> int:
        """The depth of a unit's codes that share their scale."""
        return self.format.group or UNIT

    @property
    def fields(self) -> list[Field]:
        """Codes are cut into widths that divide a byte, so that a shift and a mask unpack each piece."""
        fields = []
        low_bit = 0
        for width in (8, 4, 2, 1):
            if self.format.bits & width:
                for quad in range(UNIT // QUAD):
                    vector, position = divmod(quad * width, 8)
                    fields.append(Field(quad, low_bit, width, low_bit + vector, position))
                low_bit += width
        return fields

    @property
    def header(self) -> dict[str, HeaderPart]:
        """The parts that the format has, by their names in `Quantised`."""
        form = self.format
        wide = ["scales", "offsets"] if form.offsets else ["scales"]
        size = PANEL * form.scale_dtype.itemsize
        parts = {name: HeaderPart(index * size, 1) for index, name in enumerate(wide)}
        if form.group:
            groups = form.block // form.group
            for index, name in enumerate(["steps", "offset_steps"][: len(wide)]):
                parts[name] = HeaderPart(len(wide) * size + index * groups * PANEL, groups)
        return parts

    @property
    def header_bytes(self) -> int:
        form = self.format
        steps = form.block // form.group if form.group else 0
        return PANEL * (form.scale_dtype.itemsize + steps) * (2 if form.offsets else 1)

    @property
    def unit_bytes(self) -> int:
        return self.format.bits * QUAD_BYTES

    def block_depth(self, depth: int) -> int:
        return self.format.block or depth

    def panel_bytes(self, depth: int) -> int:
        return ceil_div(depth, self.block_depth(depth)) * self.header_bytes + depth // UNIT * self.unit_bytes


Layout = Packing | torch.dtype


def holds_integers(layout: Layout) -> TypeGuard[Packing]:
    return isinstance(layout, Packing) and not layout.format.floating


def padded_depth(layout: Layout, inputs: int) -> int:
    return round_up(inputs, UNIT if isinstance(layout, Packing) else 2)


def panel_bytes(layout: Layout, depth: int) -> int:
    return layout.panel_bytes(depth) if isinstance(layout, Packing) else PANEL * depth * layout.itemsize


def panel_index(depth: int, column: int, itemsize: int) -> int:
    """Where an element is in a dense panel. bfloat16 comes in pairs, so that one shift or mask widens sixteen."""
    if itemsize != 2:
        return depth * PANEL + column
    within = depth & 1
    return (depth - within) * PANEL + 2 * column + within
