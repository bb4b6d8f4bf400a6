"""Tables and plots."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from transom.errors import TransomError


def table(rows: Sequence[Mapping[str, str]]) -> str:
    """Each row maps headings to cells. A heading has two lines."""
    columns = [[*heading.split("\n"), *(row[heading] for row in rows)] for heading in rows[0]]
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


class Panel(NamedTuple):
    y_label: str
    curves: Mapping[str, Sequence[float | None]]


def plot(path: str, title: str, x_label: str, x: Sequence[float], panels: Sequence[Panel]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2 + 4.5 * len(panels), 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for label, values in panel.curves.items():
            axes.plot(x, values, label=label, marker="o" if len(x) < 30 else None)
        axes.set(xlabel=x_label, ylabel=panel.y_label, xlim=0, ylim=0)
        axes.grid(alpha=0.3)
        if len(panel.curves) > 1:
            axes.legend()
    try:
        figure.savefig(path, dpi=130)
    except OSError as error:
        raise TransomError(f"{path} cannot be written ({error.strerror}).") from None
