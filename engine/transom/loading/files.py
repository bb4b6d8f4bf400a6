"""Reading a checkpoint's small files."""

import json
import re
from pathlib import Path
from typing import Any

from transom.errors import StartupError

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# What a tokenizer, a chat template and an image processor are read from.
PROMPT_FILES = [
    "chat_template.j*",
    "tokenizer*.json",
    "special_tokens_map.json",
    "processor_config.json",
    "preprocessor_config.json",
]


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    except OSError as error:
        raise StartupError(f"{path} cannot be read ({error.strerror}); check the path.") from None


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file. A missing file counts as an empty one."""
    if not path.exists():
        return {}
    try:
        values = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise StartupError(f"{path} is not valid JSON ({error}); mend it or download it again.") from None
    if not isinstance(values, dict):
        raise StartupError(f"{path} must hold a JSON object; mend it or download it again.")
    return values


def gguf_parts(name: str) -> list[str]:
    """From the name of any part of a split GGUF, the names of all. Another name stands alone."""
    if not (split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", name)):
        return [name]
    return [f"{split[1]}-{part + 1:05}-of-{split[2]}.gguf" for part in range(max(1, int(split[2])))]


def damaged(path: Path) -> StartupError:
    return StartupError(f"{path} is truncated or damaged; delete it and download it again.")
