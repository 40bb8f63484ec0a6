"""Figures, drawn without a display."""

from collections.abc import Mapping, Sequence
from typing import Any


def new_figure(width: float, height: float) -> tuple[Any, Any]:
    """A figure, in inches, and its axes."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.subplots()


def literal(text: str) -> str:
    """Escapes dollar signs, between which matplotlib would read maths."""
    return text.replace("$", r"\$")


def heat_map(title: str, values: Sequence[Sequence[float]], rows: Sequence[str], columns: Sequence[str]) -> Any:
    figure, axes = new_figure(2.8 + 0.6 * len(columns), 1.8 + 0.5 * len(rows))
    image: Any = axes.imshow(values, cmap="Blues")
    axes.set_xticks(range(len(columns)), columns, rotation=45, ha="right")
    axes.set_yticks(range(len(rows)), rows)
    axes.set_title(title, fontsize=10)
    for row, line in enumerate(values):
        for column, value in enumerate(line):
            colour = "white" if image.norm(value) > 0.6 else "black"
            axes.text(column, row, f"{value:.2f}", ha="center", va="center", color=colour, fontsize=8)
    figure.colorbar(image, shrink=0.8)
    return figure


def lines(title: str, ticks: Sequence[str], series: Mapping[str, Sequence[float]]) -> Any:
    figure, axes = new_figure(max(6.5, 0.3 * len(ticks)), 4.5)
    drawn = [axes.plot(values, marker="o", markersize=3)[0] for values in series.values()]
    axes.set_xticks(range(len(ticks)), ticks, rotation=45, ha="right")
    axes.set_title(title, fontsize=10)
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    figure.legend(drawn, series, loc="outside right upper")
    return figure
