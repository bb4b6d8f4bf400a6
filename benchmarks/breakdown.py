"""Where a step's time goes on a CPU, kernel by kernel, and how much of it the thread team cannot share."""

import contextlib
import functools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from hardware import bandwidth, seconds
from wide import CASES, cancel, from_command_line, prefill

from transom.description.spec import ModelSpec
from transom_kernels.cpu import attention, blocks, draw, head, products, rowwise, team

_STEPS = 40
_PARTS = ("products", "head", "draw", "local attention", "global attention", "cache write", "other kernels")


@contextlib.contextmanager
def timed_kernels(spent: dict[str, float], spec: ModelSpec) -> Iterator[None]:
    calls: Counter[str] = Counter()

    def timed(kernel: Callable[..., None], part: str) -> Callable[..., None]:
        def run(*args: Any) -> None:
            started = time.perf_counter()
            kernel(*args)
            elapsed = time.perf_counter() - started
            kind = spec.layers[calls[part] % len(spec.layers)].cache.name
            spent[part.format(kind)] += elapsed
            calls[part] += 1

        return run

    with contextlib.ExitStack() as stack:
        for module, name, part in (
            (products, "product", "products"),
            (head, "product", "head"),
            (head, "_draw_screened", "draw"),
            (draw, "draw_rows", "draw"),
            (attention, "attend", "{} attention"),  # each step calls it once for each layer
            (blocks, "rotate_and_store", "cache write"),
            (rowwise, "add_norm", "other kernels"),
            (rowwise, "gated", "other kernels"),
            (rowwise, "place_columns", "other kernels"),
        ):
            stack.enter_context(mock.patch.object(module, name, timed(getattr(module, name), part)))
        yield


def main() -> None:
    llm, arguments = from_command_line(__doc__)
    model = llm.engine.loaded.model
    spent = defaultdict[str, float](float)
    model.replace_cache(llm.engine.info.capacity)  # drops the recordings, which hold the kernels as they were

    def report(title: str, job: Callable[[], object], units: float) -> None:
        spent.clear()
        shared_before = team.shared_seconds()
        total = seconds(job)
        serial = total - (team.shared_seconds() - shared_before)
        cells = [f"{1e3 * each / units:.2f}" for each in (total, serial, *(spent[part] for part in _PARTS))]
        print(f"| {title} | {' | '.join(cells)} | {1 - sum(spent.values()) / total:.0%} |", flush=True)

    print(f"| Milliseconds | in all | serial | {' | '.join(_PARTS)} | outside kernels |\n{'|---' * (len(_PARTS) + 4)}|")
    with timed_kernels(spent, model.spec):
        for name in arguments.cases:
            case = CASES[name]
            thousands = case.streams * case.context / 1000
            report(f"{name}, 1,000 prompt tokens", functools.partial(prefill, llm, case), thousands)
            llm.engine.step()
            report(f"{name}, a step", lambda: [llm.engine.step() for _ in range(_STEPS)], _STEPS)
            cancel(llm, case)
    print(f"Memory reads at {bandwidth() / 1e9:.1f} GB/s.")


if __name__ == "__main__":
    main()
