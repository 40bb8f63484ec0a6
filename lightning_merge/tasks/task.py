"""The base class of the kinds of task that can be trained, scored and predicted."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, ClassVar, NamedTuple, Self, cast

import torch
from torch import Tensor

from lightning_merge.checkpoints.task_record import TableRecord, TaskRecord
from lightning_merge.tables.columns import read_columns
from lightning_merge.tables.labels import Cells
from lightning_merge.tables.table import Table
from lightning_merge.tasks.kind import Kind
from lightning_merge.tasks.metrics import Metric
from lightning_merge.tasks.modality import Modality
from lightning_merge.tasks.rows import Rows


class Score(NamedTuple):
    value: float  # NaN if no label can be scored
    left_out: tuple[str, ...] = ()  # labels with fewer than two different values


@dataclass(frozen=True)
class Task(Kind):
    """A task with labels. Unless a kind says otherwise, its head has one output for each label column."""

    labels: tuple[str, ...] = ()
    metric: str = ""  # a key of `metrics`, by default the first
    classes: tuple[str, ...] = ()  # in the order of the head's outputs
    dataset: str | None = None  # a built-in task's name
    files: dict[str, TableRecord] = field(default_factory=dict)  # a user's tables, by split
    max_length: int | None = None
    # A head for numbers is trained to predict (value − mean) / spread, for each label.
    mean: tuple[float, ...] = ()
    spread: tuple[float, ...] = ()

    metrics: ClassVar[dict[str, Metric]]
    problem_type: ClassVar[str] = "regression"  # what transformers' config calls it

    def __post_init__(self) -> None:
        object.__setattr__(self, "metric", self.metric or next(iter(self.metrics)))

    @classmethod
    def from_config(cls, name: str, modality: Modality, config: Any) -> Self | None:
        return None  # several of these kinds share one head, so each must claim its own

    @abstractmethod
    def parse_labels(self, table: Table, column: str, cells: Cells) -> list[float]:
        """One label column as numbers, with NaN for a row that has no label."""

    @abstractmethod
    def label_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of each target, (rows, labels)."""

    @abstractmethod
    def values(self, outputs: Tensor) -> Tensor:
        """What the head's outputs mean: probabilities, or numbers in the labels' units."""

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.labels

    @property
    def outputs(self) -> int:
        return len(self.output_names)

    def defined_by(self, table: Table, columns: Sequence[Cells]) -> Self:
        """The task with what it takes from the label columns of its training table, such as its classes."""
        return self

    def scaled_to(self, targets: Tensor) -> Self:
        """The task with what it takes from the targets that it is about to train on."""
        return self

    def read_rows(self, table: Table) -> Rows:
        """The rows of a table whose wanted columns are the task's inputs and then its labels."""
        # Files without quoting, such as GLUE's own, have a few lines that were broken in two.
        inputs, columns = read_columns(table, len(self.inputs), skip_broken=not table.quoted)
        targets = [self.parse_labels(table, name, cells) for name, cells in zip(self.labels, columns, strict=True)]
        return Rows(inputs, torch.tensor(targets).T.contiguous()) if targets else Rows.unlabelled(inputs)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The mean over the targets that are not NaN."""
        known = ~targets.isnan()
        return (self.label_losses(outputs, targets.nan_to_num()) * known).sum() / known.sum().clamp(min=1)

    def score(self, outputs: Tensor, targets: Tensor) -> Score:
        """The metric in percent, as a mean over the labels."""
        scores, left_out = [], []
        for label, column, truth in zip(self.labels, self.scored_values(outputs).T, targets.T, strict=True):
            known = ~truth.isnan()
            if len(truth[known].unique()) < 2:
                left_out.append(label)
            else:
                scores.append(100 * float(self.metrics[self.metric](column[known], truth[known])))
        return Score(fmean(scores) if scores else math.nan, tuple(left_out))

    def scored_values(self, outputs: Tensor) -> Tensor:
        return self.values(outputs)

    def entropy(self, outputs: Tensor) -> Tensor | None:
        """The mean entropy of the predictions, which AdaMerging minimises. None for a kind that has none."""
        return None

    def sample_targets(self, outputs: Tensor) -> Tensor:
        """Targets drawn from the model's own predictions, for Fisher information. By default with Gaussian noise."""
        return self.values(outputs + torch.randn_like(outputs))

    def order_in(self, head: "Task", classes: Sequence[str] | None) -> list[int]:
        """For each of this task's outputs, its place among those of a head from elsewhere."""
        return list(range(self.outputs))

    def agreement(self, ours: Sequence[Tensor], experts: Sequence[Tensor]) -> float:
        """The correlation, as a mean over the outputs."""
        pairs = torch.stack([torch.cat(list(ours)).T, torch.cat(list(experts)).T], dim=1)
        return fmean(float(pair.corrcoef()[0, 1].nan_to_num()) for pair in pairs)

    @property
    def answer_columns(self) -> tuple[str, ...]:
        column = self.modality.answer_column
        return (column,) if column and len(self.labels) == 1 else self.labels

    def answer_cells(self, values: list[float]) -> Sequence[str | float]:
        """One row of `values` as a cell for each of `answer_columns`."""
        return values

    def answer(self, values: list[float]) -> str | float | dict[str, str | float]:
        """One row of `values`, as `predict` gives it in Python."""
        cells = self.answer_cells(values)
        is_single = self.modality.answer_column and len(cells) == 1
        return cells[0] if is_single else dict(zip(self.labels, cells, strict=True))

    def to_record(self) -> TaskRecord:
        record = {**vars(self), "modality": self.modality.name, "objective": self.objective}
        return cast(TaskRecord, {key: list(each) if isinstance(each, tuple) else each for key, each in record.items()})
