"""Whole tiny models on a given back end, against transformers."""

import copy
import tempfile
from unittest import mock

import torch

import tiny
from transom import LLM, SamplingParams


def whole_model(backend, structure, replayed, length=150, new_tokens=60, **changes):
    """A scored prompt in chunks, beside a short one that decodes meanwhile."""
    model, chunk = tiny.tiny_model(structure, **changes), 32
    backend.replay_sizes = (2, 16) if replayed else ()
    flags = {
        "kv_cache_memory_bytes": "32MiB",
        "max_num_batched_tokens": chunk,
        "max_num_seqs": 4,
        "spec_method": "none",
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("transom.engine.startup.choose_backend", lambda _: backend),
    ):
        dtype = "float32" if backend.dtype == torch.float32 else "bfloat16"
        llm = LLM(tiny.save(model, folder, template=None), dtype=dtype, **flags)
    common = {"max_tokens": new_tokens, "logprobs": 3, "ignore_eos": True, "seed": 0}
    params = [SamplingParams(**common, temperature=0), SamplingParams(**common, prompt_logprobs=3, top_k=5, top_p=0.9)]
    results = llm.generate([tiny.random_prompt(3), tiny.random_prompt(length, seed=1)], params)
    for result in results:
        assert len(result.outputs[0].token_ids) == new_tokens
        if backend.dtype == torch.float32:
            assert (error := tiny.worst_error(model, result)) < 1e-3, error
        else:
            _assert_as_near_as_transformers(model, result, backend.dtype, _error_allowed(backend, llm))


def _error_allowed(backend, llm):
    """As a multiple of transformers' own. A back end that keeps activations in float32 must do better than it."""
    if backend.activation_dtype != torch.float32:
        return 2
    return 1.5 if llm.engine.loaded.model.spec.experts.chosen else 0.8


def _assert_as_near_as_transformers(model, result, dtype, allowed):
    """By the mean, since rounding may send one token to another expert."""
    output = result.outputs[0]
    tokens = result.prompt_token_ids + output.token_ids
    ours = torch.tensor([entry.chosen for entry in output.prompt_logprobs + output.logprobs])
    model.set_experts_implementation("eager")  # its grouped product refuses odd widths
    with torch.no_grad():
        exact, theirs = (
            copy.deepcopy(model).to(own)(torch.tensor([tokens])).logits[0, :-1].float().log_softmax(dim=1)[-len(ours) :]
            for own in (torch.float32, dtype)
        )
    error = (ours - exact[range(len(ours)), tokens[-len(ours) :]]).abs().mean()
    their_error = (theirs - exact).abs().mean()
    assert error < allowed * their_error, (error, their_error)
