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
from transom.models.registry import describe
from transom.options import EngineOptions
from transom.params import SamplingParams

_GENERATION = "generation_config.json"
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Checkpoint:
    path: Path | None  # the folder or GGUF file that holds the tokenizer and processor; a bare config has neither
    weights: Path | None  # the same, unless there is an adapter
    repo: str | None  # where the weights download from
    adapter: Adapter | None
    config: dict[str, Any]
    spec: ModelSpec
    sampling_defaults: dict[str, Any]
    stop_ids: frozenset[int]
    suppressed_ids: frozenset[int]


class ModelFiles(NamedTuple):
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
        return _describe(model, path, repo)
    adapter = Adapter(path, repo, read_json(path / ADAPTER_CONFIG))
    name, revision = (lora_base, None) if lora_base else adapter.named_base()
    try:
        base = _describe(name, *_find(name, revision))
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
    path, repo, config, generation, adapter = located
    spec = describe(config)
    try:
        read_quantisation(config)
    except StartupError as error:
        raise _in_base(error) if adapter else error from None
    if adapter:
        adapter.check()
    stop_ids = (_ids(source, "eos_token_id") for source in (config, config.get("text_config") or {}, generation))
    return Checkpoint(
        path=adapter.prompt_files(path) if adapter else path,
        weights=path,
        repo=repo,
        adapter=adapter,
        config=config,
        spec=spec,
        sampling_defaults=_sampling_defaults(generation),
        stop_ids=frozenset().union(*stop_ids),
        suppressed_ids=_ids(generation, "suppress_tokens"),
    )


def _find(model: str, revision: str | None) -> tuple[Path | None, str | None]:
    """A local path, unless it is a built-in shape, and the repository that it came from."""
    path = Path(model).expanduser()
    if path.exists():
        return path.parent if path.name == ADAPTER_CONFIG else path, None
    if model in built_in_shapes():
        return None, None
    if model.startswith(("/", ".", "~")) or model.endswith((".gguf", ".json")) or not model:
        raise StartupError(f"{model!r} does not exist; check the path.")
    from transom.loading import hub

    repo, _, quant = model.partition(":")
    return hub.download_gguf(repo, quant, revision) if quant else hub.download_description(repo, revision), repo


def _describe(model: str, path: Path | None, repo: str | None) -> ModelFiles:
    if path is None:
        return ModelFiles(None, None, built_in_shapes()[model], {})
    if path.is_file() and path.suffix.lower() == ".json":
        return ModelFiles(None, None, read_json(path), {})
    if path.is_file():
        return ModelFiles(path, repo, *_gguf_configs(path))
    if not (path / "config.json").exists():
        raise StartupError(f"{path} has no config.json; give a checkpoint's folder, or the path of a GGUF file.")
    return ModelFiles(path, repo, read_json(path / "config.json"), read_json(path / _GENERATION))


def _in_base(error: StartupError) -> StartupError:
    return StartupError(f"For the adapter's base, which --lora-base-model overrides: {error}")


def _gguf_configs(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    from transom.loading.gguf import config as gguf_config
    from transom.loading.gguf.file import GgufFile

    file = GgufFile(path)
    return gguf_config.model_config(file), gguf_config.generation_config(file)


def _sampling_defaults(generation: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise StartupError(f"In the model's generation config, {error}") from None
    return defaults


def _ids(config: Mapping[str, Any], key: str) -> frozenset[int]:
    value = config.get(key)
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(token, int) for token in ids):
        raise StartupError(f"The model's config has {key} = {value!r}, but Transom needs token ids.")
    return frozenset(ids)
