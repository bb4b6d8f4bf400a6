"""What each GPU can do. Imports no Triton."""

from typing import NamedTuple

import torch

_FIRST_WITH_BFLOAT16 = (8, 0)
_FIRST_WITH_FP8 = (8, 9)


class Chip(NamedTuple):
    """A GPU, as far as the choice of kernels and tiles depends on it."""

    capability: tuple[int, int]
    multiprocessors: int

    @property
    def has_fp8(self) -> bool:
        return self.capability >= _FIRST_WITH_FP8

    @property
    def roomy(self) -> bool:
        """Whether a program may have 227 KiB of shared memory. On other chips, kernels keep within 99 KiB."""
        return self.capability == (9, 0)


def chip_of(device: torch.device) -> Chip:
    if device.type != "cuda":
        return Chip((9, 0), 1)  # Triton's interpreter, which runs one program at a time
    properties = torch.cuda.get_device_properties(device)
    return Chip((properties.major, properties.minor), properties.multi_processor_count)


def unsupported(capability: tuple[int, int], cache_dtype: str, quantization: str | None) -> str | None:
    """Why a chip cannot run with these options, if it cannot."""
    chip = f"This GPU (compute capability {capability[0]}.{capability[1]})"
    if capability < _FIRST_WITH_BFLOAT16:
        return f"{chip} lacks bfloat16; use an Ampere or newer GPU, or --device cpu."
    for flag, value in (("--kv-cache-dtype", cache_dtype), ("--quantization", quantization)):
        if value == "fp8" and capability < _FIRST_WITH_FP8:
            return f"{chip} lacks fp8; use {flag} int8, or an Ada or newer GPU."
    return None
