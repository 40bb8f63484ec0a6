"""The interface of an opened model, for text and molecules alike."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from lightning_merge.defaults import INFERENCE_BATCH
from lightning_merge.errors import UserError, require, unknown, warn
from lightning_merge.settings import require_positive
from lightning_merge.store.merged import MergedFolder
from lightning_merge.tables.columns import Inputs
from lightning_merge.tasks.examples import Examples
from lightning_merge.tasks.modality import Modality
from lightning_merge.tasks.task import Task

# Held while a model whose weights depend on the task or the input runs. Not the model's own, so that it can be copied.
SWITCHING = threading.RLock()


def _as_texts(entry: object) -> Inputs | None:
    """None for an input that is not text, such as None or NaN from a data frame."""
    texts = (entry,) if isinstance(entry, str) or not isinstance(entry, Iterable) else tuple(entry)
    return texts if all(isinstance(each, str) for each in texts) else None


class Predictions(NamedTuple):
    values: Tensor  # probabilities or numbers, NaN in a row with an error
    errors: dict[int, str]


class MultiTaskModel(nn.Module, ABC):
    """Serves every task from one backbone. `model[task]` is one task's network."""

    modality: ClassVar[Modality]

    def __init__(self) -> None:
        super().__init__()
        self.tasks: list[str] = []
        self.definitions: dict[str, Task] = {}  # the tasks that `predict` can serve
        self.before_task: Callable[[str, Any], None] | None = None  # readies weights that depend on the task or input

    @classmethod
    @abstractmethod
    def of_merged(cls, merged: MergedFolder, router: Mapping[str, Any] | None = None) -> Self: ...

    @classmethod
    @abstractmethod
    def of_expert(cls, name: str, expert: Any) -> Self: ...

    @classmethod
    @abstractmethod
    def task_of(cls, name: str, expert: Any) -> Task | None:
        """What an expert predicts, without reading its weights. None if `predict` cannot serve it."""

    @classmethod
    def can_align(cls, name: str, expert: Any) -> bool:
        """Whether `align` can fit an expert's head, without reading its weights."""
        return False

    @property
    @abstractmethod
    def backbone(self) -> dict[str, Tensor]:
        """The shared tensors, by canonical name."""

    @abstractmethod
    def head(self, task: str) -> dict[str, Tensor]:
        """One task's own tensors, by canonical name."""

    @abstractmethod
    def features(self, task: str, batch: Any) -> Tensor:
        """The mean of the backbone's last states, (examples, width)."""

    def per_item(self, values: Tensor, batch: Any) -> Tensor:
        """Repeats each example's row of `values` to match the first axis of a layer's input, such as its atoms."""
        return values

    def real_rows(self, layer_input: Tensor, batch: Any) -> Tensor:
        """A layer's input as (rows, width), without any padding."""
        return layer_input.flatten(0, -2)

    def layers_of(self, weights: Collection[str]) -> list[tuple[str, nn.Module]]:
        """Every task's modules whose weight is one of these shared tensors, each with that weight's canonical name."""
        names = {id(value): name for name, value in self.backbone.items() if name in weights}
        return [(name, each) for each in self.modules() if (name := names.get(id(getattr(each, "weight", None))))]

    def run_layers_per_item(self) -> None:
        """Makes every layer see the batch's own tokens or atoms, so that a hook can treat each example differently."""

    def joint_outputs(self, batches: Mapping[str, Any]) -> list[tuple[Tensor, Tensor]]:
        """(outputs, targets) for a Batch of each task."""
        return [(self.outputs(task, batch.inputs), batch.targets) for task, batch in batches.items()]

    @abstractmethod
    def __getitem__(self, task: str) -> Any: ...

    @abstractmethod
    def encode(self, task: str, inputs: Sequence[Inputs]) -> Examples: ...

    @abstractmethod
    def outputs(self, task: str, batch: Any) -> Tensor:
        """The head's raw outputs, (examples, outputs)."""

    def forward(self, task: str, *inputs: Any, **named_inputs: Any) -> Any:
        return self[task](*inputs, **named_inputs)

    def index(self, task: str) -> int:
        require(
            isinstance(task, str), f"Name one task as a string, not {task!r}. The tasks are {', '.join(self.tasks)}."
        )
        if task not in self.tasks:
            raise unknown("task", task, self.tasks)
        return self.tasks.index(task)

    def definition(self, task: str) -> Task:
        self.index(task)
        if task not in self.definitions:
            raise UserError(
                f"Task '{task}' is not a classifier or regressor of whole texts. Export it, or call model[task]."
            )
        return self.definitions[task]

    def predict(self, task: str, inputs: Sequence[str | Sequence[str]], batch_size: int = INFERENCE_BATCH) -> list[Any]:
        """One answer for each text, pair of texts or SMILES.

        That is a class's name, a number, or for molecules {label: probability or value}. An input that cannot be read
        gives None, with a warning.
        """
        definition = self.definition(task)
        require_positive(batch_size=batch_size)
        require(
            isinstance(inputs, Iterable) and not isinstance(inputs, str | bytes | Mapping),
            "predict takes a list of inputs. Put the one input in a list.",
        )
        given = [_as_texts(each) for each in inputs]
        widths = {len(row) for row in given if row is not None} | ({len(definition.inputs)} - {0})
        require(
            len(widths) <= 1 and widths <= {1, 2},
            f"Every input of '{task}' must be {' and '.join(definition.inputs) or 'alike'}.",
        )
        rows = [("",) * max(widths, default=1) if row is None else row for row in given]
        examples = self.encode(task, rows)
        values, errors = self.run(task, examples, batch_size)
        errors |= {index: "it is missing, or not text" for index, row in enumerate(given) if row is None}
        if errors:
            first = min(errors)
            warn(
                f"{len(errors)} of {len(rows)} inputs gave no prediction. The first is number {first}: {errors[first]}."
            )
        if examples.truncated:
            warn(f"{examples.truncated} of {len(rows)} inputs were cut to {definition.max_length} tokens.")
        return [None if index in errors else definition.answer(row) for index, row in enumerate(values.tolist())]

    @torch.inference_mode()
    def run(self, task: str, examples: Examples, batch_size: int = INFERENCE_BATCH) -> Predictions:
        definition = self.definition(task)
        values = torch.full((len(examples), definition.outputs), torch.nan)
        for indices in examples.inference_batches(batch_size):
            values[indices] = definition.values(self.outputs(task, examples.batch(indices)).float().cpu())
        broken = (~values.isfinite().all(1)).nonzero()[:, 0].tolist()
        return Predictions(values, dict.fromkeys(broken, "the model's output is not finite") | examples.errors)
