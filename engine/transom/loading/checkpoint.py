"""Finding a model and describing it, without touching its weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from transom.description.spec import ModelSpec
from transom.errors import RequestError, StartupError
from transom.loading.files import ADAPTER_CONFIG, read_json
from transom.loading.lora.adapter import Adapter
from transom.loading.safetensors.quantisation import read_quantisation
from transom.models.config import Config
from transom.models.family import Family
from transom.models.registry import FAMILIES, describe
from transom.options import EngineOptions
from transom.params import SamplingParams

_GENERATION = "generation_config.json"
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A model that can be served: where its files are, and what its configs say. It never changes."""

    path: Path | None  # the folder or GGUF file that holds the tokenizer and processor; a bare config has neither
    weights: Path | None  # the same, unless there is an adapter
    repo: str | None  # where the weights download from
    adapter: Adapter | None
    config: dict[str, Any]
    spec: ModelSpec
    sampling_defaults: dict[str, Any]
    stop_ids: frozenset[int]
    suppressed_ids: frozenset[int]

    @property
    def family(self) -> Family:
        return FAMILIES[self.spec.family]


class ModelFiles(NamedTuple):
    """A model that has been found, with its configs read but not yet checked."""

    path: Path | None
    repo: str | None
    config: dict[str, Any]
    generation_config: dict[str, Any]
    adapter: Adapter | None = None  # the other fields are then its base's


def built_in_shapes() -> dict[str, Any]:
    return read_json(Path(__file__).parents[1] / "models" / "shapes.json")


def locate(model: str, revision: str | None, lora_base: str | None = None) -> ModelFiles:
    path, repo = _find(model, revision)
    if path is None or not (path / ADAPTER_CONFIG).exists():
        if lora_base:
            raise StartupError(f"{model} has no {ADAPTER_CONFIG}, so it is no adapter; drop --lora-base-model.")
        return _read_configs(model, path, repo)
    adapter = Adapter(path, repo, read_json(path / ADAPTER_CONFIG))
    base_name, base_revision = (lora_base, None) if lora_base else adapter.named_base()
    try:
        base_path, base_repo = _find(base_name, base_revision)
        base = _read_configs(base_name, base_path, base_repo)
    except StartupError as error:
        raise _in_base(error) from None
    return base._replace(adapter=adapter, generation_config=read_json(path / _GENERATION) or base.generation_config)


def open_checkpoint(model: str, options: EngineOptions) -> Checkpoint:
    return checkpoint_at(locate(model, options.revision, options.lora_base_model))


def open_drafter(model: str) -> Checkpoint:
    """The checkpoint of --spec-model, to which the target's revision and base do not apply."""
    return checkpoint_at(locate(model, revision=None))


def checkpoint_at(located: ModelFiles) -> Checkpoint:
    """Describes a model that has been found, and refuses one that cannot be served."""
    config = located.config
    adapter = located.adapter
    spec = describe(config)
    try:
        read_quantisation(config)
    except StartupError as error:
        raise _in_base(error) if adapter else error from None
    if adapter:
        adapter.check()
    generation = Config(located.generation_config)
    stop_ids = generation.token_ids("eos_token_id")
    for values in (config, config.get("text_config") or {}):
        stop_ids |= Config(values).token_ids("eos_token_id")
    return Checkpoint(
        path=adapter.prompt_files(located.path) if adapter else located.path,
        weights=located.path,
        repo=located.repo,
        adapter=adapter,
        config=config,
        spec=spec,
        sampling_defaults=_sampling_defaults(generation.values),
        stop_ids=stop_ids,
        suppressed_ids=generation.token_ids("suppress_tokens"),
    )


def _find(model: str, revision: str | None) -> tuple[Path | None, str | None]:
    """A local path, unless it is a built-in shape, and the repository that it came from."""
    path = Path(model).expanduser()
    if path.exists():
        return (path.parent if path.name == ADAPTER_CONFIG else path), None
    if model in built_in_shapes():
        return None, None
    if model.startswith(("/", ".", "~")) or model.endswith((".gguf", ".json")) or not model:
        raise StartupError(f"{model!r} does not exist; check the path.")
    from transom.loading import hub

    repo, _, quant = model.partition(":")
    if quant:
        return hub.download_gguf(repo, quant, revision), repo
    return hub.download_description(repo, revision), repo


def _read_configs(model: str, path: Path | None, repo: str | None) -> ModelFiles:
    if path is None:
        return ModelFiles(path=None, repo=None, config=built_in_shapes()[model], generation_config={})
    if path.is_file() and path.suffix.lower() == ".json":
        return ModelFiles(path=None, repo=None, config=read_json(path), generation_config={})
    if path.is_file():
        return _read_gguf_configs(path, repo)
    if not (path / "config.json").exists():
        raise StartupError(f"{path} has no config.json; give a checkpoint's folder, or the path of a GGUF file.")
    return ModelFiles(path, repo, read_json(path / "config.json"), read_json(path / _GENERATION))


def _in_base(error: StartupError) -> StartupError:
    return StartupError(f"For the adapter's base, which --lora-base-model overrides: {error}")


def _read_gguf_configs(path: Path, repo: str | None) -> ModelFiles:
    from transom.loading.gguf import config as gguf_config
    from transom.loading.gguf.file import GgufFile

    file = GgufFile(path)
    return ModelFiles(path, repo, gguf_config.model_config(file), gguf_config.generation_config(file))


def _sampling_defaults(generation: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise StartupError(f"In the model's generation config, {error}") from None
    return defaults
