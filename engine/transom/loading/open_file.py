"""A file of weights that stays the same for as long as it is read, or says that it has not."""

import hashlib
import os
import weakref
from pathlib import Path

from transom.errors import GenerationError, StartupError

_SAMPLES = 64
_SAMPLE_BYTES = 1024


class FileChangedError(GenerationError, StartupError):
    """It stops a start, or fails the requests of a step that reads the file while serving."""


class OpenFile:
    """Held open, so that a table read while serving outlives the file's removal, or a download that replaces it.

    It is never mapped into memory: a map of a file that is then truncated kills the process.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._status = os.fstat(self._descriptor)
        self._fingerprint = self._sample()

    def read_into(self, buffer: memoryview, offsets: list[int]) -> None:
        """Fills the buffer with equal runs of bytes, one from each offset."""
        run_bytes = len(buffer) // len(offsets)
        try:
            for index, offset in enumerate(offsets):
                self._fill(buffer[index * run_bytes : (index + 1) * run_bytes], offset)
            self._check_unchanged()  # afterwards, since a write stamps the file before it changes any byte
        except OSError as error:
            raise self._error(f"can no longer be read ({error.strerror})") from None

    def _fill(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            count = os.preadv(self._descriptor, [buffer], offset)
            if not count:
                raise self._error("was truncated after it was opened")
            buffer = buffer[count:]
            offset += count

    def _check_unchanged(self) -> None:
        status = os.fstat(self._descriptor)
        written = (status.st_size, status.st_mtime_ns) != (self._status.st_size, self._status.st_mtime_ns)
        # A rename, a removal or a new owner moves the other timestamp, and so does a copy that restores the first.
        touched = status.st_ctime_ns != self._status.st_ctime_ns
        if written or (touched and self._sample() != self._fingerprint):
            raise self._error("was overwritten after it was opened")
        self._status = status

    def _sample(self) -> bytes:
        digest = hashlib.sha256()
        for index in range(_SAMPLES):
            digest.update(os.pread(self._descriptor, _SAMPLE_BYTES, self._status.st_size * index // _SAMPLES))
        return digest.digest()

    def _error(self, problem: str) -> FileChangedError:
        return FileChangedError(f"{self._path} {problem}; restart to load the model again.")
