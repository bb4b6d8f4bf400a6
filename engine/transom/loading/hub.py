"""Downloads from the Hugging Face hub. Only data files are ever fetched: no code and no pickles."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors

from transom.errors import StartupError
from transom.loading.files import ADAPTER_CONFIG, INDEX_FILE, PROMPT_FILES, WEIGHTS_FILE, gguf_parts, read_json

_SMALL_FILES = ["config.json", "generation_config.json", ADAPTER_CONFIG, INDEX_FILE, *PROMPT_FILES]
# Files that are published beside a model: projectors, drafters and calibration data.
_COMPANIONS = {"mmproj", "mtp", "assistant", "draft", "drafter", "dflash", "dspark", "eagle3", "imatrix"}


def _limit_waits(request: Any) -> None:
    seconds = max(constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT)
    request.extensions["timeout"] = dict.fromkeys(("connect", "read", "write", "pool"), seconds)


@contextmanager
def _impatient() -> Iterator[None]:
    """The hub's client waits for ever on its first questions. Once one times out, it turns to its cache."""
    hooks = huggingface_hub.get_session().event_hooks["request"]
    hooks.append(_limit_waits)
    try:
        yield
    finally:
        hooks.remove(_limit_waits)  # the session is the host program's too


@contextmanager
def _asking_for(repo: str) -> Iterator[None]:
    """Bounds each wait for the hub, and turns its errors into advice."""
    try:
        with _impatient():
            yield
    except errors.GatedRepoError:
        raise StartupError(
            f"{repo} is gated: accept its licence at https://huggingface.co/{repo}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise StartupError(f"{repo} has no such revision; check --revision.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise StartupError(
            f"{repo} is not a folder, a file or a model on the hub; check the name, and set HF_TOKEN if it is private."
        ) from None
    except Exception as error:  # each release of the hub's client lets other transport errors through
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise StartupError(
            f"{repo} could not be downloaded ({cause}); check the name, HF_TOKEN, network and disk."
        ) from None


def _download(repo: str, revision: str | None, patterns: list[str]) -> Path:
    with _asking_for(repo):
        return Path(huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=patterns))


def download_description(repo: str, revision: str | None) -> Path:
    """All but the weights, so that a model can be refused before they download."""
    folder = _download(repo, revision, _SMALL_FILES)
    if not (folder / "config.json").exists() and not (folder / ADAPTER_CONFIG).exists():
        raise StartupError(f"{repo} has no config.json; if it holds GGUF files, name one as in {repo}:Q8_0.")
    return folder


def download_weights(repo: str, folder: Path) -> None:
    shards = set(read_json(folder / INDEX_FILE).get("weight_map", {}).values())
    complete(repo, folder, [name for name in shards or [WEIGHTS_FILE] if name.endswith(".safetensors")])


def complete(repo: str, folder: Path, names: list[str]) -> None:
    """Add files to a snapshot, whose folder is named after its commit."""
    if not all((folder / name).exists() for name in names):
        _download(repo, folder.name, names)


def download_gguf(repo: str, quant: str, revision: str | None) -> Path:
    with _asking_for(repo):
        try:
            # One request, where listing the files would try a silent hub again and again.
            names = [file.rfilename for file in huggingface_hub.model_info(repo, revision=revision).siblings or ()]
            snapshot = None
        except Exception:  # offline, a file that was fetched before still serves
            snapshot = _cached_snapshot(repo, revision)
            if snapshot is None:
                raise
            names = [str(path.relative_to(snapshot)) for path in snapshot.rglob("*.gguf")]
    companions = _COMPANIONS - (_words(repo) & {"assistant", "draft"})  # a fine-tune may have these in its own name
    firsts = {gguf_parts(name)[0] for name in names if name.endswith(".gguf") and not companions & _words(name)}
    models = sorted(firsts, key=lambda name: (len(name), name))
    ending = re.compile(rf"(^|[-_./]){re.escape(quant)}(-00001-of-\d{{5}})?\.gguf$", re.IGNORECASE)
    if not (first := next(filter(ending.search, models), None)):
        raise StartupError(f"{repo} has no {quant} GGUF; choose among: {', '.join(sorted(models)) or 'none'}.")
    if snapshot:
        return snapshot / first
    with _asking_for(repo):
        paths = [huggingface_hub.hf_hub_download(repo, part, revision=revision) for part in gguf_parts(first)]
    return Path(paths[0])


def _cached_snapshot(repo: str, revision: str | None) -> Path | None:
    try:
        folder = huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=[], local_files_only=True)
    except errors.LocalEntryNotFoundError:
        return None
    return Path(folder)


def _words(name: str) -> set[str]:
    return set(re.split(r"[-_./]", name.lower()))
