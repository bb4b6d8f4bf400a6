"""Weights from a folder of safetensors files."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from transom.errors import StartupError
from transom.loading.files import damaged, read_json
from transom.loading.hub import INDEX_FILE
from transom.loading.tensors import EMBEDDING, HEAD

_FLOAT_TYPES = {"BF16", "F16", "F32", "F64"}
_NOT_TEXT_WEIGHTS = ("vision_tower.", "multi_modal_projector.", "rotary_emb.")


class SafetensorsSource:
    whole_gains = False

    def __init__(self, folder: Path) -> None:
        found = {name: (path, shape) for path in _weight_files(folder) for name, shape in _shapes_in(path).items()}
        prefix = min((name.removesuffix(EMBEDDING) for name in found if name.endswith(EMBEDDING)), key=len, default="")
        names = {HEAD if name.endswith(HEAD) else name.removeprefix(prefix): name for name in found}
        self._homes = {short: (found[name][0], name) for short, name in names.items()}
        self.shapes = {short: found[name][1] for short, name in names.items()}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        path, saved_name = self._homes[name]
        with safe_open(path, "pt") as file:  # reopened each time, so that pages already read leave our memory
            rows: Tensor = file.get_slice(saved_name)[start:stop]
        return rows


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    shards = read_json(folder / INDEX_FILE).get("weight_map", {}).values()
    files = sorted({folder / name for name in shards} or folder.glob("*.safetensors"))
    if not files:
        raise StartupError(
            f"{folder} has no safetensors weights, and pickles (.bin, .pt) are never loaded; convert it."
        )
    return files


def _shapes_in(path: Path) -> dict[str, tuple[int, ...]]:
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            slices = {
                name: file.get_slice(name) for name in names if not any(part in name for part in _NOT_TEXT_WEIGHTS)
            }
            if other := {view.get_dtype() for view in slices.values()} - _FLOAT_TYPES:
                raise StartupError(
                    f"{path} holds quantised {min(other)} tensors; use the original checkpoint or a GGUF file."
                )
            return {name: tuple(view.get_shape()) for name, view in slices.items()}
    except OSError:
        raise StartupError(f"{path} is missing or unreadable; download the checkpoint again.") from None
    except SafetensorError:
        raise damaged(path) from None
