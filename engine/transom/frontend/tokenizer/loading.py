"""Reads a checkpoint's tokenizer and chat template."""

from pathlib import Path
from typing import Any

import tokenizers

from transom.errors import StartupError
from transom.frontend.tokenizer.vocabulary import Vocabulary
from transom.loading.files import damaged, read_json, read_text


def load_vocabulary(path: Path) -> Vocabulary | None:
    if path.is_file():
        from transom.frontend.tokenizer.gguf_vocabulary import gguf_vocabulary

        return gguf_vocabulary(path)
    if not (path / "tokenizer.json").exists():
        if (path / "tokenizer_config.json").exists() or (path / "tokenizer.model").exists():
            raise StartupError(f"{path} has no tokenizer.json; copy the base model's, or save one with transformers.")
        return None
    # transformers' AutoTokenizer wraps this same object, but would bring torch into the HTTP process.
    text = read_text(path / "tokenizer.json")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception:  # the library raises nothing more exact
        raise damaged(path / "tokenizer.json") from None
    tokenizer.no_truncation()  # trainers leave these on in what they save
    tokenizer.no_padding()
    config = read_json(path / "special_tokens_map.json") | read_json(path / "tokenizer_config.json")
    tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    named = {key: value for key, value in tokens.items() if key.endswith("_token") and isinstance(value, str)}
    adds_bos = tokenizer.encode("").tokens[:1] == [named.get("bos_token")]
    return Vocabulary(tokenizer, named, adds_bos, _chat_template(path, config))


def _chat_template(folder: Path, config: dict[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    template = config.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template if isinstance(template, str) else None
