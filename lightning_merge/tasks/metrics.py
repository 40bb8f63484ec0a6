"""Metrics of all of a split's predictions at once. torchmetrics takes seconds to import, so each imports it when called."""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

Metric = Callable[[Tensor, Tensor], Tensor | float]  # (predictions, targets), to a share of 1

LOWER_IS_BETTER = {"rmse", "loss", "divergence"}


def accuracy(outputs: Tensor, targets: Tensor) -> Tensor:
    from torchmetrics.functional.classification import multiclass_accuracy

    return multiclass_accuracy(outputs.argmax(1), targets.long(), outputs.shape[1], average="micro")


def mcc(outputs: Tensor, targets: Tensor) -> Tensor | float:
    from torchmetrics.functional.classification import multiclass_matthews_corrcoef

    predicted = outputs.argmax(1)
    if len(predicted.unique()) < 2 or len(targets.unique()) < 2:
        return 0.0  # the usual convention; torchmetrics gives up to ±1 here
    return multiclass_matthews_corrcoef(predicted, targets.long(), outputs.shape[1])


def accuracy_f1(outputs: Tensor, targets: Tensor) -> Tensor:
    from torchmetrics.functional.classification import binary_f1_score

    return (accuracy(outputs, targets) + binary_f1_score(outputs.argmax(1), targets.long())) / 2


def pearson(values: Tensor, targets: Tensor) -> Tensor | float:
    from torchmetrics.functional import pearson_corrcoef

    if values.min() == values.max():
        return 0.0
    # Standardised, because torchmetrics distrusts small variances.
    return pearson_corrcoef(*((each - each.mean()) / each.std() for each in (values, targets)))


def spearman(values: Tensor, targets: Tensor) -> Tensor | float:
    from torchmetrics.functional import spearman_corrcoef

    return 0.0 if values.min() == values.max() else spearman_corrcoef(values, targets)


def pearson_spearman(values: Tensor, targets: Tensor) -> Tensor | float:
    return (pearson(values, targets) + spearman(values, targets)) / 2


def rmse(values: Tensor, targets: Tensor) -> Tensor:
    return (values - targets).square().mean().sqrt()


def mae(values: Tensor, targets: Tensor) -> Tensor:
    return (values - targets).abs().mean()


def r2(values: Tensor, targets: Tensor) -> Tensor:
    return 1 - (values - targets).square().mean() / targets.var(correction=0)


def roc_auc(outputs: Tensor, targets: Tensor) -> Tensor:
    from torchmetrics.functional.classification import binary_auroc

    return binary_auroc(_ranks(outputs), targets.long())


def pr_auc(outputs: Tensor, targets: Tensor) -> Tensor:
    """Average precision."""
    from torchmetrics.functional.classification import binary_average_precision

    return binary_average_precision(_ranks(outputs), targets.long())


def enrichment(outputs: Tensor, targets: Tensor, share: float) -> Tensor:
    """How many times as rich in actives the best-ranked `share` of the rows is as all of them. Tied rows share their places."""
    top = math.ceil(round(share * len(outputs), 6))
    last = outputs.topk(top).values[-1]
    found = targets[outputs > last].sum() + (top - (outputs > last).sum()) * targets[outputs == last].mean()
    return found / top / targets.mean()


def _ranks(outputs: Tensor) -> Tensor:
    """torchmetrics would pass logits through a sigmoid, which ties the confident ones."""
    return outputs.unique(return_inverse=True)[1].double() / len(outputs)


def precision_recall_f1(right: float, predicted: float, support: float) -> dict[str, float]:
    """In percent, from the counts of right answers, all answers and all labels. A share of nothing is 0."""
    shares = {"precision": (right, predicted), "recall": (right, support), "f1": (2 * right, predicted + support)}
    return {name: 100 * part / whole if whole else 0.0 for name, (part, whole) in shares.items()} | {
        "support": int(support)
    }


def class_measures(names: Sequence[str], counts: Tensor) -> dict[str, Any]:
    """`counts` is (classes, 3), as `precision_recall_f1` takes them. A class that never occurs is left out."""
    classes = {name: precision_recall_f1(*own) for name, own in zip(names, counts.tolist(), strict=True) if any(own)}
    return {"macro_f1": fmean([each["f1"] for each in classes.values()] or [0.0]), "classes": classes}


def same_answers(ours: Iterable[Tensor], theirs: Iterable[Tensor]) -> float:
    """The share of two models' answers that are equal."""
    return float((torch.cat(list(ours)) == torch.cat(list(theirs))).float().mean())
