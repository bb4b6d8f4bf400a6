"""Choosing a device and its back end."""

import importlib.util

import torch

from transom.errors import StartupError
from transom.host import usable_cores
from transom.options import EngineOptions
from transom_kernels.reference.backend import Backend


def choose_backend(options: EngineOptions) -> Backend:
    dtype = torch.float32 if options.dtype == "float32" else torch.bfloat16
    if options.device == "cpu" or (options.device == "auto" and not torch.cuda.is_available()):
        from transom_kernels.cpu.backend import CpuBackend

        return CpuBackend(dtype, usable_cores())
    if not torch.cuda.is_available():
        raise StartupError(
            "torch sees no CUDA device; install a CUDA build of torch and a driver, or use --device cpu."
        )
    if torch.cuda.get_device_capability() < (8, 0):
        raise StartupError(
            f"The {torch.cuda.get_device_name()} lacks bfloat16; use an Ampere or newer GPU, or --device cpu."
        )
    if importlib.util.find_spec("triton") is None:
        raise StartupError("The GPU kernels need Triton; run `pip install triton`, or use --device cpu.")
    from transom_kernels.cuda.backend import CudaBackend

    return CudaBackend(torch.device("cuda"), dtype)
