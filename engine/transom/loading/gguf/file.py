"""The GGUF container. The `gguf` package's own reader takes ten seconds over Gemma's vocabulary."""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from transom.errors import StartupError
from transom.loading.files import damaged, gguf_parts

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9


class GgufTensor(NamedTuple):
    shape: tuple[int, ...]  # outermost first
    type: Any
    path: Path
    offset: int
    row_bytes: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])


class _Cursor:
    """Reads a header's values one after another."""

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
        if kind in _SCALARS:
            return list(self.unpack(f"{count}{_SCALARS[kind]}"))
        return [self.value(kind) for _ in range(count)]


class GgufFile:
    """One file, or all the parts of a split one, of which any may be named."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata, self.tensors = _read_part(path)
        if (count := self.metadata.get("split.count", 1)) <= 1:
            return
        parts = [path.with_name(name) for name in gguf_parts(path.name)]
        if len(parts) != count:
            raise StartupError(f"{path} is one of {count} parts; name them as in model-00001-of-{count:05}.gguf.")
        for part in parts:
            if not part.exists():
                raise StartupError(f"{part} is missing; put all {count} parts of the split GGUF in one folder.")
            if part != path:
                metadata, tensors = _read_part(part)
                self.metadata |= metadata
                self.tensors |= tensors

    def floats(self, name: str) -> list[float]:
        """A small tensor's values."""
        tensor = self.tensors[name]
        data = np.fromfile(tensor.path, np.uint8, tensor.rows * tensor.row_bytes, offset=tensor.offset)
        return list(map(float, gguf.dequantize(data, tensor.type)))


def unsupported_type(path: Path, kind: str) -> StartupError:
    return StartupError(f"{path} holds {kind} weights, which are not supported; use a Q8_0 or K-quant file.")


def _read_part(path: Path) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            metadata, tensors = _read_header(path, _Cursor(data))
            if any(tensor.offset + tensor.rows * tensor.row_bytes > len(data) for tensor in tensors.values()):
                raise damaged(path)
    except (struct.error, ValueError, LookupError, RecursionError):
        raise damaged(path) from None
    except OSError as error:
        raise StartupError(f"{path} cannot be read ({error.strerror}); check its permissions.") from None
    return metadata, tensors


def _read_header(path: Path, cursor: _Cursor) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    magic, version, tensor_count, key_count = cursor.unpack("4sIQQ")
    if magic != b"GGUF" or version not in (2, 3):
        raise StartupError(f"{path} is not a GGUF file; give a GGUF file or a checkpoint's whole folder.")
    metadata = {cursor.string(): cursor.value(cursor.unpack("I")[0]) for _ in range(key_count)}
    tensors = {}
    for _ in range(tensor_count):
        name = cursor.string()
        (axes,) = cursor.unpack("I")
        dimensions = cursor.unpack(f"{axes}Q")  # innermost first
        kind, offset = cursor.unpack("IQ")
        if kind not in gguf.GGML_QUANT_SIZES:
            raise unsupported_type(path, f"type {kind}")
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if dimensions[0] % block:
            raise damaged(path)
        row_bytes = dimensions[0] // block * block_bytes
        tensors[name] = GgufTensor(
            shape=dimensions[::-1], type=gguf.GGMLQuantizationType(kind), path=path, offset=offset, row_bytes=row_bytes
        )
    start = cursor.offset + -cursor.offset % metadata.get("general.alignment", 32)
    return metadata, {name: tensor._replace(offset=start + tensor.offset) for name, tensor in tensors.items()}
