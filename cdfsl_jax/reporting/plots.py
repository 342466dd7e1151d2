"""Plots as PNG files. Users' names are kept out of them where they can be: the page has fonts for every script."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from cdfsl_jax.inference.records import Record
from cdfsl_jax.reporting.tables import Table

_STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}


def colour(label: int) -> str:
    return matplotlib.colors.to_hex(matplotlib.colormaps["tab20"](2 * label % 20 + label // 10 % 2))


def _png(figure: Figure) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # glyphs that the font lacks
        figure.savefig(file, format="png", dpi=130, bbox_inches="tight")
    return file.getvalue()


@matplotlib.rc_context(_STYLE)
def accuracies(table: Table) -> bytes:
    tasks = list(dict.fromkeys(row[2] for row in table.rows))
    readers = list(dict.fromkeys(row[:2] for row in table.rows))
    figure = Figure((6.5, 0.7 + 0.3 * len(readers)))
    axes = figure.subplots()
    for task in tasks:
        places, means, intervals = zip(
            *((readers.index(r[:2]), r[4], r[5]) for r in table.rows if r[2] == task), strict=True
        )
        axes.errorbar(means, places, xerr=intervals, fmt="o", markersize=4, capsize=3, label=task)
    axes.set_yticks(range(len(readers)), [", ".join(reader) for reader in readers])
    axes.set(xlabel="accuracy, %", ylim=(len(readers) - 0.5, -0.5))
    axes.grid(axis="x", alpha=0.3)
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return _png(figure)


@matplotlib.rc_context(_STYLE)
def curves(record: Record, endings: Sequence[str]) -> bytes | None:
    """A panel for each stage and ending, with a line for each metric whose name has that ending."""
    panels: dict[tuple[str, str], dict[str, list[tuple[int, float]]]] = {}
    for line in record.log:
        for name in line:
            if (ending := name.partition("/")[2]) in endings:
                panels.setdefault((line["stage"], ending), {}).setdefault(name.partition("/")[0], []).append(
                    (line["step"], line[name])
                )
    if not panels:
        return None
    columns = min(len(panels), 4)
    figure = Figure((2.6 * columns, 2.2 * -(-len(panels) // columns)), layout="constrained")
    for number, (stage, ending) in enumerate(panels, 1):
        axes = figure.add_subplot(
            -(-len(panels) // columns), columns, number, title=f"{stage}: {ending}", xlabel="step"
        )
        for name, points in panels[stage, ending].items():
            axes.plot(*zip(*points, strict=True), marker="." if len(points) < 20 else "", linewidth=1, label=name)
        axes.legend(frameon=False)
    return _png(figure)


@matplotlib.rc_context(_STYLE)
def scatter(panels: dict[str, np.ndarray], labels: np.ndarray) -> bytes:
    figure = Figure((4.5 * len(panels), 4.5))
    for axes, (title, points) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        axes.scatter(*points.T, s=10, c=[colour(label) for label in labels])
        axes.set_title(title)
        axes.set_axis_off()
    return _png(figure)
