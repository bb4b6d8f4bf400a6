"""Everything that a run checks and times, by name."""

# The test suite's modules have no types.
# mypy: disable-error-code="import-not-found"

import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import attention_checks
import draw_checks
import large_checks
import matrix_checks
import model_checks
import row_checks
import torch

import tiny
from gpu_check import attention_times, model_times
from gpu_check.workers import Figure, Job
from transom.description.spec import LayerSpec
from transom.loading.checkpoint import built_in_shapes
from transom.models.registry import describe
from transom_kernels.cuda.backend import CudaBackend
from transom_kernels.geometry import KVShape

_DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}
_PUBLISHED_E2B = {1: 242, 100: 9876}  # tokens/s by streams: SGLang on an H200


def _backend(small: bool, dtype: torch.dtype = torch.bfloat16) -> CudaBackend:
    if small:  # the interpreter's bfloat16 products are wrong
        return CudaBackend(torch.device("cpu"), torch.float16 if dtype == torch.bfloat16 else dtype)
    return CudaBackend(torch.device("cuda", 0), dtype)


def _has_room() -> bool:
    """For timings and checks at once."""
    return int(torch.cuda.get_device_properties(0).total_memory) > 70 << 30


def checks(small: bool) -> dict[str, Job]:
    def job(check: Callable[..., None], dtype: str, *args: Any) -> Job:
        return Job(lambda: check(_backend(small, _DTYPES[dtype]), *args))

    operations = attention_checks.CHECKS | row_checks.CHECKS | draw_checks.CHECKS | matrix_checks.CHECKS
    jobs = {
        f"model {structure}, {dtype}, graphs {state}": job(model_checks.whole_model, dtype, structure, on)
        for state, on in (("on", True), ("off", False))
        for dtype in _DTYPES
        for structure in tiny.FAMILIES
    }
    jobs |= {f"{name}, {dtype}": job(check, dtype) for dtype in _DTYPES for name, check in operations.items()}
    jobs |= {f"large {name}": job(check, "bfloat16") for name, check in large_checks.CHECKS.items()}
    if small:
        return {name: jobs[name] for name in ("norms odd, float32", "capped_logits, bfloat16")}
    has_fp8 = _backend(small).chip.has_fp8
    return {name: job for name, job in jobs.items() if has_fp8 or not ("attend" in name and "fp8" in name)}


def timings(small: bool) -> dict[str, Job]:
    return _attention_timings(small) | (_small_model_timings() if small else _model_timings())


def _attention_timings(small: bool) -> dict[str, Job]:
    sizes = attention_times.Sizes(1, (64,), (32, 64), 32) if small else attention_times.Sizes()
    layers = {
        f"{shape} {layer.cache.name}": layer
        for shape in ("gemma-3-27b", "gemma-4-31b")
        for layer in describe(built_in_shapes()[shape]).layers
    }

    def job(timing: Callable[..., Iterator[Figure]], name: str, layer: LayerSpec) -> Job:
        return Job(lambda: timing(_backend(small), name, layer, sizes), "attention", rehearse=not small and _has_room())

    return {
        f"time {timing.__name__} {name}": job(timing, name, layer)
        for timing in (attention_times.decode, attention_times.flatness, attention_times.prefill)
        for name, layer in ({"tiny local": LayerSpec(16, 4, KVShape(2, 16, 16))} if small else layers).items()
        if layer.window or timing is not attention_times.flatness
    }


def _model_timings() -> dict[str, Job]:
    settings = torch.device("cuda", 0), model_times.Lengths()
    targets: dict[str, dict[int, float | None]] = {
        "gemma-4-31b": {1: None, 16: None},
        "gemma-4-e2b": {streams: 2 * rate for streams, rate in _PUBLISHED_E2B.items()},
        "gemma-3-27b": {1: None, 16: None},
    }
    jobs = {
        f"time {shape}": Job(functools.partial(model_times.against_targets, shape, *settings, own))
        for shape, own in targets.items()
    }
    beside = functools.partial(model_times.against_transformers, "gemma-3-1b", *settings, 16)
    return jobs | {"time gemma-3-1b beside transformers": Job(beside, rehearse=_has_room())}


def _small_model_timings() -> dict[str, Job]:
    def run() -> Iterator[Figure]:
        settings = torch.device("cpu"), model_times.Lengths(2, 1)
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch("transom.engine.startup.choose_backend", lambda _: _backend(True)),
        ):
            tiny.tiny_config("llama", num_hidden_layers=1, num_key_value_heads=1).to_json_file(
                path := Path(folder, "tiny.json")
            )
            yield from model_times.against_targets(str(path), *settings, {1: None})
            yield from model_times.against_transformers(str(path), *settings, 2)

    return {"time tiny model": Job(run, "attention")}
