"""Runs Transom and its peers in turn on the same weights, over HTTP, and prints the ratios."""

import argparse
import asyncio
import contextlib
import itertools
import json
import secrets
import statistics
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from servers import NO_DRAFTS, TRANSOM, already_running, llama_server, running, wait_for_quiet
from workloads import WORKLOADS, connected, prose_tokens

_MEMORY = "peak memory"
_PLAIN = ("one-stream", "chat-mix", "long-prompt")

Figures = dict[str, dict[str, list[float]]]  # by workload, then server, then round


@dataclass
class Match:
    """Servers that take the same workloads. The first is the one whose ratios are given."""

    servers: dict[str, list[str] | str]  # a command, or the URL of one that is running
    workloads: tuple[str, ...] = _PLAIN
    figures: Figures = field(default_factory=lambda: defaultdict(lambda: defaultdict(list)))


def matches(arguments: argparse.Namespace) -> dict[str, Match]:
    def llama(model: str, *flags: str) -> list[str]:
        return [*llama_server(arguments.folder, model, slots=16, context=147456), *flags]

    bf16, q8_0 = (str(arguments.folder / f"{name}.gguf") for name in ("bf16", "q8_0"))
    ours = [*TRANSOM, bf16, *NO_DRAFTS]
    drafting_peers = {
        f"llama-server, {kind}": llama(bf16, "--spec-type", kind) for kind in ("ngram-mod", "ngram-simple")
    }
    found = {
        "bf16": Match({"Transom": ours, "llama-server": llama(bf16)}),
        "int8": Match({"Transom": [*ours, "--quantization", "int8"], "llama-server, Q8_0": llama(q8_0)}),
        "reuse": Match(
            {"Transom": ours, "llama-server": llama(bf16), "with --swa-full": llama(bf16, "--swa-full")}, ("follow-up",)
        ),
        "drafts": Match({"Transom": [*TRANSOM, bf16], "without drafts": ours, **drafting_peers}, ("copy",)),
        "draft-cost": Match({"Transom": [*TRANSOM, bf16], "without drafts": ours}, (*_PLAIN, "follow-up")),
    }
    for path in arguments.gguf:
        found[Path(path).stem] = Match(
            {"Transom": [*TRANSOM, path, *NO_DRAFTS], "llama-server": llama(path)}, _PLAIN[:1]
        )
    if arguments.vllm:
        found["vllm"] = Match({"Transom": ours, "vLLM": arguments.vllm})
    return found


async def measure(match: Match, rounds: int, prose_ids: list[int]) -> None:
    """The servers all stay up and take each workload one after another, since a shared machine's speed drifts."""
    async with contextlib.AsyncExitStack() as stack:
        servers = {
            server: already_running(command) if isinstance(command, str) else stack.enter_context(running(command))
            for server, command in match.servers.items()
        }
        clients = {
            server: await stack.enter_async_context(connected(servers[server].url, prose_ids)) for server in servers
        }
        run = secrets.token_hex()  # a server that was already running may have cached an earlier run's prompts
        for round_number, name, server in itertools.product(range(rounds), match.workloads, servers):
            wait_for_quiet()
            clients[server].random.seed(f"{run} {name} {round_number}")
            match.figures[name][server].append(figure := await WORKLOADS[name].run(clients[server]))
            print(f"round {round_number + 1}, {name}, {server}: {figure:.4g} {WORKLOADS[name].unit}", file=sys.stderr)
        match.figures[_MEMORY] = {server: [process.peak_bytes() / 2**30] for server, process in servers.items()}


def ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def print_table(match: Match) -> None:
    first, *peers = match.servers
    print(f"| Workload | Unit | {first} |" + "".join(f" {peer} | Ratio |" for peer in peers))
    print("|---" * (3 + 2 * len(peers)) + "|")
    for name, by_server in match.figures.items():
        unit = "GiB" if name == _MEMORY else WORKLOADS[name].unit
        cells = [name, unit, f"{statistics.median(by_server[first]):.3g}"]
        for theirs in map(by_server.__getitem__, peers):
            cells += [f"{statistics.median(theirs):.3g}", f"{ratio(by_server[first], theirs):.2f}x"]
        print(f"| {' | '.join(cells)} |", flush=True)


def plot(path: str, saved: dict[str, Figures]) -> None:
    """Against the fastest peer in each match."""
    from matplotlib.figure import Figure

    bars = {
        f"{title}: {name}": min(ratio(by_server["Transom"], by_server[peer]) for peer in peers)
        for title, figures in saved.items()
        for name, by_server in figures.items()
        if name != _MEMORY and (peers := set(by_server) - {"Transom", "without drafts"})
    }
    figure = Figure(figsize=(7, 1 + 0.35 * len(bars)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(bars), list(bars.values())), fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel="Speed over llama-server's, or vLLM's where named", xlim=(0, 1.15 * max(bars.values())))
    axes.invert_yaxis()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with a native llama-server, bf16.gguf and q8_0.gguf")
    parser.add_argument(
        "--matches", nargs="+", help="bf16, int8, reuse, drafts, draft-cost, vllm or a --gguf's stem (all)"
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="in place of each match's own")
    parser.add_argument("--gguf", nargs="+", default=[], help="more files, each served by both as it is")
    parser.add_argument("--vllm", help="the URL of a vLLM on this machine that serves the same weights")
    parser.add_argument("--rounds", type=int, default=1, help="figures and ratios are medians over these")
    parser.add_argument("--save", type=Path, help="a JSON file that gathers the figures of several runs")
    parser.add_argument("--plot", help="an image of the ratios")
    arguments = parser.parse_args()

    known = matches(arguments)
    prose_ids = prose_tokens(str(arguments.folder / "bf16.gguf"))
    saved = json.loads(arguments.save.read_text()) if arguments.save and arguments.save.exists() else {}
    for title in arguments.matches or known:
        known[title].workloads = arguments.workloads or known[title].workloads
        asyncio.run(measure(known[title], arguments.rounds, prose_ids))
        print(f"\n{title}\n")
        print_table(known[title])
        saved[title] = known[title].figures
        if arguments.save:
            arguments.save.write_text(json.dumps(saved))
    if arguments.plot:
        plot(arguments.plot, saved)


if __name__ == "__main__":
    main()
