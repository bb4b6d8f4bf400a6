"""Decode steps of whole models with dummy weights."""

import random
from array import array
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import transformers

from gpu_check.clock import copy_bandwidth, wait_for
from gpu_check.workers import Figure
from transom.engine.engine import Engine
from transom.loading.checkpoint import open_checkpoint
from transom.options import EngineOptions
from transom.protocol.request import Decoding, Generate, Request

_SAMPLING = {"top_k": 64, "top_p": 0.95}  # as Gemma's makers advise


class Lengths(NamedTuple):
    prompt: int = 256
    timed: int = 64  # steps


class TimedModel:
    def __init__(self, shape: str, device: torch.device, lengths: Lengths, streams: int) -> None:
        flags: dict[str, Any] = {"max_num_seqs": streams, "max_model_len": 8 * sum(lengths), "spec_method": "none"}
        options = EngineOptions(device=device.type, load_format="dummy", kv_cache_memory_bytes=8 << 30, **flags)
        checkpoint = open_checkpoint(shape, options)
        self._engine = Engine(checkpoint, options)
        self._spec = checkpoint.spec
        self._device = device
        self._lengths = lengths

    def rate(self, streams: int) -> float:
        """Tokens in a second once every stream decodes, with scheduling and sampling."""
        engine = self._engine
        (prompt, steps) = self._lengths
        for index in range(streams):
            tokens = array("i", random.choices(range(self._spec.vocab_size), k=prompt))
            engine.add(Request(index, tokens, Generate(7 * (prompt + steps), Decoding(top_k=64, top_p=0.95))))
        while len(events := engine.step()) < streams:
            if not engine.busy or any(event.finish_reason for event in events):
                raise RuntimeError(f"A stream ended early: {events}")
        engine.step()  # a size of step that is new may have to be recorded
        started = wait_for(self._device)
        drawn = sum(event.token is not None for _ in range(steps) for event in engine.step())
        seconds = wait_for(self._device) - started
        for index in range(streams):
            engine.cancel(index)
        engine.step()
        if drawn != streams * steps:
            raise RuntimeError(f"{drawn} tokens were drawn, not {streams * steps}.")
        return drawn / seconds

    def bound(self, streams: int) -> float:
        """The rate at which a step would only read the weights and the cache that it needs, as fast as a copy."""
        spec = self._spec
        context = self._lengths.prompt + self._lengths.timed // 2
        cache = sum(min(context, layer.window or context) * layer.kv.token_elements(2) for layer in spec.layers)
        elements = spec.active_layer_parameters + spec.table_parameters + streams * cache
        return streams * copy_bandwidth(self._device) / (2 * elements)


def against_targets(
    shape: str, device: torch.device, lengths: Lengths, targets: Mapping[int, float | None]
) -> Iterator[Figure]:
    """Targets are by the number of streams. With none, it is 85% of the bound."""
    model = TimedModel(shape, device, lengths, max(targets))
    for streams, target in targets.items():
        yield _figure(
            model, shape, streams, target or 0.85 * model.bound(streams), "" if target else ", 85% of the bound"
        )


def against_transformers(shape: str, device: torch.device, lengths: Lengths, streams: int) -> Iterator[Figure]:
    theirs = _transformers_rate(shape, device, lengths, streams)
    yield Figure(f"transformers with a static cache, {shape}, {streams} streams", f"{theirs:,.0f} tokens/s")
    model = TimedModel(shape, device, lengths, streams)
    target = min(5 * theirs, 0.85 * model.bound(streams))
    yield _figure(model, shape, streams, target, ", the lower of 5x that and 85% of the bound")


def _figure(model: TimedModel, shape: str, streams: int, target: float, meaning: str) -> Figure:
    rate = model.rate(streams)
    measured = f"{rate:,.0f} tokens/s, {rate / model.bound(streams):.0%} of the bound"
    return Figure(f"Decode, {shape}, {streams} at once", measured, f"{target:,.0f}{meaning}", rate >= target)


def _transformers_rate(shape: str, device: torch.device, lengths: Lengths, streams: int) -> float:
    """On a GPU, `generate` compiles its decode step. The time of a shorter reply is taken off, and with it prefill."""
    config = transformers.AutoConfig.for_model(**open_checkpoint(shape, EngineOptions()).config)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompts = torch.randint(3, config.vocab_size, (streams, lengths.prompt))

    def seconds_for(tokens: int) -> float:
        counts = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        started = wait_for(device)
        model.generate(prompts, do_sample=True, cache_implementation="static", **counts, **_SAMPLING)
        return wait_for(device) - started

    # The first calls compile.
    long, short = (min(seconds_for(2 + steps) for _ in range(3)) for steps in (lengths.timed, 0))
    return streams * lengths.timed / (long - short)
