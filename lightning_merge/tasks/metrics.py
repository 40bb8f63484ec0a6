"""Metrics of all of a split's predictions at once. torchmetrics takes seconds to import, so each imports it when called."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

Metric = Callable[[Tensor, Tensor], Tensor | float]  # (predictions, targets), to a share of 1

LOWER_IS_BETTER = {"rmse"}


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


def pearson_spearman(values: Tensor, targets: Tensor) -> Tensor | float:
    from torchmetrics.functional import pearson_corrcoef, spearman_corrcoef

    if values.min() == values.max():
        return 0.0
    # Standardised, because torchmetrics distrusts small variances.
    standard = [(each - each.mean()) / each.std() for each in (values, targets)]
    return (pearson_corrcoef(*standard) + spearman_corrcoef(values, targets)) / 2


def roc_auc(outputs: Tensor, targets: Tensor) -> Tensor:
    from torchmetrics.functional.classification import binary_auroc

    # Ranks, because torchmetrics would pass logits through a sigmoid, which ties the confident ones.
    return binary_auroc(outputs.unique(return_inverse=True)[1].double() / len(outputs), targets.long())


def same_answers(ours: Iterable[Tensor], theirs: Iterable[Tensor]) -> float:
    """The share of two models' answers that are equal."""
    return float((torch.cat(list(ours)) == torch.cat(list(theirs))).float().mean())
