"""Keeps compiled kernels on disk. A cache that is damaged, full or read-only costs a compile and nothing else."""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, compiler, serialize

logger = logging.getLogger(__name__)

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class KernelCache(caching.NullCache):  # type: ignore[misc]
    """One function's compiled code, in a file for each signature.

    Replicas may share the folder. numba's own cache has an index, which two writers can spoil; this has none, and so
    needs no lock.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def load_overload(self, signature: Any, context: Any) -> Any:
        """The compiled function, or None to have numba compile it."""
        context.refresh()
        saved = _read_intact(self._path(signature, context.codegen()))
        if saved is None:
            return None
        return compiler.CompileResult._rebuild(context, *pickle.loads(saved))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:  # its code holds addresses in this process
            return
        try:
            _write_whole(self._path(signature, compiled.codegen), serialize.dumps(compiled._reduce()))
        except OSError as error:
            _warn_once(error.strerror)

    def _path(self, signature: Any, codegen: Any) -> Path:
        function = self._function
        place = (function.__module__, function.__qualname__, function.__code__.co_firstlineno)
        toolchain = (sys.implementation.cache_tag, numba.__version__, codegen.magic_tuple())
        captured = serialize.dumps([cell.cell_contents for cell in function.__closure__ or ()])
        key = hashlib.sha256(repr((place, toolchain, signature)).encode() + captured)
        return _folder() / f"{function.__name__}-{key.hexdigest()[:32]}"


@functools.cache
def _folder() -> Path:
    """The cache's folder, named after all the sources, since a kernel includes code from other files."""
    here = Path(__file__).parent
    sources = b"".join(path.read_bytes() for path in sorted([*here.glob("*.py"), *here.parent.glob("*.py")]))
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = Path(numba.config.CACHE_DIR or Path(home, "transom"))
    return root / hashlib.sha256(sources).hexdigest()[:16]


def _read_intact(path: Path) -> bytes | None:
    """A file's contents if they match its checksum. Damaged machine code would crash the process, or worse."""
    try:
        saved = path.read_bytes()
    except OSError:
        return None
    contents = saved[_CHECKSUM_BYTES:]
    return contents if hashlib.sha256(contents).digest() == saved[:_CHECKSUM_BYTES] else None


def _write_whole(path: Path, contents: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        partial.write_bytes(hashlib.sha256(contents).digest() + contents)
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@functools.cache
def _warn_once(cause: str | None) -> None:
    logger.warning("Kernels cannot be saved in %s (%s), so they are compiled at each start", _folder(), cause)
