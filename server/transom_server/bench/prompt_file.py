"""A user's own prompts."""

import json
from pathlib import Path
from typing import Any

from transom.errors import TransomError
from transom.loading.files import read_text
from transom_server.bench.target import Body


def read_prompts(path: Path) -> list[Body]:
    """Request bodies, each with `prompt` or `messages` and whatever else its row holds."""
    lines = [(number, line.strip()) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
    if not lines:
        raise TransomError(f"{path} holds no prompts.")
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        return [{"prompt": line} for _, line in lines]
    return [_entry(line, f"{path}, line {number}") for number, line in lines]


def _entry(line: str, where: str) -> Body:
    try:
        entry: Any = json.loads(line)
    except json.JSONDecodeError as error:
        raise TransomError(f"{where}, is not JSON ({error.msg}); write one JSON object on each line.") from None
    match entry:
        case str(text):
            body: Body = {"prompt": text}
        case {"prompt": str(text)} | {"text": str(text)}:
            body = {key: value for key, value in entry.items() if key != "text"} | {"prompt": text}
            body.pop("messages", None)  # data sets often hold both forms, and a request takes one
        case {"messages": [{"content": str() | list()}, *_]}:
            body = dict(entry)
        case _:
            raise TransomError(f'{where}, needs a "prompt" string, or "messages" whose first has content.')
    limit = body.pop("max_tokens", None)
    if limit is None:
        return body
    if type(limit) not in (int, float) or not (limit >= 1 and limit % 1 == 0):
        raise TransomError(f"{where}, has max_tokens {limit!r}; write a positive whole number.")
    return body | {"max_tokens": int(limit)}
