"""What differs between a CPU and a GPU, outside their kernels."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class DeviceProfile:
    """One kind of device: how its memory is shared out, how large its steps are, and how it holds weights."""

    name: str
    is_host: bool  # its memory is the machine's, which ranks and other programs share, and it can read files in a step
    runtime_bytes: int  # an allowance for each rank: the processes themselves on a CPU, and CUDA's context on a GPU
    cache_share: float  # of the memory left beside the weights, the most that the cache takes unasked
    measures_steps: bool  # whether its allocator can say what a step took; otherwise the estimate stands
    step_tokens: int
    head_rows: int  # logits are made this many rows at a time: each row is a megabyte
    free_draft_rows: int  # a step of this many rows takes about as long as one of a single row
    activation_itemsize: int | None  # None follows --dtype
    copies_head: bool  # whether an unquantised head has an int8 copy beside it
    row_multiple: int  # that a matrix's height is padded to
    code_multiple: int  # that the bytes of a row's packed codes are padded to


CPU = DeviceProfile(
    name="cpu",
    is_host=True,
    runtime_bytes=1536 << 20,
    cache_share=0.25,
    measures_steps=False,
    step_tokens=512,
    head_rows=64,
    free_draft_rows=6,
    activation_itemsize=4,
    copies_head=True,
    row_multiple=16,
    code_multiple=1,
)
GPU = DeviceProfile(
    name="cuda",
    is_host=False,
    runtime_bytes=1 << 30,
    cache_share=1.0,
    measures_steps=True,
    step_tokens=4096,
    head_rows=256,
    free_draft_rows=64,
    activation_itemsize=None,
    copies_head=False,
    row_multiple=1,
    code_multiple=32,
)


def profile_of(device_type: str) -> DeviceProfile:
    """The profile for a type of torch device, or a value of --device. Anything but a CPU counts as a GPU."""
    return CPU if device_type == CPU.name else GPU
