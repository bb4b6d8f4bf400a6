"""Triton's cache of compiled kernels, made so that damage or a full or read-only disk costs a compile and no more."""

import atexit
import functools
import hashlib
import logging
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.cache import FileCacheManager

logger = logging.getLogger(__name__)

_CHECKSUM_SUFFIX = ".sha256"


class KernelCache(FileCacheManager):  # type: ignore[misc]
    """One kernel's files, each with a checksum beside it. Triton reads back what it puts, so a put must succeed."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self._edited_by_hand = override
        try:
            super().__init__(key, override=override, dump=dump)
        except OSError as error:
            self._move_to_spare_folder(error)

    def get_file(self, filename: str) -> str | None:
        path: str | None = super().get_file(filename)
        return path if path and (self._edited_by_hand or _is_intact(path)) else None

    def get_group(self, filename: str) -> dict[str, str] | None:
        if self.get_file(f"__grp__{filename}") is None:
            return None
        paths: dict[str, str] | None = super().get_group(filename)
        return paths if paths and all(map(_is_intact, paths.values())) else None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        contents = data if isinstance(data, bytes) else str(data).encode()
        try:
            return self._put_with_checksum(contents, filename)
        except OSError as error:
            self._move_to_spare_folder(error)
            return self._put_with_checksum(contents, filename)

    def _put_with_checksum(self, contents: bytes, filename: str) -> str:
        path: str = super().put(contents, filename)
        super().put(hashlib.sha256(contents).digest(), filename + _CHECKSUM_SUFFIX)
        return path

    def _move_to_spare_folder(self, error: OSError) -> None:
        self.cache_dir = os.path.join(_spare_folder(error.strerror), self.key)
        self.lock_path = os.path.join(self.cache_dir, "lock")
        os.makedirs(self.cache_dir, exist_ok=True)


def use_kernel_cache() -> None:
    """Has Triton keep its kernels in a `KernelCache`, unless the user chose another manager."""
    if knobs.cache.manager_class is None:
        knobs.cache.manager_class = KernelCache


def _is_intact(path: str) -> bool:
    try:
        return hashlib.sha256(Path(path).read_bytes()).digest() == Path(path + _CHECKSUM_SUFFIX).read_bytes()
    except OSError:
        return False


@functools.cache
def _spare_folder(cause: str | None) -> str:
    logger.warning("Kernels cannot be saved in %s (%s), so they are compiled at each start", knobs.cache.dir, cause)
    folder = tempfile.mkdtemp(prefix="transom-kernels-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
