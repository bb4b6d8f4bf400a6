"""Weight matrices, packed in panels."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from transom_kernels.cpu import products
from transom_kernels.cpu.chip import HOST, Chip
from transom_kernels.cpu.copying import expander
from transom_kernels.cpu.inputs import input_format
from transom_kernels.cpu.memory import Slabs
from transom_kernels.cpu.packing import pack
from transom_kernels.cpu.panels import PANEL, Layout, Packing, padded_depth, panel_bytes
from transom_kernels.cpu.primitives import Array
from transom_kernels.cpu.tape import Tape
from transom_kernels.geometry import ceil_div
from transom_kernels.quantised import Quantised, Rows
from transom_kernels.replay import operation


class Workspace(NamedTuple):
    """What one back end's matrices share."""

    slabs: Slabs
    tape: Tape
    chip: Chip = HOST


class PackedMatrix:
    """A matrix in the CPU's panels, with the recipe for multiplying by it."""

    def __init__(
        self, outputs: int, inputs: int, slices: Iterable[Rows], dtype: torch.dtype, workspace: Workspace
    ) -> None:
        self.outputs = outputs
        self.inputs = inputs
        self.workspace = workspace
        slices = iter(slices)
        first = next(slices)
        self.layout: Layout = Packing(first.format) if isinstance(first, Quantised) else dtype
        self.input_format = input_format(self.layout, workspace.chip)
        self.depth = padded_depth(self.layout, inputs)
        self.recipe = products.recipe_for(self.layout, self.input_format, self.depth, workspace.chip)
        size = (ceil_div(outputs, PANEL), panel_bytes(self.layout, self.depth))
        self.panels = workspace.slabs.zeros(size, torch.uint8).numpy()
        self.nbytes = self.panels.nbytes
        filled = 0
        for rows in itertools.chain([first], slices):
            pack(rows, self.layout, self.depth, self.panels, filled)
            filled += len(rows)

    @property
    def expander(self) -> int:
        return expander(self.layout, self.workspace.chip)

    def padded(self, x: Tensor) -> Array:
        return self._with_width(x.numpy(), self.depth)

    @operation
    def linear(self, x: Tensor) -> Tensor:
        out = np.empty((x.shape[0], len(self.panels) * PANEL), np.float32)
        self.workspace.tape.run(products.product, self.padded(x), self.panels, self.recipe, out)
        return torch.from_numpy(self._with_width(out, self.outputs))

    @operation
    def rows(self, ids: Tensor) -> Tensor:
        out = np.empty((ids.shape[0], self.inputs), np.float32)
        self.workspace.tape.run(products.gather, self.panels, self.expander, self.depth, ids.numpy(), out)
        return torch.from_numpy(out)

    @operation
    def grouped(self, x: Tensor, experts: Tensor, outputs: int) -> Tensor:
        out = np.empty((experts.numel(), outputs), np.float32)
        self.workspace.tape.run(products.grouped, self.padded(x), self.panels, self.recipe, experts.numpy(), out)
        return torch.from_numpy(out)

    def _with_width(self, x: Array, width: int) -> Array:
        """Cut, or padded with zeros."""
        if x.shape[1] == width:
            return x
        resized = np.zeros((len(x), width), np.float32)
        self.workspace.tape.run(np.copyto, resized[:, : x.shape[1]], x[:, :width])
        return resized
