"""`transom plan`."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from transom.errors import StartupError
from transom.options import EngineOptions
from transom.sizing.planning import ContextPlan, ServerPlan, plan_server
from transom.system.units import format_size
from transom_server.cli.output import Panel, plot, table
from transom_server.options import PlanOptions

_CONTEXTS = (1024, 4096, 8192, 32_768, 131_072, 262_144, 1_048_576)
_PLOT_STEPS = 200


def main(model: str, options: PlanOptions, served: EngineOptions) -> None:
    if options.memory is not None and served.kv_cache_memory_bytes is not None:
        raise StartupError("Give --memory or --kv-cache-memory-bytes, not both.")
    plan = plan_server(model, served, memory=options.memory, weight_format=options.weight_format)
    contexts = [plan.at(context) for context in _contexts(model, plan, options.context, served)]
    if options.json:
        print(json.dumps(_report(model, plan, contexts), indent=2))
    else:
        print(f"{_heading(model, plan, served)}\n")
        print("\n".join(plan.capacity.layout.table()))
        if plan.capacity.layout.state_bytes:
            print(f"Linear layers add a state of {format_size(plan.capacity.layout.state_bytes)} to each sequence.")
        print(f"\n{table(list(map(_row, contexts)))}\n")
        print("\n".join(_advice(plan, contexts, options, served)))
    if options.plot:
        _plot(options.plot, model, plan, max(each.context for each in contexts))


def _contexts(model: str, plan: ServerPlan, asked: Sequence[int], served: EngineOptions) -> Sequence[int]:
    limit = plan.capacity.max_model_len
    if too_long := [context for context in asked if context > limit]:
        source = "of --max-model-len" if served.max_model_len else f"that {model} was trained for"
        raise StartupError(f"--context {too_long[0]} is past the {limit} tokens {source}.")
    return asked or [*(context for context in _CONTEXTS if context < limit), limit]


def _report(model: str, plan: ServerPlan, contexts: list[ContextPlan]) -> dict[str, Any]:
    return {
        "model": model,
        "servable": not plan.obstacle,
        "obstacle": plan.obstacle,
        "device": plan.profile.name,
        "page_bytes": plan.capacity.layout.page_bytes,
        "weight_bytes": plan.footprint.weight_bytes,
        "working_bytes": plan.footprint.working_bytes,
        "kv_cache_bytes": plan.cache_bytes,
        "max_model_len": plan.longest_context,
        "contexts": list(map(dataclasses.asdict, contexts)),
    }


def _heading(model: str, plan: ServerPlan, served: EngineOptions) -> str:
    device = plan.profile.name
    if served.tensor_parallel_size > 1:
        device += f", each of {served.tensor_parallel_size} ranks"
    weights = format_size(plan.footprint.weight_bytes)
    heading = (
        f"{model} on {device}: weights about {weights}, working memory {format_size(plan.footprint.working_bytes)}"
    )
    return f"{heading}\nTransom cannot serve this yet. {plan.obstacle}" if plan.obstacle else heading


def _advice(plan: ServerPlan, contexts: list[ContextPlan], options: PlanOptions, served: EngineOptions) -> list[str]:
    cache = format_size(plan.cache_bytes)
    if options.memory is None:
        lines = [f"The cache is {cache}."]
        if served.kv_cache_memory_bytes is None:
            lines.append("Set it with --kv-cache-memory-bytes or --memory.")
    elif plan.longest_context:
        lines = [f"With the same flags, serve takes a cache of {cache}."]
    else:
        return [f"The model itself does not fit in {format_size(options.memory)}."]
    largest = plan.largest_cache_bytes
    if largest and largest > plan.cache_bytes:
        lines.append(f"There is room for {format_size(largest)}: serve with --kv-cache-memory-bytes {largest}.")
    if 0 < plan.longest_context < plan.capacity.max_model_len:
        lines.append(f"It holds one sequence of {plan.longest_context:,} tokens at most, so that is the context limit.")
    most = plan.capacity.max_sequences
    if any(plan.cache_bytes // each.hybrid_bytes > most for each in contexts):
        flag = "--max-num-seqs" if most == served.max_num_seqs else "--max-num-batched-tokens"
        lines.append(f"To run more than {most} at once, raise {flag}.")
    return lines


def _row(plan: ContextPlan) -> dict[str, str]:
    return {
        "\ncontext": f"{plan.context:,}",
        "cache per\nsequence": format_size(plan.hybrid_bytes),
        "if all\nglobal": format_size(plan.uniform_bytes),
        "\nratio": f"{plan.hybrid_bytes / plan.uniform_bytes:.2f}",
        "sequences\nthat fit": f"{plan.max_sequences:,}",
        "fit if all\nglobal": f"{plan.uniform_max_sequences:,}",
        "attention cut,\nprefill": f"{plan.prefill_attention_cut:.1f}x",
        "attention cut,\ndecode": f"{plan.decode_attention_cut:.1f}x",
    }


def _plot(path: str, model: str, plan: ServerPlan, longest: int) -> None:
    points = [plan.at(max(1, longest * step // _PLOT_STEPS)) for step in range(_PLOT_STEPS + 1)]
    curves = {
        "all layers global": [point.uniform_bytes / 2**30 for point in points],
        "hybrid": [point.hybrid_bytes / 2**30 for point in points],
    }
    contexts = [point.context for point in points]
    plot(path, model, "context, tokens", contexts, [Panel("cache for one sequence, GiB", curves)])
