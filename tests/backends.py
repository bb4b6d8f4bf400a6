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


def rounded_to_int8(x):
    """Inputs as the CPU's back end rounds them for integer weights."""
    width = x.shape[-1]
    groups = torch.nn.functional.pad(x, (0, -width % 32)).unflatten(-1, (-1, 32))
    peaks = groups.abs().amax(dim=-1, keepdim=True).clamp(min=2.0**-100)
    levels = (groups * torch.full_like(peaks, 127).div(peaks)).round()
    return (levels * peaks / 127).flatten(-2)[..., :width]


def like_a_gpu(name="cpu"):
    """Its steps overlap, and are padded to a few sizes."""
    backend = make_backend(name)
    backend.asynchronous, backend.replay_sizes, backend.recordings_kept = True, (2, 5, 8), None
    return backend
