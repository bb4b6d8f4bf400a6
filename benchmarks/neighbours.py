"""One stream's speed beside processes that spin, for Transom and llama-server in turn, over HTTP."""

import argparse
import asyncio
import contextlib
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from servers import NO_DRAFTS, TRANSOM, running, wait_for_quiet
from workloads import Client, connected, prose_tokens

from transom.system.host import usable_cores

_PROMPT_TOKENS = 4
_PROBE_TOKENS = 4


@contextlib.contextmanager
def spinning(count: int, own_sessions: bool) -> Iterator[None]:
    command = [sys.executable, "-c", "while True: pass"]
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen(command, start_new_session=own_sessions))
            stack.callback(process.kill)
        yield


async def tokens_per_second(client: Client, seconds: float) -> float:
    """A short reply sizes the one that is timed, since a server may be a hundred times slower than it was."""
    probe_seconds = await client.timed([(client.prompt(_PROMPT_TOKENS), _PROBE_TOKENS)])
    tokens = max(_PROBE_TOKENS, round(_PROBE_TOKENS * seconds / probe_seconds))
    return tokens / await client.timed([(client.prompt(_PROMPT_TOKENS), tokens)])


async def measure(command: list[str], arguments: argparse.Namespace) -> dict[int, float]:
    """The median speed for each number of neighbours."""
    speeds: dict[int, list[float]] = {count: [] for count in (0, *arguments.neighbours)}
    with running(command) as server:
        async with connected(server.url, prose_tokens(arguments.model)) as client:
            for _ in range(arguments.rounds):
                wait_for_quiet()
                for count, own in speeds.items():
                    with spinning(count, arguments.own_sessions):
                        own.append(await tokens_per_second(client, arguments.seconds))
    return {count: statistics.median(own) for count, own in speeds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--llama-server", type=Path, help="a native build, to measure too")
    parser.add_argument("--neighbours", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="about how long each timed reply takes")
    parser.add_argument(
        "--own-sessions", action="store_true", help="for the neighbours; Linux may share cores out by session"
    )
    arguments = parser.parse_args()

    commands = {"Transom": [*TRANSOM, arguments.model, *NO_DRAFTS]}
    if arguments.llama_server:
        flags = ["-m", arguments.model, "-t", str(usable_cores()), "-c", "8192", "-fa", "on"]
        commands["llama-server"] = [str(arguments.llama_server), *flags]
    print("| Tokens/s | Quiet |" + "".join(f" Beside {count} |" for count in arguments.neighbours))
    print("|---" * (2 + len(arguments.neighbours)) + "|")
    for name, command in commands.items():
        speeds = asyncio.run(measure(command, arguments))
        quiet = speeds.pop(0)
        cells = "".join(f" {speed:.3g} ({speed / quiet:.0%}) |" for speed in speeds.values())
        print(f"| {name} | {quiet:.3g} |{cells}", flush=True)


if __name__ == "__main__":
    main()
