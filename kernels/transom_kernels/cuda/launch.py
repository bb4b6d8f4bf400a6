"""The one place where kernels are launched, so that a test can compile each launch for a chip that it lacks."""

from typing import Any


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    if all(grid):
        kernel[grid](*args, **constants)
