"""The figures of a task that has one output for each of its labels."""

from statistics import fmean
from typing import Any

from torch import Tensor

from lightning_merge.tasks.metrics import Metric
from lightning_merge.tasks.task import Task

Measures = dict[str, tuple[Metric, float]]  # by name, a metric and what to multiply it by


def measure_label(measures: Measures, values: Tensor, truth: Tensor) -> dict[str, float]:
    """On the rows that have this label. Empty if they hold fewer than two different values."""
    known = ~truth.isnan()
    if len(truth[known].unique()) < 2:
        return {}
    return {name: unit * float(metric(values[known], truth[known])) for name, (metric, unit) in measures.items()}


def with_means(by_label: dict[str, dict[str, float]]) -> dict[str, Any]:
    """Each measure's mean over the labels that have it and, if there are several labels, their own figures."""
    scored = {label: own for label, own in by_label.items() if own}
    names = dict.fromkeys(name for own in scored.values() for name in own if name != "support")
    means = {name: fmean(own[name] for own in scored.values() if name in own) for name in names}
    return means | ({"classes": scored} if len(by_label) > 1 else {})


def label_measures(task: Task, measures: Measures, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
    columns = zip(task.output_names, task.scored_values(outputs).T, targets.T, strict=True)
    return with_means({label: measure_label(measures, values, truth) for label, values, truth in columns})
