"""The back ends under test. Without a GPU, Triton's kernels run in its interpreter."""

import pytest
import torch

from transom_kernels.cpu.backend import CpuBackend
from transom_kernels.reference.backend import ReferenceBackend


def make_backend(name, dtype=torch.float32):
    if name == "reference":
        return ReferenceBackend(torch.device("cpu"), dtype)
    if name == "cpu":
        return CpuBackend(dtype, threads=2)
    pytest.importorskip("triton")
    from transom_kernels.cuda.backend import CudaBackend

    if torch.cuda.is_available():
        return CudaBackend(torch.device("cuda"), dtype)
    # The interpreter's bfloat16 products are wrong, so float16 stands in for the 16-bit path.
    return CudaBackend(torch.device("cpu"), torch.float16 if dtype == torch.bfloat16 else dtype)


def like_a_gpu(name="cpu"):
    """Its steps overlap, and are padded to a few sizes."""
    backend = make_backend(name)
    backend.asynchronous, backend.replay_sizes, backend.recordings_kept = True, (2, 5, 8), None
    return backend
