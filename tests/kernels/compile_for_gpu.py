"""Compiles every Triton launch for a chip that need not be present: `compile_for_gpu.py CAPABILITY`.

It runs apart from pytest, whose Triton is in interpreter mode. Prints one JSON record for each kernel.
"""

import json
import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from transom_kernels.cuda import attention, blocks, draw, rowwise
from transom_kernels.geometry import Activation, KVShape
from transom_kernels.paging import LayerPages, PagedRows
from transom_kernels.sampling import Sampling

# (head width, grouped query heads, soft-cap, type)
ATTENTION_SHAPES = [
    (16, 1, None, torch.bfloat16),
    (64, 3, None, torch.bfloat16),
    (128, 2, 50.0, torch.bfloat16),
    (256, 4, None, torch.bfloat16),
    (512, 16, None, torch.bfloat16),
    (256, 2, 50.0, torch.float32),
    (512, 8, None, torch.float32),
]


class AbsentGpu:
    """Enough of a driver for Triton to bind, specialise and compile a launch as it would for real."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, _device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def compile_launch(kernel, grid, *args, **constants):
    compiled = kernel.warmup(*args, grid=grid, **constants)
    record = {
        "kernel": kernel.__name__,
        "type": str(args[0].dtype),
        "constants": str(constants),
        "shared": compiled.metadata.shared,
        "machine_code": len(compiled.asm["cubin"]),
        "tensor_cores": "mma" in compiled.asm["ptx"],
    }
    print(json.dumps(record))


def main():
    triton.runtime.driver.set_active(AbsentGpu())
    for module in (attention, blocks, draw, rowwise):
        module.launch = compile_launch
    index = torch.zeros(3, dtype=torch.int32)
    rows = PagedRows(index.view(1, 3), index, index, index, index, [2, 1])
    for width, group, softcap, dtype in ATTENTION_SHAPES:
        shape = KVShape(2, width, width)
        pages = LayerPages(torch.empty(1, 80 * shape.token_elements, dtype=dtype), 0, 80, shape)
        qkv = torch.empty(3, 2 * (group + 2) * width, dtype=dtype)
        gains = None if softcap else torch.empty(2, width)
        q = blocks.rotate_and_store(qkv, gains, 1e-6, torch.empty(3, width), pages, rows)
        attention.attend(q, pages, rows, 0.1, softcap)
    x, gain = torch.empty(3, 5376, dtype=torch.bfloat16), torch.empty(5376)
    for update, update_gain in [(None, None), (x, None), (x, gain)]:
        rowwise.add_norm(x, update, update_gain, gain, 1e-6)
    rowwise.gated(x, Activation.GELU_TANH)
    ones, zero = np.ones(1, np.float32), np.zeros(1, np.int64)
    sampling = Sampling(
        zero.repeat(2), zero[:0], ones[:0], ones[:0], ones, zero, ones, ones, np.zeros((1, 2), np.int64)
    )
    draw.draw(torch.zeros(1, 262144), sampling)


if __name__ == "__main__":
    main()
