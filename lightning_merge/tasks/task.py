"""A task: its columns, its head, its loss and its metric."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from lightning_merge.errors import UserError

Split = Literal["train", "selection", "test"]
Objective = Literal["classes", "binary", "number"]  # one of several classes; a yes or no per label; a value per label


@dataclass(frozen=True)
class Task:
    name: str
    modality: Literal["text", "molecule"]
    inputs: tuple[str, ...]
    labels: tuple[str, ...]
    objective: Objective
    metric: str
    classes: tuple[str, ...] = ()  # in the order of the head's outputs
    dataset: str | None = None  # a built-in task's name
    files: dict[str, dict[str, str]] = field(default_factory=dict)  # a user's tables: split → path and hash
    max_length: int | None = None
    # A head for numbers predicts (value − mean) / spread, per label.
    mean: tuple[float, ...] = ()
    spread: tuple[float, ...] = ()

    @property
    def outputs(self) -> int:
        return len(self.classes) if self.objective == "classes" else len(self.labels)

    def scaled_to(self, targets: Tensor) -> Task:
        """Numbers such as prices are far from what a new head can reach, so it learns them standardised."""
        if self.objective != "number" or self.dataset == "stsb":  # 0 to 5 trains well, and every peer leaves it so
            return self
        mean = targets.nanmean(0).nan_to_num()
        spread = (targets - mean).square().nanmean(0).sqrt().nan_to_num()
        return replace(self, mean=tuple(mean.tolist()), spread=tuple(torch.where(spread > 0, spread, 1).tolist()))

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The mean loss over the targets that are not NaN."""
        if self.objective == "classes":
            return functional.cross_entropy(outputs, targets[:, 0].long())
        known = ~targets.isnan()
        targets = targets.nan_to_num()
        if self.objective == "binary":
            losses = functional.binary_cross_entropy_with_logits(outputs.float(), targets, reduction="none")
        else:
            losses = ((self.values(outputs) - targets) / targets.new_tensor(self.spread or 1.0)).square()
        return (losses * known).sum() / known.sum().clamp(min=1)

    def values(self, outputs: Tensor) -> Tensor:
        """What the head's outputs mean: probabilities, or numbers in the labels' units."""
        if self.objective == "classes":
            return outputs.softmax(-1)
        if self.objective == "binary":
            return torch.sigmoid(outputs)
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))  # float16 ends at 65,504
        return outputs * outputs.new_tensor(self.spread or 1.0) + outputs.new_tensor(self.mean or 0.0)

    @property
    def answer_columns(self) -> tuple[str, ...]:
        single = self.modality == "text" and (self.objective == "classes" or len(self.labels) == 1)
        return ("prediction",) if single else self.labels

    def answer(self, values: list[float]) -> str | float | dict[str, float]:
        """One row of `values`, as a user wants it."""
        if self.objective == "classes":
            return self.classes[values.index(max(values))]
        return values[0] if self.answer_columns != self.labels else dict(zip(self.labels, values, strict=True))

    def to_record(self) -> dict[str, Any]:
        return {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()}

    @classmethod
    def from_record(cls, record: Mapping[str, Any], origin: object) -> Task:
        known = {each.name for each in fields(cls)}
        values = {
            key: tuple(value) if isinstance(value, list) else value for key, value in record.items() if key in known
        }
        try:
            return cls(**values)  # type: ignore[arg-type]
        except TypeError as error:
            raise UserError(f"The task.json of {origin} is incomplete: {error}. Restore or delete it.") from error
