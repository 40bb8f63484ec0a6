"""The report's figures."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_merge.figures import heat_map, literal, new_figure
from lightning_merge.studies.report.tables import ResultLine

_SERIES = {"mean_normalized": ("mean over tasks", "#1f6fb2"), "worst_normalized": ("worst task", "#e8a13a")}
_KEPT = "% of the expert's score kept"


def _value(scores: Mapping[str, Any], key: str) -> float:
    return float("nan") if scores[key] is None else scores[key]


def _label(line: ResultLine) -> str:
    return literal(textwrap.fill(line.label, 42, max_lines=2))


def _tidy(figure: Any, axes: Any, grid: str) -> Any:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis=grid, alpha=0.25)
    axes.set_axisbelow(True)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def bars(lines: Sequence[ResultLine]) -> Any:
    figure, axes = new_figure(8, 1.0 + 0.45 * len(lines))
    for offset, (key, (name, colour)) in zip((-0.19, 0.19), _SERIES.items(), strict=True):
        spreads = [line.test["spread"][key] or 0 for line in lines]
        drawn = axes.barh(
            [index + offset for index in range(len(lines))],
            [_value(line.test, key) for line in lines],
            0.38,
            xerr=spreads if any(spreads) else None,
            color=colour,
            label=name,
            error_kw={"linewidth": 0.8},
        )
        axes.bar_label(drawn, fmt="%.1f", padding=3, fontsize=8, bbox={"color": "white", "pad": 0.3})
    axes.set_yticks(range(len(lines)), [_label(line) for line in lines])
    axes.axvline(100, color="grey", linestyle="--", linewidth=0.8, zorder=0)
    axes.set(xlabel=_KEPT, ylim=(len(lines) - 0.4, -0.6))
    axes.margins(x=0.09)
    return _tidy(figure, axes, "x")


def sweep(lines: Sequence[ResultLine], split: str) -> Any:
    """The settings stand evenly spaced, in the grid's order."""
    figure, axes = new_figure(6.5, 3.2)
    for key, (name, colour) in _SERIES.items():
        scores = [line.scores(split) for line in lines]
        spreads = [each["spread"][key] or 0 for each in scores]
        values = [_value(each, key) for each in scores]
        axes.errorbar(
            range(len(lines)), values, spreads if any(spreads) else None, marker="o", color=colour, label=name
        )
    ticks = [literal(", ".join(map(str, line.variant["settings"].values()))[:40]) for line in lines]
    crowded = sum(map(len, ticks)) > 50
    axes.set_xticks(range(len(lines)), ticks, **({"rotation": 45, "ha": "right"} if crowded else {}))
    axes.set(xlabel=", ".join(key.rpartition(".")[2] for key in lines[0].variant["settings"]), ylabel=_KEPT)
    return _tidy(figure, axes, "y")


def movement(lines: Sequence[ResultLine]) -> Any:
    figure, axes = new_figure(8, max(3.4, 0.6 + 0.23 * len(lines)))
    points = []
    for index, line in enumerate(lines):
        place = line.model["weight_movement"], _value(line.test, "mean_normalized")
        points.append(axes.scatter(*place, marker="os^DvPX"[index % 7], alpha=0.8))
    axes.set(xlabel="weight movement (standard deviation over tasks)", ylabel=f"mean {_KEPT}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.legend(points, map(_label, lines), loc="outside right upper", frameon=False, fontsize=8)
    return figure


def router(weights: Mapping[str, Mapping[str, float]]) -> Any:
    values = [list(each.values()) for each in weights.values()]
    return heat_map("rows: the task; columns: the adapter", values, list(weights), list(next(iter(weights.values()))))
