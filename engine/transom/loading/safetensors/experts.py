"""Brings each publisher's layout of experts to the one that models ask for."""

import re
from collections import defaultdict

import torch
from torch import Tensor

from transom.errors import StartupError
from transom.loading.stored import Extent, Stored, gate_and_up, interleaved, stacked

_ONE_EXPERT = re.compile(r"(layers\.\d+)(?:\.moe)?\.experts\.(\d+)\.(gate|up|down)_proj\.weight")


def gathered_experts(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """The same tensors, with experts in stacks. Quantisers save a matrix for each expert."""
    layers: dict[str, dict[tuple[str, int], Stored]] = defaultdict(dict)
    kept = {}
    for name, tensor in tensors.items():
        if match := _ONE_EXPERT.fullmatch(name):
            layers[match[1]][match[3], int(match[2])] = tensor
        else:
            kept[name] = tensor
    for layer, found in layers.items():
        count = len({index for _, index in found})
        gates, ups, downs = (
            [found[kind, index] for index in range(count) if (kind, index) in found] for kind in ("gate", "up", "down")
        )
        shapes = {part.shape for part in gates + ups} | {part.shape[::-1] for part in downs}
        if len(gates + ups + downs) != 3 * count or len(shapes) != 1:
            raise StartupError(f"The checkpoint's {layer}.experts are missing or misshapen; download it again.")
        kept[f"{layer}.experts.gate_up_proj"] = gate_and_up(gates, ups)
        kept[f"{layer}.experts.down_proj"] = stacked(downs, (count, *downs[0].shape))
    return kept


def deinterleaved_experts(tensors: dict[str, Stored], saved: dict[str, Extent]) -> dict[str, Stored]:
    """The same tensors, with experts that were saved as `ExpertLayout.INTERLEAVED` put in order."""
    tensors = dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")) and f"{name}_blocks" not in saved:
            if name not in saved or saved[name].dtype.itemsize == 1 or len(tensor.shape) != 3:
                raise StartupError(f"The checkpoint's {name} is neither MXFP4 nor unquantised; use the original.")
            count, inputs, outputs = tensor.shape
            tensor = stacked(list(map(_transposed, saved[name].unbind())), (count, outputs, inputs))
        if name.endswith("experts.gate_up_proj"):
            tensor = tensor.deinterleaved(tensor.shape[1])
        if name.endswith("experts.gate_up_proj_bias"):
            tensor = _gate_columns_first(tensor)
        tensors[name] = tensor
    return tensors


def _transposed(matrix: Extent) -> Stored:
    def take(rows: Tensor) -> Tensor:
        first = int(rows.min())
        columns = matrix.stored().whole()[:, first : int(rows.max()) + 1]
        return columns.T.contiguous()[rows - first]

    return Stored(matrix.shape[::-1], take)


def _gate_columns_first(biases: Stored) -> Stored:
    order = interleaved(torch.arange(biases.shape[-1]), biases.shape[-1])
    return Stored(biases.shape, lambda rows: biases.whole()[rows][:, order])
