import functools
import os

import pytest

import tiny
from backends import make_backend
from serving import serve
from transom import LLM


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return functools.cache(lambda family: tiny.save(tiny.tiny_model(family), tmp_path_factory.mktemp(family)))


@pytest.fixture
def load(monkeypatch):
    def load(model, backend="cpu", **flags):
        with monkeypatch.context() as patch:
            if backend != "cpu":
                patch.setattr("transom.core.choose_backend", lambda _: make_backend(backend))
            return LLM(model, **{"device": "cpu", "dtype": "float32", "kv_cache_memory_bytes": "32MiB"} | flags)

    return load


@pytest.fixture(scope="session")
def server(tiny_folder):
    """Tiny Gemma 3, shared by tests that leave it running."""
    with serve(tiny_folder("gemma3_text"), "--dtype", "float32", "--max-num-batched-tokens", "64") as running:
        yield running


@pytest.fixture(scope="session")
def real_gemma():
    if not (path := os.environ.get("TRANSOM_TEST_GEMMA")):
        pytest.skip("set TRANSOM_TEST_GEMMA to a GGUF file of Gemma 3 270M")
    return path
