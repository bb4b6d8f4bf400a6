"""Measures what this machine can do at best, which bounds every other figure."""

import ctypes
import functools
import operator
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from transom.system.host import usable_cores
from transom_kernels.cpu.chip import HOST
from transom_kernels.cpu.dots import dot_for
from transom_kernels.cpu.panels import QUAD, Packing
from transom_kernels.cpu.vectors import CACHE_LINE, I32, Code, Routine, Value
from transom_kernels.quantised import Format

_CHAINS = 12  # independent sums: enough to hide an instruction's latency, and few enough for 16 registers
_TURNS = 10_000_000


def seconds(job: Callable[[], object]) -> float:
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def best_seconds(job: Callable[[], object]) -> float:
    return min(seconds(job) for _ in range(5))


def bandwidth() -> float:
    """Bytes read in a second."""
    large = torch.ones(1 << 28)
    return max(large.nbytes / best_seconds(read) for read in (large.sum, lambda: large.dot(large)))


def float_arithmetic() -> float:
    """Multiply-adds in a second, by the faster of OpenBLAS in float32 and oneDNN in bfloat16."""
    square = np.ones((2048, 2048), np.float32)
    narrow = [torch.tensor(square).bfloat16()] if torch.backends.cpu.get_cpu_capability() == "AVX512" else []
    return len(square) ** 3 / min(best_seconds(functools.partial(operator.matmul, x, x)) for x in (square, *narrow))


def byte_arithmetic() -> float:
    """Multiply-adds in a second, when every core runs its fastest dot product of bytes and nothing else."""
    dot = dot_for(Packing(Format(4, 32, torch.float16)), HOST)

    def emit(code: Code, memory: Value) -> None:
        addresses = [code.past(memory, chain, CACHE_LINE) for chain in range(_CHAINS)]
        chains = [code.variable(code.read(address, I32, HOST.byte_lanes)) for address in addresses]
        weights = code.read(memory, I32, HOST.byte_lanes)
        with code.loop(_TURNS):
            for chain in chains:
                sums = code.load(chain)
                code.store(dot.add(code, sums, weights, sums), chain)  # its own sums, so that nothing is hoisted
        for address, chain in zip(addresses, chains, strict=True):
            code.write(address, code.load(chain))

    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(Routine(HOST, "p", emit).address())
    buffers = [ctypes.create_string_buffer(_CHAINS * CACHE_LINE) for _ in range(usable_cores())]
    with ThreadPoolExecutor(len(buffers)) as pool:
        taken = best_seconds(lambda: list(pool.map(spin, buffers)))
    return len(buffers) * _TURNS * _CHAINS * HOST.byte_lanes * QUAD / taken
