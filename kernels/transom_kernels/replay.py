"""The rule that makes replay safe, and its enforcement.

A replay repeats only the back end's operations. Between them, a forward pass may ask a tensor's shape and take views
of it, and nothing else: any other result would keep the value that it had when it was recorded. The rule is the same
on every back end, so a model that records on one records on all.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_DESCRIPTIONS = {
    *("shape", "size", "ndim", "dim", "numel", "__len__", "stride", "is_contiguous"),
    *("dtype", "itemsize", "element_size", "nbytes", "device", "is_cpu", "is_cuda"),
}
# Some of these copy when they cannot give a view, so each result is checked too.
_VIEWS = {
    *("__getitem__", "select", "narrow", "split", "split_with_sizes", "tensor_split", "chunk", "unbind"),
    *("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "expand_as"),
    *("transpose", "permute", "movedim", "t", "T", "mT", "contiguous", "to", "float", "detach"),
}
_HOST_READS = {
    *("item", "tolist", "numpy", "__array__", "cpu", "equal", "allclose", "nonzero", "unique", "masked_select"),
    *("__bool__", "__int__", "__index__", "__float__", "__contains__"),
}
_in_plain = ContextVar("in_plain", default=False)


class ReplayError(RuntimeError):
    """A forward pass did something that a replay would not repeat. It is a fault in the model's code."""


def operation(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Marks a back end's own operation, which sees to its own replay and so is not watched."""

    @functools.wraps(function)
    def unwatched(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return unwatched


@contextlib.contextmanager
def inside_plain() -> Iterator[None]:
    """Allows any torch code but what reads a device's values on the host, which a graph cannot hold."""
    outside = _in_plain.set(True)
    try:
        yield
    finally:
        _in_plain.reset(outside)


class ReplayGuard(TorchFunctionMode):
    """While it is entered, this thread's torch calls raise `ReplayError` if they break the rule."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__  # a property, or a function
        if name in _DESCRIPTIONS:
            return func(*args, **kwargs)
        if name in _HOST_READS and not (_in_plain.get() and args[0].is_cpu):
            raise ReplayError(f"`{name}` reads a tensor's values on the host, and a replay would not read them again.")
        if _in_plain.get():
            return func(*args, **kwargs)
        if name in _VIEWS and args and not _placed_by_a_tensor(name, (args[1:], kwargs)):
            result = func(*args, **kwargs)
            views = [result] if isinstance(result, Tensor) else result
            if all(view.untyped_storage() is args[0].untyped_storage() for view in views):
                return result
        raise ReplayError(f"A replay would miss `{name}`. Run it through the back end's `plain`.")


def _placed_by_a_tensor(name: str, arguments: Any) -> bool:
    """`x[i]` is a view even where `i` is a tensor of one integer, but it is of the row that `i` names today."""
    if name.endswith("_as"):
        return False
    for leaf in tree_leaves(arguments):
        parts = (leaf.start, leaf.stop, leaf.step) if isinstance(leaf, slice) else (leaf,)
        if any(isinstance(part, Tensor) for part in parts):
            return True
    return False
