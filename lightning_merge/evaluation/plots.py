"""A ROC curve for each yes-or-no label, and a parity plot for each number."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_merge.evaluation.comparison import Comparison
from lightning_merge.figures import literal
from lightning_merge.reporting import note
from lightning_merge.tasks.label_measures import LabelColumn

_MOST_LABELS, _ACROSS = 30, 5


def write_plots(comparisons: Mapping[str, Comparison], folder: Path) -> None:
    """TASK.png for each task that has such labels."""
    from matplotlib.figure import Figure

    for name, compared in comparisons.items():
        sides = {
            side: compared.task.by_label(outputs, compared.rows.targets) for side, outputs in compared.sides().items()
        }
        count = min(len(sides["model"]), _MOST_LABELS)
        if count < len(sides["model"]) or not count:
            note(f"Plotting {count} labels of '{name}'.")
        if count:
            across, down = min(count, _ACROSS), math.ceil(count / _ACROSS)
            figure = Figure(figsize=(3.8 * across, 3.8 * down), layout="constrained")
            for index in range(count):
                _draw(figure.add_subplot(down, across, index + 1), list(sides), [own[index] for own in sides.values()])
            figure.savefig(folder / f"{name}.png", dpi=120)


def _draw(axes: Any, names: Sequence[str], columns: Sequence[LabelColumn]) -> None:
    from sklearn.metrics import roc_curve

    for layer, (name, column) in enumerate(zip(names, columns, strict=True)):
        (values, truth), figures = column.exact(), column.measures()
        if figures and column.is_binary:
            axes.plot(*roc_curve(truth, values)[:2], label=f"{name}: ROC-AUC {figures['roc_auc']:.1f}", zorder=-layer)
        elif figures:
            axes.scatter(truth, values, s=10, alpha=0.6, label=f"{name}: RMSE {figures['rmse']:.3g}", zorder=-layer)
    first = columns[0]
    start = 0 if first.is_binary else float(first.truth.nanmedian().nan_to_num())
    axes.axline((start, start), slope=1, color="grey", linewidth=0.8, linestyle="--")
    across, up = ("false positive rate", "true positive rate") if first.is_binary else ("measured", "predicted")
    axes.set(title=literal(first.name), xlabel=across, ylabel=up)
    if first.measures():
        axes.legend(fontsize=8)
