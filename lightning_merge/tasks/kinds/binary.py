"""A yes or no for each of any number of labels."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from lightning_merge.tables.labels import Cells, parse_binary, warn_of_minus_ones
from lightning_merge.tables.table import Table
from lightning_merge.tasks.kind import label_names
from lightning_merge.tasks.metrics import Metric, roc_auc, same_answers
from lightning_merge.tasks.modality import Modality
from lightning_merge.tasks.task import Task


class Binary(Task):
    objective = "binary"
    problem_type = "multi_label_classification"
    metrics: ClassVar[dict[str, Metric]] = {"roc_auc": roc_auc}

    @classmethod
    def from_config(cls, name: str, modality: Modality, config: Any) -> Self | None:
        return cls(name, modality, labels=label_names(config)) if config.problem_type == cls.problem_type else None

    def defined_by(self, table: Table, columns: Sequence[Cells]) -> Self:
        warn_of_minus_ones(table, columns)
        return self

    def parse_labels(self, table: Table, column: str, cells: Cells) -> list[float]:
        return parse_binary(table, column, cells)

    def label_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(outputs.float(), targets.float(), reduction="none")

    def values(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def scored_values(self, outputs: Tensor) -> Tensor:
        return outputs  # as probabilities, confident answers would tie

    def entropy(self, outputs: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(outputs, outputs.sigmoid())

    def sample_targets(self, outputs: Tensor) -> Tensor:
        return torch.bernoulli(self.values(outputs))

    def agreement(self, ours: Sequence[Tensor], experts: Sequence[Tensor]) -> float:
        return same_answers(*((each > 0 for each in side) for side in (ours, experts)))
