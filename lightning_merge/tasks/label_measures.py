"""The figures of a task that has one output for each of its labels."""

from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from torch import Tensor

from lightning_merge.tasks import metrics

# Each with what it is multiplied by: it is in percent, or else in the labels' units or a ratio.
_OF_NUMBERS: dict[str, tuple[metrics.Metric, float]] = {
    "pearson": (metrics.pearson, 100),
    "spearman": (metrics.spearman, 100),
    "rmse": (metrics.rmse, 1),
    "mae": (metrics.mae, 1),
    "r2": (metrics.r2, 1),
}
_OF_YES_OR_NO: dict[str, tuple[metrics.Metric, float]] = {
    "roc_auc": (metrics.roc_auc, 100),
    "pr_auc": (metrics.pr_auc, 100),
    **{f"enrichment_{top}": (partial(metrics.enrichment, share=top / 100), 1) for top in (1, 5, 10)},
}


class LabelColumn(NamedTuple):
    name: str
    is_binary: bool
    values: Tensor  # logits, or numbers in the units of `truth`
    truth: Tensor  # NaN where a row has no label
    sides: Tensor | None = None  # −1 or 1 where the label is only a bound

    def exact(self) -> tuple[Tensor, Tensor]:
        """The values and the truth, on the rows that can be scored."""
        known = ~self.truth.isnan() if self.sides is None else self.sides == 0
        return self.values[known], self.truth[known]

    def measures(self) -> dict[str, float]:
        """Empty if the rows hold fewer than two different labels."""
        values, truth = self.exact()
        wanted = {} if len(truth.unique()) < 2 else _OF_YES_OR_NO if self.is_binary else _OF_NUMBERS
        return {name: unit * float(metric(values, truth)) for name, (metric, unit) in wanted.items()}


def label_measures(columns: Sequence[LabelColumn]) -> dict[str, Any]:
    """Each measure's mean over the labels that have it and, if there are several labels, their own figures."""
    scored = {column.name: own for column in columns if (own := column.measures())}
    names = dict.fromkeys(name for own in scored.values() for name in own)
    means = {name: fmean(own[name] for own in scored.values() if name in own) for name in names}
    return means | ({"classes": scored} if len(columns) > 1 else {})
