"""Runs Transom and llama-server in turn on one GGUF file, over HTTP, and prints the ratios."""

import argparse
import asyncio
import sys

from servers import TRANSOM, running
from workloads import WORKLOADS, connected, prose_tokens

from transom.host import usable_cores

_MEMORY = "resident memory"


async def measure(command: list[str], names: list[str], prose_ids: list[int]) -> dict[str, float]:
    results = {}
    with running(command) as server:
        async with connected(server.url, prose_ids) as client:
            for name in names:
                client.random.seed(name)
                results[name] = await WORKLOADS[name].run(client)
                print(f"  {name}: {results[name]:.2f} {WORKLOADS[name].unit}", file=sys.stderr)
        return results | {_MEMORY: server.resident_bytes() / 2**30}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--llama-server", help="a native build; without it, Transom runs alone")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    arguments = parser.parse_args()

    prose_ids = prose_tokens(arguments.model)
    commands = {"Transom": [*TRANSOM, arguments.model]}
    if arguments.llama_server:
        flags = ["-t", str(usable_cores()), "-np", "16", "-c", "147456", "-fa", "on"]
        commands["llama-server"] = [arguments.llama_server, "-m", arguments.model, *flags]
        commands["with --swa-full"] = [*commands["llama-server"], "--swa-full"]
    results = {}
    for server, command in commands.items():
        print(server, file=sys.stderr)
        results[server] = asyncio.run(measure(command, arguments.workloads, prose_ids))

    ours = results.pop("Transom")
    print("| Workload | Unit | Transom |" + "".join(f" {peer} | Ratio |" for peer in results))
    print("|---" * (3 + 2 * len(results)) + "|")
    for name, figure in ours.items():
        peers = "".join(f" {theirs[name]:.4g} | {figure / theirs[name]:.2f}x |" for theirs in results.values())
        print(f"| {name} | {'GiB' if name == _MEMORY else WORKLOADS[name].unit} | {figure:.4g} |{peers}")


if __name__ == "__main__":
    main()
