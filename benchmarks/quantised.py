"""Times quantised files of released shapes beside llama-server, over HTTP, and beside the hardware's bound.

One server runs at a time, so that large files fit.
"""

import argparse
import asyncio
import statistics
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from dummy_gguf import dummy_file
from hardware import bandwidth, byte_arithmetic
from servers import NO_DRAFTS, TRANSOM, llama_server, running, wait_for_quiet
from workloads import Client, connected, prose_tokens

from transom.description.spec import ModelSpec
from transom.loading.checkpoint import open_checkpoint
from transom.options import EngineOptions
from transom.system.host import usable_cores

_TYPES = ("Q8_0", "Q4_1", "Q5_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4")
_FILES = ("1b-Q4_0", "4b-Q4_K_M", *(f"slice-{name}" for name in _TYPES))


@dataclass(frozen=True, kw_only=True)
class Job:
    """Equal requests, all sent at once. With replies of one token it times prompts, and otherwise replies."""

    prompt: int
    reply: int = 1
    streams: int = 1

    def __str__(self) -> str:
        return f"a {self.prompt:,}-token prompt" if self.reply == 1 else f"streams: {self.streams}"

    async def rate(self, client: Client) -> float:
        """Tokens a second."""
        requests = [(client.prompt(self.prompt), self.reply) for _ in range(self.streams)]
        tokens = self.prompt if self.reply == 1 else self.reply
        return self.streams * tokens / await client.timed(requests, self.streams)


@dataclass(frozen=True, kw_only=True)
class Machine:
    bytes_per_second: float
    multiply_adds: float

    def bound(self, job: Job, spec: ModelSpec, file_bytes: int) -> float:
        """Tokens a second, if a step only read the weights once, or only multiplied by them."""
        if job.reply == 1:
            last_layer = spec.layer_parameters(len(spec.layers) - 1)  # most of it is needed for one token alone
            return self.multiply_adds / (spec.active_layer_parameters - last_layer)
        arithmetic = self.multiply_adds / (spec.active_layer_parameters + spec.table_parameters)
        return min(arithmetic, job.streams * self.bytes_per_second / file_bytes)


def jobs_for(name: str) -> list[Job]:
    prompt = Job(prompt=2048 if name.startswith("1b") else 512)
    if name.startswith("slice"):
        return [prompt]
    return [prompt, Job(prompt=4, reply=64), Job(prompt=4, reply=64, streams=8)]


async def served_rates(command: list[str], jobs: Iterable[Job], rounds: int, prose_ids: list[int]) -> list[float]:
    with running(command) as server:
        async with connected(server.url, prose_ids) as client:
            return [await median_rate(job, client, rounds) for job in jobs]


async def median_rate(job: Job, client: Client, rounds: int) -> float:
    wait_for_quiet()
    rates = [await job.rate(client) for _ in range(rounds)]
    print(f"{job}: {', '.join(f'{rate:.1f}' for rate in rates)}", file=sys.stderr)
    return statistics.median(rates)


def ik_rate(folder: Path, path: Path, job: Job) -> float:
    """By ik_llama.cpp's own benchmark, with no HTTP and no sampling."""
    command = [str(folder / "llama-batched-bench"), "-m", str(path), "-t", str(usable_cores()), "-fa", "1", "-rtr"]
    command += ["-c", "4096", "-npp", str(job.prompt), "-ntg", str(job.reply), "-npl", str(job.streams)]
    wait_for_quiet()
    report = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout
    table = [[cell.strip() for cell in line.split("|")] for line in report.splitlines() if line.startswith("|")]
    figures = dict(zip(table[0], table[-1], strict=True))
    return float(figures["S_PP t/s" if job.reply == 1 else "S_TG t/s"])


def print_rows(name: str, arguments: argparse.Namespace, machine: Machine, prose_ids: list[int]) -> None:
    path = dummy_file(name, arguments.tokenizer, arguments.dummies)
    spec = open_checkpoint(str(path), EngineOptions()).spec
    jobs = jobs_for(name)
    commands = ([*TRANSOM, str(path), *NO_DRAFTS], llama_server(arguments.folder, str(path), slots=8, context=20480))
    rates = [asyncio.run(served_rates(command, jobs, arguments.rounds, prose_ids)) for command in commands]
    for job, ours, theirs in zip(jobs, *rates, strict=True):
        share = ours / machine.bound(job, spec, path.stat().st_size)
        ik = f" {ik_rate(arguments.ik, path, job):.1f} |" if arguments.ik else ""
        print(f"| {name} | {job} | {ours:.1f} | {share:.0%} | {theirs:.1f} | {ours / theirs:.2f}x |{ik}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with a native llama-server")
    parser.add_argument("--tokenizer", type=Path, required=True, help="any Gemma 3 GGUF")
    parser.add_argument("--dummies", type=Path, required=True, help="a folder to keep the files in")
    parser.add_argument("--files", nargs="+", default=_FILES, help="as dummy_gguf.py names them")
    parser.add_argument("--ik", type=Path, help="a folder with ik_llama.cpp's llama-batched-bench")
    parser.add_argument("--rounds", type=int, default=3, help="figures are medians over these")
    arguments = parser.parse_args()

    prose_ids = prose_tokens(str(arguments.tokenizer))
    machine = Machine(bytes_per_second=bandwidth(), multiply_adds=byte_arithmetic())
    print(f"{machine.bytes_per_second / 1e9:.1f} GB/s, {machine.multiply_adds / 1e9:.0f} billion multiply-adds/s")
    columns = ["File", "Tokens/s for", "Transom", "Of the bound", "llama-server", "Ratio"]
    if arguments.ik:
        columns.append("ik_llama.cpp")
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in arguments.files:
        print_rows(name, arguments, machine, prose_ids)


if __name__ == "__main__":
    main()
