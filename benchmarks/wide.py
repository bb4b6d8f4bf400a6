"""Times many shapes and settings through `LLM` on a CPU, each beside the hardware's bound for the same work."""

import argparse
import random
import statistics
from array import array
from dataclasses import dataclass, field, replace
from typing import Any

from hardware import bandwidth, byte_arithmetic, float_arithmetic, seconds

from transom import LLM
from transom.description.spec import ModelSpec
from transom.loading.checkpoint import built_in_shapes
from transom.protocol.request import Decoding, Generate, Request
from transom.runner.inputs import idle_inputs

_GEMMA = Decoding(top_k=64, top_p=0.95)


@dataclass(frozen=True)
class Case:
    """Streams that each read a prompt and then decode."""

    streams: int = 1
    context: int = 100
    decoding: Decoding = field(default=_GEMMA)


CASES = {
    **{f"streams-{streams}": Case(streams) for streams in (1, 4, 16, 64)},
    "greedy": Case(decoding=Decoding(temperature=0)),
    "top-p": Case(decoding=Decoding(top_p=0.95)),
    "penalties": Case(decoding=Decoding(top_k=64, repetition_penalty=1.1, frequency_penalty=0.3)),
    "logprobs": Case(decoding=Decoding(top_k=64, top_p=0.95, logprobs=5)),
    "chats-16": Case(16, 550),
    **{f"prompt-{thousands}k": Case(context=1000 * thousands) for thousands in (1, 2, 8, 32)},
}


def attention_work(spec: ModelSpec, context: int, itemsize: int) -> tuple[int, int]:
    """The bytes and multiply-adds of one query."""
    seen = [(min(context, layer.window or context), layer) for layer in spec.layers]
    return (
        sum(n * layer.kv.token_elements(itemsize) * itemsize for n, layer in seen),
        sum(n * layer.query_heads * (layer.kv.query_width + layer.kv.value_width) for n, layer in seen),
    )


def prefill(llm: LLM, case: Case) -> None:
    """Leaves every stream decoding."""
    chance = random.Random(str(case))
    for stream in range(case.streams):
        prompt = array("i", [2, *chance.choices(range(1000, 30_000), k=case.context - 1)])
        llm.engine.add(Request(stream, prompt, Generate(500, case.decoding, seed=stream)))
    while len({event.request_id for event in llm.engine.step()}) < case.streams:
        pass


def cancel(llm: LLM, case: Case) -> None:
    for stream in range(case.streams):
        llm.engine.cancel(stream)


def run(llm: LLM, case: Case, multiply_adds: float, weight_bytes: int) -> str:
    """The bound is to read each weight and cached byte once, or to do the arithmetic if that is slower."""
    spec = llm.engine.loaded.model.spec
    itemsize = llm.engine.info.capacity.layout.itemsize
    prompt_rate = case.streams * case.context / seconds(lambda: prefill(llm, case))
    # Bandwidth drifts on a shared machine, so it is measured between the steps.
    turns = [(statistics.median(seconds(llm.engine.step) for _ in range(5)), bandwidth()) for _ in range(5)]
    step, bytes_per_second = map(statistics.median, zip(*turns, strict=True))
    cancel(llm, case)

    screened = case.decoding.logprobs is None and (case.decoding.top_k or not case.decoding.temperature)
    read = spec.active_layer_parameters * weight_bytes + spec.table_parameters * (1 if screened else weight_bytes)
    cache_bytes, products = attention_work(spec, case.context, itemsize)
    decode_bound = max(
        (read + case.streams * cache_bytes) / bytes_per_second,
        case.streams * (spec.active_layer_parameters + spec.table_parameters + products) / multiply_adds,
    )
    owners = tuple(layer for layer in spec.layers if not layer.shares_cache)
    whole = replace(spec, layers=owners[:-1])  # the last one only writes its keys and values
    per_token = whole.active_layer_parameters + attention_work(whole, case.context // 2, itemsize)[1]
    prompt_share = prompt_rate * per_token / multiply_adds
    return f"{prompt_rate:.0f} | {prompt_share:.0%} | {case.streams / step:.1f} | {decode_bound / step:.0%}"


def skipping_gain(llm: LLM) -> float:
    """How much faster a 512-token chunk is when rows that need no logits stop early."""
    model = llm.engine.loaded.model
    every_row = idle_inputs([512], dict.fromkeys(model.cache.pages, 1), llm.engine.info.capacity.pages, False)
    last_row = replace(every_row, output_counts=[1])
    return seconds(lambda: model.forward(every_row)) / seconds(lambda: model.forward(last_row))


def from_command_line(description: str | None) -> tuple[LLM, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", help="a built-in shape gets dummy weights")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--quantization")
    parser.add_argument("--kv-cache-dtype")
    arguments = parser.parse_args()

    flags: dict[str, Any] = {"quantization": arguments.quantization, "kv_cache_dtype": arguments.kv_cache_dtype}
    flags |= {"load_format": "dummy" if arguments.model in built_in_shapes() else "auto"}
    llm = LLM(arguments.model, device="cpu", spec_method="none", enable_prefix_caching=False, **flags)
    llm.engine.warm_up()
    prefill(llm, Case(context=512))  # the step budget follows measured times
    cancel(llm, Case())
    return llm, arguments


def main() -> None:
    llm, arguments = from_command_line(__doc__)
    multiply_adds = byte_arithmetic() if arguments.quantization == "int8" else float_arithmetic()
    print(f"{bandwidth() / 1e9:.1f} GB/s, {multiply_adds / 1e9:.0f} billion multiply-adds/s")
    print("| Case | Prompt tokens/s | Of the bound | Output tokens/s | Of the bound |\n|---|---|---|---|---|")
    for name in arguments.cases:
        print(f"| {name} | {run(llm, CASES[name], multiply_adds, 1 if arguments.quantization else 2)} |", flush=True)
    if llm.engine.loaded.model.spec.layers[-1].shares_cache:
        print(f"Skipping the layers that share a cache makes prefill {skipping_gain(llm):.1f}x as fast.")


if __name__ == "__main__":
    main()
