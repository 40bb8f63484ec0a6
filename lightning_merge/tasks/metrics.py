"""Scores in percent, always computed once over all of a split's outputs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torchmetrics import functional
from torchmetrics.functional import classification

from lightning_merge.errors import require
from lightning_merge.tasks.molecules.datasets import OGB, ogb_evaluator
from lightning_merge.tasks.task import Task

LOWER_IS_BETTER = {"rmse"}


class Score(NamedTuple):
    value: float  # NaN if no label can be scored
    left_out: tuple[str, ...] = ()  # labels with fewer than two different values


def _accuracy(outputs: Tensor, targets: Tensor) -> Tensor:
    return classification.multiclass_accuracy(outputs.argmax(1), targets.long(), outputs.shape[1], average="micro")


def _mcc(outputs: Tensor, targets: Tensor) -> Tensor | float:
    predicted = outputs.argmax(1)
    if len(predicted.unique()) < 2 or len(targets.unique()) < 2:
        return 0.0  # the usual convention; torchmetrics gives up to ±1 here
    return classification.multiclass_matthews_corrcoef(predicted, targets.long(), outputs.shape[1])


def _accuracy_f1(outputs: Tensor, targets: Tensor) -> Tensor:
    return (_accuracy(outputs, targets) + classification.binary_f1_score(outputs.argmax(1), targets.long())) / 2


def _pearson_spearman(values: Tensor, targets: Tensor) -> Tensor | float:
    if values.min() == values.max():
        return 0.0
    standard = [
        (each - each.mean()) / each.std() for each in (values, targets)
    ]  # torchmetrics distrusts small variances
    return (functional.pearson_corrcoef(*standard) + functional.spearman_corrcoef(values, targets)) / 2


def _roc_auc(outputs: Tensor, targets: Tensor) -> Tensor:
    # Ranks, because torchmetrics would pass logits through a sigmoid, which ties the confident ones.
    return classification.binary_auroc(outputs.unique(return_inverse=True)[1].double() / len(outputs), targets.long())


_OVER_CLASSES = {"accuracy": _accuracy, "mcc": _mcc, "accuracy_f1": _accuracy_f1}
_PER_LABEL: dict[str, Callable[[Tensor, Tensor], Tensor | float]] = {
    "pearson_spearman": _pearson_spearman,
    "roc_auc": _roc_auc,
}


def score(task: Task, outputs: Tensor, targets: Tensor) -> Score:
    require(
        torch.isfinite(outputs).all(),
        f"The model's outputs for '{task.name}' hold NaN or infinity. Lower the learning rate or the merge's scale.",
    )
    outputs, targets = outputs.double(), targets.double()
    if task.objective == "classes":
        return Score(100 * float(_OVER_CLASSES[task.metric](outputs, targets[:, 0])))
    values = task.values(outputs) if task.objective == "number" else outputs
    scores, left_out = [], []
    for label, column, truth in zip(task.labels, values.T, targets.T, strict=True):
        known = ~truth.isnan()
        if len(truth[known].unique()) < 2:
            left_out.append(label)
        elif task.dataset not in OGB:
            scores.append(100 * float(_PER_LABEL[task.metric](column[known], truth[known])))
    if task.dataset in OGB and len(left_out) < len(task.labels):
        (value,) = ogb_evaluator(task.dataset).eval({"y_true": targets.numpy(), "y_pred": values.numpy()}).values()
        return Score(float(value) * (1 if task.metric == "rmse" else 100), tuple(left_out))
    return Score(sum(scores) / len(scores) if scores else math.nan, tuple(left_out))
