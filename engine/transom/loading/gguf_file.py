"""The GGUF container. The `gguf` package's own reader takes ten seconds over Gemma's vocabulary."""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from transom.errors import StartupError
from transom.loading.files import damaged

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9


class GgufTensor(NamedTuple):
    shape: tuple[int, ...]  # outermost first
    type: Any
    offset: int
    row_bytes: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self.offset = 0

    def unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + layout, self._data, self.offset)
        self.offset += struct.calcsize("<" + layout)
        return values

    def string(self) -> str:
        start = self.offset + 8
        self.offset = start + struct.unpack_from("<Q", self._data, self.offset)[0]
        if self.offset > len(self._data):
            raise ValueError("a string runs past the end")
        return self._data[start : self.offset].decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.unpack(_SCALARS[kind])[0]
        kind, count = self.unpack("IQ")
        return (
            list(self.unpack(f"{count}{_SCALARS[kind]}"))
            if kind in _SCALARS
            else [self.value(kind) for _ in range(count)]
        )


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, GgufTensor] = {}
        try:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                self._read_header(_Cursor(data))
                if any(self._start + t.offset + t.rows * t.row_bytes > len(data) for t in self.tensors.values()):
                    raise damaged(path)
        except (struct.error, ValueError, LookupError, RecursionError):
            raise damaged(path) from None
        except OSError as error:
            raise StartupError(f"{path} cannot be read ({error.strerror}); check its permissions.") from None

    def _read_header(self, cursor: _Cursor) -> None:
        magic, version, tensor_count, key_count = cursor.unpack("4sIQQ")
        if magic != b"GGUF" or version not in (2, 3):
            raise StartupError(f"{self.path} is not a GGUF file; give a GGUF file or a checkpoint's whole folder.")
        for _ in range(key_count):
            key = cursor.string()
            self.metadata[key] = cursor.value(*cursor.unpack("I"))
        for _ in range(tensor_count):
            name = cursor.string()
            *dimensions, kind, offset = cursor.unpack(f"{cursor.unpack('I')[0]}QIQ")
            if kind not in gguf.GGML_QUANT_SIZES:
                raise self._unsupported(f"type {kind}")
            block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            row_bytes = dimensions[0] // block * block_bytes
            self.tensors[name] = GgufTensor(tuple(dimensions[::-1]), gguf.GGMLQuantizationType(kind), offset, row_bytes)
        self._start = cursor.offset + -cursor.offset % self.metadata.get("general.alignment", 32)

    def read(self, name: str, start: int, stop: int) -> NDArray[np.float32]:
        """Rows of a tensor, dequantised. They are read, not mapped, so that the file never counts as our memory."""
        tensor = self.tensors[name]
        offset = self._start + tensor.offset + start * tensor.row_bytes
        data = np.fromfile(self.path, np.uint8, (stop - start) * tensor.row_bytes, offset=offset)
        try:
            return np.asarray(gguf.dequantize(data.reshape(stop - start, -1), tensor.type))
        except NotImplementedError:
            raise self._unsupported(tensor.type.name) from None

    def _unsupported(self, kind: str) -> StartupError:
        return StartupError(f"{self.path} holds {kind} weights, which are not supported; use a Q8_0 or K-quant file.")
