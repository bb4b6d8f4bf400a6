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
from transom.models.config import Config

# Any other setting that is turned on is refused, since each release of PEFT adds some that change the numbers.
_APPLIED = (
    "base_model_name_or_path revision modules_to_save r lora_alpha rank_pattern alpha_pattern use_rslora use_dora "
    "ensure_weight_tying"
)
_SHOWN_BY_THE_TENSORS = (
    "target_modules exclude_modules layers_to_transform layers_pattern bias task_type modules_to_tie "
    "target_modules_to_tie"
)
_ONLY_FOR_PEFT = (
    "lora_dropout inference_mode eva_config auto_mapping peft_version runtime_config megatron_core "
    "qalora_group_size fan_in_fan_out"
)
_UNDERSTOOD = {*_APPLIED.split(), *_SHOWN_BY_THE_TENSORS.split(), *_ONLY_FOR_PEFT.split()}
_CHOICES = {
    "peft_type": ("LORA",),
    # The others (PiSSA, OLoRA, LoftQ and so on) train against a base that they have changed.
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal"),
}


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter's folder and config. It reads no weights."""

    folder: Path
    repo: str | None
    config: dict[str, Any]

    def named_base(self) -> tuple[str, str | None]:
        """The base's name and revision. As in transformers, a whole model in the adapter's own folder comes first."""
        if not self.repo and any((self.folder / name).exists() for name in (WEIGHTS_FILE, INDEX_FILE)):
            return str(self.folder), None
        name = self.config.get("base_model_name_or_path")
        revision = self.config.get("revision")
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
            self._settings.flag(key, False)
        self._settings.items("modules_to_save")
        self.rank_and_scale("")

    def rank_and_scale(self, module: str) -> tuple[float, float]:
        rank = self._number("r", "rank_pattern", module)
        alpha = self._number("lora_alpha", "alpha_pattern", module)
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

    @property
    def _settings(self) -> Config:
        return Config(self.config, subject="The adapter's config")

    def _number(self, key: str, patterns_key: str, module: str) -> float:
        """The value of the first pattern that matches a module, or else the one for all modules."""
        settings = self._settings
        patterns = settings.table(patterns_key)
        try:
            matches = [value for pattern, value in patterns.items() if re.match(rf"(.*\.)?({pattern})$", module)]
        except re.error:
            raise settings.refusal(patterns_key, patterns, "regular expressions") from None
        if matches:
            return settings.checked_number(patterns_key, matches[0])
        return settings.checked_number(key, self.config.get(key, 8))


def _prompt_files_in(folder: Path) -> dict[str, Path]:
    return {path.name: path for pattern in PROMPT_FILES for path in folder.glob(pattern)}
