"""A measured value for each of any number of labels."""

from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from lightning_merge.tables.labels import Cells, parse_numbers
from lightning_merge.tables.table import Table
from lightning_merge.tasks.best_guess import best_guess
from lightning_merge.tasks.kind import label_names
from lightning_merge.tasks.label_measures import LabelColumn, label_measures
from lightning_merge.tasks.metrics import Metric, pearson_spearman
from lightning_merge.tasks.modality import Modality
from lightning_merge.tasks.task import Task

_LABEL_NOISE = 0.6  # around an expert that correlates 0.86 with its labels, in standard deviations of its answers


class Number(Task):
    objective = "number"
    usual_labels = ("label", "labels", "score")
    metrics: ClassVar[dict[str, Metric]] = {"pearson_spearman": pearson_spearman}

    @classmethod
    def from_config(cls, name: str, modality: Modality, config: Any) -> Self | None:
        is_single = config.num_labels == 1 and config.problem_type != "multi_label_classification"
        fits = is_single or config.problem_type == cls.problem_type
        return cls(name, modality, labels=label_names(config)) if fits else None

    def scaled_to(self, targets: Tensor) -> Self:
        """Numbers such as prices are far from what a new head can reach, so it learns them standardised."""
        if self.dataset == "stsb":  # 0 to 5 trains well, and is what everyone else trains on
            return self
        mean = targets.nanmean(0).nan_to_num()
        spread = (targets - mean).square().nanmean(0).sqrt().nan_to_num()
        return replace(self, mean=tuple(mean.tolist()), spread=tuple(torch.where(spread > 0, spread, 1).tolist()))

    def parse_labels(self, table: Table, column: str, cells: Cells) -> list[float]:
        return parse_numbers(table, column, cells)

    def label_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return ((self.values(outputs) - targets) / targets.new_tensor(self.spread or 1.0)).square()

    def measures(self, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
        return label_measures(self.by_label(outputs, targets))

    def by_label(self, outputs: Tensor, targets: Tensor) -> list[LabelColumn]:
        return [
            LabelColumn(name, False, *own)
            for name, *own in zip(self.labels, self.values(outputs).T, targets.T, strict=True)
        ]

    def plausible_targets(self, outputs: Tensor, experts: Tensor, generator: torch.Generator) -> Tensor:
        noise = torch.randn(experts.shape, generator=generator) * experts.std(0, correction=0) * _LABEL_NOISE
        return self.values(best_guess(outputs, experts, generator) + noise)

    def values(self, outputs: Tensor) -> Tensor:
        return self.unscaled(outputs)
