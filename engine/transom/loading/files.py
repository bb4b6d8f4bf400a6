"""Reading a checkpoint's small files."""

import json
from pathlib import Path
from typing import Any

from transom.errors import StartupError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    except OSError as error:
        raise StartupError(f"{path} cannot be read ({error.strerror}); check the path.") from None


def read_json(path: Path) -> dict[str, Any]:
    """A missing file is an empty object."""
    if not path.exists():
        return {}
    try:
        values = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise StartupError(f"{path} is not valid JSON ({error}); mend it or download it again.") from None
    if not isinstance(values, dict):
        raise StartupError(f"{path} must hold a JSON object; mend it or download it again.")
    return values


def damaged(path: Path) -> StartupError:
    return StartupError(f"{path} is truncated or damaged; delete it and download it again.")
