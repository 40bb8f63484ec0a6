"""The base class of every kind of task: its labels, loss, scores and answers."""

import json
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, ClassVar, NamedTuple, Self, cast

import torch
from torch import Tensor

from lightning_merge.checkpoints.task_record import CalibrationRecord, TableRecord, TaskRecord
from lightning_merge.errors import UserError, require
from lightning_merge.tables.columns import Inputs, read_columns
from lightning_merge.tables.labels import Cells
from lightning_merge.tables.table import Table
from lightning_merge.tasks.kind import Kind
from lightning_merge.tasks.label_measures import LabelColumn
from lightning_merge.tasks.metrics import Metric
from lightning_merge.tasks.rows import Rows, Split

KINDS: dict[str, type["Task"]] = {}  # by objective

_NOTABLE_DIFFERENCE = 0.5  # between two models' numbers, in standard deviations of the expert's

_MANY_LABELS = 100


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
    # For molecules: the form that they are put into, and how the network's outputs become the task's.
    form: str = "as written"
    calibration: CalibrationRecord | None = None

    metrics: ClassVar[dict[str, Metric]]
    problem_type: ClassVar[str | None] = "regression"  # what transformers' config calls it
    usual_labels: ClassVar[tuple[str, ...]] = ("label", "labels")  # names of a label column to look for

    def __init_subclass__(cls) -> None:
        if "objective" in vars(cls):
            KINDS[cls.objective] = cls

    def __post_init__(self) -> None:
        object.__setattr__(self, "metric", self.metric or next(iter(self.metrics)))

    @classmethod
    def recognises(cls, inputs: Sequence[Inputs], columns: Sequence[Cells]) -> bool:
        """Whether a training table plainly holds this kind's labels. Otherwise the modality chooses the kind."""
        return False

    def parse_labels(self, table: Table, column: str, cells: Cells) -> list[float]:
        """One label column as numbers, with NaN for a row that has no label. A kind has this, or `parse_targets`."""
        raise NotImplementedError

    @abstractmethod
    def label_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of each target, (rows, labels)."""

    def unscaled(self, outputs: Tensor) -> Tensor:
        """Undoes `mean` and `spread`."""
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))  # float16 ends at 65,504
        return outputs * outputs.new_tensor(self.spread or 1.0) + outputs.new_tensor(self.mean or 0.0)

    def values(self, outputs: Tensor) -> Tensor:
        """What the head's outputs mean: probabilities, or numbers in the labels' units."""
        return outputs

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.labels

    @property
    def outputs(self) -> int:
        return len(self.output_names)

    @property
    def is_ours(self) -> bool:
        """Whether it has rows of its own. A head that was trained elsewhere has only what its config says."""
        return bool(self.dataset or self.files)

    @property
    def label_choices(self) -> list[tuple[str, ...]]:
        """The columns under which a table may hold its labels, in order of preference."""
        usual = [(name,) for name in self.usual_labels if len(self.labels) <= 1]
        return [*usual, self.labels] if usual and not self.is_ours else [self.labels, *usual]

    def with_labels(self, columns: Sequence[str]) -> Self:
        """The task, for a table that has its labels under these names."""
        require(
            len(columns) == len(self.labels),
            f"'{self.name}' has {len(self.labels)} label columns, and --labels names {len(columns)}.",
        )
        return replace(self, labels=tuple(columns))

    def with_classes(self, names: Sequence[str]) -> Self:
        """The task, with its outputs named as --classes names them."""
        require(
            len(set(names)) == len(names) == self.outputs,
            f"'{self.name}' has {self.outputs} outputs. Give --classes a different name for each.",
        )
        return replace(self, classes=tuple(names)) if self.classes else replace(self, labels=tuple(names))

    def with_options(self, objective: str | None, options: Mapping[str, Any]) -> Self:
        """The task with finetune's options for its table. Unless a kind says otherwise, it takes none."""
        for option in options:
            raise UserError(f"--{option} is for your own table of molecules. Leave it out.")
        return self

    def split(self, rows: Rows, held_out: Sequence[Split]) -> dict[Split, Rows]:
        """Divides its training file."""
        return self.modality.split(rows, held_out, self.name)

    def check_split(self, what: str, rows: Rows, training: Rows) -> None:
        """Says what would make the scores on these rows misleading."""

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
        inputs = list(map(self.read_inputs, inputs))
        return Rows(inputs, self.parse_targets(table, inputs, columns)) if columns else Rows.unlabelled(inputs)

    def parse_targets(self, table: Table, inputs: list[Inputs], columns: Sequence[Cells]) -> Tensor:
        """A row of numbers for each input."""
        targets = [self.parse_labels(table, name, cells) for name, cells in zip(self.labels, columns, strict=True)]
        return torch.tensor(targets).T.contiguous()

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The mean over the targets that are not NaN."""
        known = ~targets.isnan()
        return (self.label_losses(outputs, targets.nan_to_num()) * known).sum() / known.sum().clamp(min=1)

    def outcomes(self, outputs: Tensor, rows: Rows) -> Tensor:
        """What `score` and `measures` take in place of each row's outputs. It is computed once for all resamples."""
        return outputs

    def score(self, outputs: Tensor, targets: Tensor) -> Score:
        """The metric in percent, as a mean over the labels."""
        scores, left_out = [], []
        for label, column, truth in zip(self.output_names, self.scored_values(outputs).T, targets.T, strict=True):
            known = ~truth.isnan()
            if len(truth[known].unique()) < 2:
                left_out.append(label)
            else:
                scores.append(100 * float(self.metrics[self.metric](column[known], truth[known])))
        return Score(fmean(scores) if scores else math.nan, tuple(left_out))

    def measures(self, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
        """The other figures that evaluate reports, by name. `classes` holds those of each class or label."""
        return {}

    def by_label(self, outputs: Tensor, targets: Tensor) -> list[LabelColumn]:
        """For plots, calibration and baselines. Empty unless each output stands for a yes or no, or for a number."""
        return []

    def differs(self, outputs: Tensor, experts: Tensor, inputs: Sequence[Inputs]) -> Tensor:
        """For each row, whether two models answer differently."""
        return ((outputs - experts).abs() > _NOTABLE_DIFFERENCE * experts.std(0, correction=0)).any(1)

    def plausible_targets(self, outputs: Tensor, experts: Tensor, generator: torch.Generator) -> Tensor | None:
        """One draw of what the labels might be, given two models' outputs. None for a kind with no such estimate."""
        return None

    def scored_values(self, outputs: Tensor) -> Tensor:
        return self.values(outputs)

    def entropy(self, outputs: Tensor) -> Tensor | None:
        """The mean entropy of the predictions, which AdaMerging minimises. None for a kind that has none."""
        return None

    def sample_targets(self, outputs: Tensor) -> Tensor:
        """Targets drawn from the model's own predictions, for Fisher information. By default with Gaussian noise."""
        return self.values(outputs + torch.randn_like(outputs))

    def order_in(self, head: "Task", classes: Sequence[str] | None) -> list[int] | None:
        """For each of this task's outputs, its place among those of a head from elsewhere. None if they are in order."""
        return None

    def agreement(self, ours: Sequence[Tensor], experts: Sequence[Tensor]) -> float:
        """The correlation, as a mean over the outputs."""
        pairs = torch.stack([torch.cat(list(ours)).T, torch.cat(list(experts)).T], dim=1)
        return fmean(float(pair.corrcoef()[0, 1].nan_to_num()) for pair in pairs)

    def answer_columns(self, probabilities: bool = False) -> tuple[str, ...]:
        column = self.modality.answer_column
        return (column,) if column and self.outputs == 1 else self.output_names

    def answers(self, outputs: Tensor, inputs: Sequence[Inputs], probabilities: bool = False) -> list[Any]:
        """Each row's answer, as `predict` gives it in Python."""
        is_single = self.modality.answer_column and self.outputs == 1
        rows = self.values(outputs).tolist()
        return [row[0] if is_single else dict(zip(self.output_names, row, strict=True)) for row in rows]

    def answer_cells(self, answer: Any, probabilities: bool = False) -> list[Any]:
        """An answer as a cell for each of `answer_columns`."""
        if isinstance(answer, list):
            return [json.dumps(answer, ensure_ascii=False)]
        return list(answer.values()) if isinstance(answer, dict) else [answer]

    def cells(self, outputs: Tensor, inputs: Sequence[Inputs], probabilities: bool = False) -> list[list[Any]]:
        """Each row's `answer_cells`. Hundreds of numbers stay in one array, which is far quicker to write."""
        if self.outputs >= _MANY_LABELS and type(self).answers is Task.answers:
            return [[row] for row in self.values(outputs).numpy()]
        return [self.answer_cells(each, probabilities) for each in self.answers(outputs, inputs, probabilities)]

    def describe_targets(self, targets: Tensor, inputs: Inputs) -> Any:
        """One row's labels, in the form of an answer."""
        known = {name: value for name, value in zip(self.output_names, targets.tolist(), strict=True) if value == value}
        return next(iter(known.values()), None) if self.outputs == 1 else known

    def to_record(self) -> TaskRecord:
        record = {**vars(self), "modality": self.modality.name, "objective": self.objective}
        if (
            self.form == Task.form and self.calibration is None
        ):  # so that a run from before these fields can be continued
            del record["form"], record["calibration"]
        return cast(TaskRecord, {key: list(each) if isinstance(each, tuple) else each for key, each in record.items()})
