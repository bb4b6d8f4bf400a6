"""What the checks of operations share. They need no pytest, so that the GPU check can run them too."""

import functools

import torch

from transom_kernels.reference.backend import ReferenceBackend

REFERENCE = ReferenceBackend(torch.device("cpu"), torch.float32)


class Checks(dict):
    """Functions of a back end, by name."""

    def cases(self, **cases):
        """Adds the decorated function once for each named tuple of further arguments."""

        def add(check):
            for name, arguments in (cases or {"": ()}).items():
                self[f"{check.__name__} {name}".strip()] = functools.partial(_seeded, check, arguments)
            return check

        return add


def _seeded(check, arguments, backend):
    torch.manual_seed(0)
    check(backend, *arguments)


def random_input(backend, *shape):
    return torch.randn(*shape).to(backend.device, backend.activation_dtype)


def plain(tensor):
    return None if tensor is None else tensor.to("cpu", torch.float32, copy=True)


def rounding(expected, dtype):
    """That of `dtype`, relative to the largest value."""
    largest = float(expected.abs().max()) if expected.numel() else 0
    return largest * (2e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps)


def assert_close(actual, expected, dtype):
    torch.testing.assert_close(plain(actual), expected, rtol=0, atol=rounding(expected, dtype))
