"""A PEFT adapter's small files: its base, its settings and any tokenizer of its own."""

import atexit
import math
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transom.errors import StartupError
from transom.loading.files import ADAPTER_CONFIG, INDEX_FILE, PROMPT_FILES, WEIGHTS_FILE, read_json

# Any other setting that is turned on is refused, since each release of PEFT adds some that change the numbers.
_UNDERSTOOD = {
    *("base_model_name_or_path", "revision", "modules_to_save"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "ensure_weight_tying"),
    # The saved tensors show what these did.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "task_type"),
    *("modules_to_tie", "target_modules_to_tie"),
    # These matter only in training, or to PEFT itself.
    *("lora_dropout", "inference_mode", "eva_config", "auto_mapping", "peft_version"),
    *("runtime_config", "megatron_core", "qalora_group_size", "fan_in_fan_out"),
}
_CHOICES = {
    "peft_type": ("LORA",),
    # The others (PiSSA, OLoRA, LoftQ and so on) train against a base that they have changed.
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal"),
}


@dataclass(frozen=True)
class Adapter:
    folder: Path
    repo: str | None
    config: dict[str, Any]

    def named_base(self) -> tuple[str, str | None]:
        """With its revision. As in transformers, a whole model in the adapter's own folder comes first."""
        if not self.repo and any((self.folder / name).exists() for name in (WEIGHTS_FILE, INDEX_FILE)):
            return str(self.folder), None
        name, revision = self.config.get("base_model_name_or_path"), self.config.get("revision")
        if not name or not isinstance(name, str):
            raise StartupError(f"{self.folder / ADAPTER_CONFIG} names no base model; give --lora-base-model.")
        return name, revision if isinstance(revision, str) and revision else None

    def check(self) -> None:
        for key, value in self.config.items():
            supported = value in _CHOICES[key] if key in _CHOICES else key in _UNDERSTOOD or not value
            if not supported:
                raise StartupError(
                    f"The adapter has {key} = {value!r}, which is not supported; "
                    "merge it with PEFT first, or delete the key if it is only a note."
                )
        for key in ("use_rslora", "use_dora", "ensure_weight_tying"):
            self._setting(key, bool, "true or false")
        self._setting("modules_to_save", list, "a list")
        self.rank_and_scale("")

    def rank_and_scale(self, module: str) -> tuple[float, float]:
        rank, alpha = self._number("r", "rank_pattern", module), self._number("lora_alpha", "alpha_pattern", module)
        return rank, alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def prompt_files(self, base: Path | None) -> Path | None:
        """Where to read a tokenizer, template and processor: the adapter's own, and the base's for any it lacks."""
        own = _prompt_files_in(self.folder)
        if base is None or base.is_file():
            if "chat_template.jinja" in own and "tokenizer.json" not in own:
                raise StartupError(f"{self.folder} has a template and no tokenizer.json; copy in the base model's.")
            return self.folder if "tokenizer.json" in own else base
        if not own:
            return base
        files = _prompt_files_in(base)
        if read_json(self.folder / "tokenizer_config.json").get("chat_template") or "chat_template.json" in own:
            files.pop("chat_template.jinja", None)
        elif "tokenizer_config.json" in files:  # it is about to be hidden, and may hold the only template
            files.setdefault("chat_template.json", files["tokenizer_config.json"])
        links = Path(tempfile.mkdtemp(prefix="transom-adapter-"))
        atexit.register(shutil.rmtree, links, ignore_errors=True)
        for name, path in (files | own).items():
            (links / name).symlink_to(path.absolute())
        return links

    def _setting(self, key: str, kind: type, wanted: str) -> Any:
        if (value := self.config.get(key)) is not None and not isinstance(value, kind):
            raise _wrong(key, value, wanted)
        return value

    def _number(self, key: str, patterns_key: str, module: str) -> float:
        patterns = self._setting(patterns_key, dict, "an object") or {}
        try:
            matches = [value for pattern, value in patterns.items() if re.match(rf"(.*\.)?({pattern})$", module)]
        except re.error:
            raise _wrong(patterns_key, patterns, "regular expressions") from None
        value = matches[0] if matches else self.config.get(key, 8)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise _wrong(patterns_key if matches else key, value, "a positive number")
        return value


def _prompt_files_in(folder: Path) -> dict[str, Path]:
    return {path.name: path for pattern in PROMPT_FILES for path in folder.glob(pattern)}


def _wrong(key: str, value: Any, wanted: str) -> StartupError:
    return StartupError(f"The adapter's config has {key} = {value!r}, but Transom needs {wanted}.")
