"""Runs Transom and llama-server in turn on one GGUF file, over HTTP, and prints the ratios."""

import argparse
import asyncio
import contextlib
import itertools
import statistics
import sys
from collections import defaultdict

from servers import TRANSOM, running
from workloads import WORKLOADS, connected, prose_tokens

from transom.host import usable_cores

_MEMORY = "resident memory"

Figures = dict[str, dict[str, list[float]]]  # by workload, then server, then round


async def measure(commands: dict[str, list[str]], names: list[str], rounds: int, prose_ids: list[int]) -> Figures:
    """The servers all stay up and take each workload one after another, since a shared machine's speed drifts."""
    figures: Figures = defaultdict(lambda: defaultdict(list))
    async with contextlib.AsyncExitStack() as stack:
        servers = {server: stack.enter_context(running(command)) for server, command in commands.items()}
        clients = {
            server: await stack.enter_async_context(connected(servers[server].url, prose_ids)) for server in servers
        }
        for round_number, name, server in itertools.product(range(rounds), names, servers):
            clients[server].random.seed(f"{name} {round_number}")
            figures[name][server].append(figure := await WORKLOADS[name].run(clients[server]))
            print(f"round {round_number + 1}, {name}, {server}: {figure:.4g} {WORKLOADS[name].unit}", file=sys.stderr)
        figures[_MEMORY] = {server: [process.resident_bytes() / 2**30] for server, process in servers.items()}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--llama-server", help="a native build; without it, Transom runs alone")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=1, help="figures and ratios are medians over these")
    arguments = parser.parse_args()

    peers = {}
    if arguments.llama_server:
        flags = ["-m", arguments.model, "-t", str(usable_cores()), "-np", "16", "-c", "147456", "-fa", "on"]
        peers = {"llama-server": [arguments.llama_server, *flags]}
        peers["with --swa-full"] = [*peers["llama-server"], "--swa-full"]
    commands = {"Transom": [*TRANSOM, arguments.model], **peers}
    figures = asyncio.run(measure(commands, arguments.workloads, arguments.rounds, prose_tokens(arguments.model)))

    print("| Workload | Unit | Transom |" + "".join(f" {peer} | Ratio |" for peer in peers))
    print("|---" * (3 + 2 * len(peers)) + "|")
    for name, by_server in figures.items():
        ours = by_server["Transom"]
        cells = [name, "GiB" if name == _MEMORY else WORKLOADS[name].unit, f"{statistics.median(ours):.3g}"]
        for theirs in map(by_server.__getitem__, peers):
            ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
            cells += [f"{statistics.median(theirs):.3g}", f"{ratio:.2f}x"]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
