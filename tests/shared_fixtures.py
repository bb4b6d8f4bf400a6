import functools
import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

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
        """`backend` is a name, or a back end."""
        with monkeypatch.context() as patch:
            if backend != "cpu":
                made = make_backend(backend) if isinstance(backend, str) else backend
                patch.setattr("transom.engine.startup.choose_backend", lambda _: made)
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


@pytest.fixture(scope="session")
def slow_folder(tiny_folder, tmp_path_factory):
    """A long context, so that a request is still running whenever a test looks. One token's embedding is NaN."""
    folder = shutil.copytree(tiny_folder("gemma3_text"), tmp_path_factory.mktemp("slow") / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 400_000}))
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["model.embed_tokens.weight"][tiny.POISON] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [tiny.POISON]}))
    return folder
