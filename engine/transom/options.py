"""The options of `LLM`, which are also flags of `transom serve`."""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transom.errors import StartupError
from transom.system.units import parse_size


def option(
    default: Any,
    help: str,
    parse: Callable[[str], Any] = str,
    choices: tuple[str, ...] | None = None,
    variable: str | None = None,
) -> Any:
    """A field that the command line turns into a flag. Its variable is `TRANSOM_<FIELD>`, unless one is named."""
    metadata = {"help": help, "parse": parse, "choices": choices, "variable": variable}
    return dataclasses.field(default=default, metadata=metadata)


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def positive(text: str) -> int:
    if not str(text).isdecimal() or int(text) < 1:
        raise ValueError(f"{text!r} is not a positive whole number")
    return int(text)


def fraction(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise ValueError(f"{text!r} is not above 0 and at most 1")
    return float(text)


def switch(text: str) -> bool:
    word = str(text).lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError(f"{text!r} is neither true nor false")
    return word in ("1", "true", "yes", "on")


def size(text: str) -> int:
    return parse_size(str(text))


def words(text: str) -> tuple[str, ...]:
    """A JSON list, as vLLM takes it, or words with commas between."""
    given = (json.loads(text) if text.startswith("[") else text.split(",")) if isinstance(text, str) else text
    return tuple(str(word).strip() for word in given if str(word).strip())


def json_object(text: str) -> dict[str, Any]:
    value = json.loads(text) if isinstance(text, str) else text
    if not isinstance(value, dict):
        raise ValueError(f"{text!r} is not a JSON object")
    return value


@dataclass
class Options:
    """Checks each field, and parses those given as text."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            choices = field.metadata["choices"]
            try:
                if choices and value is not None and value not in choices:
                    raise ValueError(f"{value!r} is not one of {', '.join(choices)}")
                setattr(self, field.name, field.default if value is None else field.metadata["parse"](value))
            except ValueError as error:
                raise StartupError(f"{flag_name(field.name)}: {error}.") from None


@dataclass
class EngineOptions(Options):
    """How to load and run one model."""

    revision: str | None = option(None, "branch, tag or commit of a hub model")
    chat_template: str | None = option(None, "a Jinja file to use in place of the model's template")
    default_chat_template_kwargs: dict[str, Any] | None = option(None, "template variables, as JSON", json_object)
    language_model_only: bool = option(False, "load no vision tower, and refuse images", switch)
    allowed_media_domains: tuple[str, ...] = option((), "hosts that image URLs may name; repeat or use commas", words)
    mm_processor_kwargs: dict[str, Any] | None = option(None, "image processor settings, as JSON", json_object)
    lora_base_model: str | None = option(None, "the base of a LoRA adapter, in place of the one that it names")
    device: str = option(
        "auto", "auto takes a GPU if there is one; plan assumes that there is", choices=("auto", "cpu", "cuda")
    )
    dtype: str = option("auto", "of weights and cache; auto is bfloat16", choices=("auto", "bfloat16", "float32"))
    quantization: str | None = option(None, "round unquantised weights to 8 bits on load", choices=("int8", "fp8"))
    kv_cache_dtype: str = option("auto", "auto follows --dtype", choices=("auto", "int8", "fp8"))
    load_format: str = option("auto", "dummy makes random weights", choices=("auto", "dummy"))
    kv_cache_memory_bytes: int | None = option(None, "cache size, such as 4GiB (default: from free memory)", size)
    gpu_memory_utilization: float = option(0.9, "share of the GPU's memory to use", fraction)
    max_model_len: int | None = option(None, "context limit (default: the trained one, if it fits)", positive)
    max_num_seqs: int = option(256, "sequences that may run at once", positive)
    max_num_batched_tokens: int | None = option(None, "tokens in one step (default: by measured step time)", positive)
    enable_prefix_caching: bool = option(True, "reuse the cache of earlier prompts", switch)
    enforce_eager: bool = option(False, "replay no decode step, and so capture no CUDA graph", switch)
    tensor_parallel_size: int = option(1, "GPUs, or CPU processes, to split each layer across", positive)
    spec_method: str = option(
        "auto",
        "how to draft tokens; auto is mtp with --spec-model, otherwise ngram on a CPU",
        choices=("auto", "none", "ngram", "mtp"),
    )
    spec_model: str | None = option(None, "a Gemma 4 drafter, as a hub id or folder")
    spec_tokens: int | None = option(None, "the longest draft (default: 15 for ngram, 6 for mtp)", positive)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.spec_method == "auto" and self.spec_model:
            self.spec_method = "mtp"
        if (self.spec_method == "mtp") != bool(self.spec_model):
            raise StartupError("--spec-method mtp and --spec-model go together; give both or neither.")
        if self.spec_model and self.tensor_parallel_size > 1:
            raise StartupError("A drafter cannot be split across ranks; drop --spec-model or --tensor-parallel-size.")

    @property
    def weight_itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def cache_itemsize(self) -> int:
        return self.weight_itemsize if self.kv_cache_dtype == "auto" else 1
