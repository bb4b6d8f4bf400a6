"""Each tuned operation against the reference."""

import attention_checks
import matrix_checks
import numpy as np
import pytest
import row_checks
import torch
from attention_checks import PagedLayer, random_rotation

from backends import make_backend
from transom_kernels.cpu.memory import make_resident, residency_flags, untouched_zeros
from transom_kernels.geometry import KVShape

CHECKS = row_checks.CHECKS | matrix_checks.CHECKS | attention_checks.CHECKS


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in Triton's interpreter
@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["cpu", "triton"])
def test_operation(name, dtype, check):
    CHECKS[check](make_backend(name, getattr(torch, dtype)))


def test_cpu_attention_does_not_depend_on_chunking():
    backend, shape = make_backend("cpu", torch.bfloat16), KVShape(1, 64, 64)
    qkv, rotation = torch.randn(400, 6 * 64), random_rotation(400, shape)
    results = []
    for chunk in (400, 37, 1):
        layer, outputs = PagedLayer(backend, shape, 200, 1, 400, chunk), []
        for x, turn in zip(qkv.split(chunk), rotation.split(chunk), strict=True):
            q, rows = layer.write([len(x)], x, None, turn)
            outputs.append(backend.attend(q, layer.pages, rows, 0.1, 30.0))
        results.append(torch.cat(outputs))
    assert torch.equal(results[0], results[1])
    assert torch.equal(results[0], results[2])


def test_faulting_cache_memory_in_changes_no_byte_and_stays_near_what_is_used():
    make_backend("cpu")  # with two threads
    arena = untouched_zeros(21 << 20)
    arena[: 5 << 20] = 255
    before = arena.clone()
    flags = residency_flags(arena)
    for offsets, resident in [([100], [0, 1]), ([3 << 20], [0, 1]), ([20 << 20], [0, 1, 10])]:
        make_resident(arena.numpy(), flags, np.array(offsets))
        assert flags.nonzero()[0].tolist() == resident
    assert torch.equal(arena, before)
