"""A yes or no for each of any number of labels. A table has a column for each, or one column that lists those that apply."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from lightning_merge.tables.columns import Inputs
from lightning_merge.tables.labels import Cells, parse_binary, warn_of_minus_ones
from lightning_merge.tables.table import Table
from lightning_merge.tasks.kind import label_names
from lightning_merge.tasks.label_measures import LabelColumn, label_measures
from lightning_merge.tasks.label_sets import are_lists, find_listed_classes, holds_label_sets, parse_label_sets
from lightning_merge.tasks.metrics import Metric, class_measures, precision_recall_f1, roc_auc, same_answers
from lightning_merge.tasks.modality import Modality
from lightning_merge.tasks.task import Task


class Binary(Task):
    objective = "binary"
    problem_type = "multi_label_classification"
    metrics: ClassVar[dict[str, Metric]] = {"roc_auc": roc_auc}

    @classmethod
    def from_config(cls, name: str, modality: Modality, config: Any) -> Self | None:
        return cls(name, modality, labels=label_names(config)) if config.problem_type == cls.problem_type else None

    @classmethod
    def recognises(cls, inputs: Sequence[Inputs], columns: Sequence[Cells]) -> bool:
        return len(columns) == 1 and holds_label_sets(inputs, columns[0])

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.classes or self.labels  # it has classes if one column lists them

    @property
    def label_choices(self) -> list[tuple[str, ...]]:
        return [self.labels, self.output_names, *((name,) for name in self.usual_labels)]

    def with_labels(self, columns: Sequence[str]) -> Self:
        if len(columns) == 1 < self.outputs:
            return replace(self, labels=tuple(columns), classes=self.output_names)
        return Task.with_labels(replace(self, labels=self.output_names, classes=()), columns)

    def defined_by(self, table: Table, columns: Sequence[Cells]) -> Self:
        if len(columns) == 1 and are_lists(columns[0]):
            return replace(self, classes=find_listed_classes(table, columns[0]))
        warn_of_minus_ones(table, columns)
        return self

    def parse_targets(self, table: Table, inputs: list[Inputs], columns: Sequence[Cells]) -> Tensor:
        return (
            parse_label_sets(self, table, columns[0]) if self.classes else super().parse_targets(table, inputs, columns)
        )

    def parse_labels(self, table: Table, column: str, cells: Cells) -> list[float]:
        return parse_binary(table, column, cells)

    def label_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(outputs.float(), targets.float(), reduction="none")

    def values(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def scored_values(self, outputs: Tensor) -> Tensor:
        return outputs  # as probabilities, confident answers would tie

    def measures(self, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
        yes, truth = (outputs > 0) & ~targets.isnan(), targets == 1
        counts = torch.stack([(yes & truth).sum(0), yes.sum(0), truth.sum(0)], dim=1)
        decided = class_measures(self.output_names, counts)
        ranked = label_measures(self.by_label(outputs, targets))
        classes = {label: ranked.get("classes", {}).get(label, {}) | own for label, own in decided["classes"].items()}
        return ranked | decided | {"micro_f1": precision_recall_f1(*counts.sum(0).tolist())["f1"], "classes": classes}

    def by_label(self, outputs: Tensor, targets: Tensor) -> list[LabelColumn]:
        return [
            LabelColumn(name, True, *own) for name, *own in zip(self.output_names, outputs.T, targets.T, strict=True)
        ]

    def differs(self, outputs: Tensor, experts: Tensor, inputs: Sequence[Inputs]) -> Tensor:
        return ((outputs > 0) != (experts > 0)).any(1)

    def entropy(self, outputs: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(outputs, outputs.sigmoid())

    def sample_targets(self, outputs: Tensor) -> Tensor:
        return torch.bernoulli(self.values(outputs))

    def agreement(self, ours: Sequence[Tensor], experts: Sequence[Tensor]) -> float:
        return same_answers(*((each > 0 for each in side) for side in (ours, experts)))
