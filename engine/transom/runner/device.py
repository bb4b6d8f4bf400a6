"""Choosing a device and its back end, and measuring its memory."""

import importlib.util
from typing import NamedTuple

import torch

from transom.description.devices import profile_of
from transom.errors import StartupError
from transom.options import EngineOptions
from transom.sizing.capacity import usable_bytes
from transom.system import host
from transom_kernels.backend import Backend

_CACHE_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}


class Memory(NamedTuple):
    free: int  # for one rank
    peak: int = 0  # what a GPU took and gave back since the last measurement


def choose_backend(options: EngineOptions, rank: int = 0) -> Backend:
    dtype = torch.float32 if options.dtype == "float32" else torch.bfloat16
    ranks = options.tensor_parallel_size
    if options.device == "cpu" or (options.device == "auto" and not torch.cuda.is_available()):
        from transom_kernels.cpu.backend import CpuBackend

        return CpuBackend(dtype, max(1, host.usable_cores() // ranks))
    if not torch.cuda.is_available():
        raise StartupError(
            "torch sees no CUDA device; install a CUDA build of torch and a driver, or use --device cpu."
        )
    if ranks > torch.cuda.device_count():
        raise StartupError(f"torch sees {torch.cuda.device_count()} GPUs, not {ranks}; lower --tensor-parallel-size.")
    from transom_kernels.cuda.chips import unsupported

    if reason := unsupported(torch.cuda.get_device_capability(rank), options.kv_cache_dtype, options.quantization):
        raise StartupError(reason)
    if importlib.util.find_spec("triton") is None:
        raise StartupError("The GPU kernels need Triton; run `pip install triton`, or use --device cpu.")
    from transom_kernels.cuda.backend import CudaBackend

    torch.cuda.set_device(rank)
    return CudaBackend(torch.device("cuda", rank), dtype)


def cache_dtype(backend: Backend, options: EngineOptions) -> torch.dtype:
    return _CACHE_DTYPES.get(options.kv_cache_dtype, backend.dtype)


def measure_memory(backend: Backend, options: EngineOptions) -> Memory:
    profile = profile_of(backend.device.type)
    if profile.is_host:
        return Memory(usable_bytes(options, profile, free=host.available_memory()))
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    held = torch.cuda.memory_reserved()
    free, total = torch.cuda.mem_get_info()
    peak = torch.cuda.max_memory_reserved() - held
    torch.cuda.reset_peak_memory_stats()
    return Memory(usable_bytes(options, profile, free=free, total=total, held=held), peak)
