"""Check the kernels and whole models on this GPU, time real shapes, and write one report."""

import argparse
import os
import sys
import time
from pathlib import Path

STARTED = time.monotonic()
ROOT = Path(__file__).parents[2]
# The project need not be installed, and the checks are those of the test suite.
sys.path[:1] = [str(ROOT / folder) for folder in ("benchmarks", "engine", "kernels", "tests", "tests/kernels")]


def main() -> None:
    parser = argparse.ArgumentParser(prog="gpu_check", description=__doc__)
    parser.add_argument("--small", action="store_true", help="a few tiny jobs on the CPU, to test this program")
    parser.add_argument("--only", default="", help="run only jobs whose names hold this pattern")
    parser.add_argument("--seconds", type=float, default=460, help="stop after this long (default: %(default)s)")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"), help="(default: %(default)s)")
    parser.add_argument("--worker", nargs="+", help=argparse.SUPPRESS)  # a log, then the jobs to run
    flags = parser.parse_args()
    os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "TRITON_INTERPRET": str(int(flags.small))}

    import torch

    if not (flags.small or torch.cuda.is_available()):
        sys.exit("torch sees no CUDA device; --small runs this program's own test on the CPU.")

    from gpu_check import jobs, report, workers

    checks = jobs.checks(flags.small)
    timings = jobs.timings(flags.small)
    if flags.worker:
        workers.work(Path(flags.worker[0]), flags.worker[1:], checks | timings)
        return
    command = [sys.executable, __file__, *["--small"] * flags.small, "--worker"]
    lanes = 1 if flags.small else min(14, len(os.sched_getaffinity(0)))
    checked, timed = workers.run_all(command, checks, timings, flags.only, lanes, STARTED + flags.seconds)
    if not checked + timed:
        sys.exit(f"No job's name holds {flags.only!r}.")
    text = report.written(checked, timed, flags.small, time.monotonic() - STARTED)
    print(text)
    flags.report.write_text(text)
    sys.exit(any(outcome.error for outcome in checked + timed))


main()
