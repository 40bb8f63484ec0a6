"""The interface of an opened model, for text and molecules alike."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from lightning_merge.defaults import INFERENCE_BATCH
from lightning_merge.errors import UserError, require, unknown, warn
from lightning_merge.settings import require_positive
from lightning_merge.store.merged import MergedFolder
from lightning_merge.tables.columns import Inputs
from lightning_merge.tables.objects import as_smiles, rows_of
from lightning_merge.tasks.examples import Examples, stack_outputs
from lightning_merge.tasks.modality import Modality
from lightning_merge.tasks.task import Task

# Held while a model whose weights depend on the task or the input runs. Not the model's own, so that it can be copied.
SWITCHING = threading.RLock()


_NOT_FINITE = "the model's output is not finite"
NO_ANSWERS = "is not a classifier or regressor, a tagger, question answering or an embedding."


def _as_texts(entry: object) -> Inputs | None:
    """None for an input that is not text, such as None or NaN from a data frame."""
    entry = as_smiles(entry)
    texts = (entry,) if isinstance(entry, str) or not isinstance(entry, Iterable) else tuple(entry)
    texts = tuple(map(as_smiles, texts))
    return texts if all(isinstance(each, str) for each in texts) else None


class Predictions(NamedTuple):
    values: Tensor  # probabilities or numbers, NaN in a row with an error
    errors: dict[int, str]


class Answers(NamedTuple):
    """One task's, for a list of inputs."""

    answers: list[Any]  # None for an input with an error
    errors: dict[int, str]
    truncated: int  # how many inputs were cut to the length limit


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
    @abstractmethod
    def task_of_head(cls, head: Any) -> Task | None:
        """The same for a task of a merged model."""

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

    def encode_all(self, inputs: Mapping[str, Sequence[Inputs]]) -> dict[str, Examples]:
        """Each task's inputs. Tasks that read one list in one way share the result."""
        found: dict[Hashable, Examples] = {}
        for task, rows in inputs.items():
            if (key := (id(rows), self.encoding_of(task))) not in found:
                found[key] = self.encode(task, rows)
        return {task: found[id(rows), self.encoding_of(task)] for task, rows in inputs.items()}

    @abstractmethod
    def encoding_of(self, task: str) -> Hashable:
        """Equal for two tasks that encode their inputs alike."""

    @abstractmethod
    def runner_of(self, tasks: Sequence[str]) -> Callable[[Mapping[str, Any]], dict[str, Tensor]]:
        """A function that gives `outputs` for a batch of each of these tasks. Equal batches share a pass of the backbone."""

    def rows_at_once(self, examples: Examples, batch_size: int) -> int:
        """How many inputs the function of `runner_of` gets."""
        return batch_size

    def domain_columns(self, task: str) -> list[str]:
        """What `domain` adds to a task's answers."""
        raise UserError("--domain is for molecules. Leave it out.")

    def domain(self, task: str, batch: Any, outputs: Tensor) -> list[dict[str, Any]]:
        """For each input, how far its answer can be trusted."""
        raise NotImplementedError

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
            raise UserError(f"Task '{task}' {NO_ANSWERS} Export it, or call model[task].")
        return self.definitions[task]

    def predict(
        self,
        task: str,
        inputs: Iterable[Any],
        batch_size: int = INFERENCE_BATCH,
        probabilities: bool = False,
        domain: bool = False,
    ) -> list[Any]:
        """One answer for each text, pair of texts, SMILES or RDKit Mol.

        That is a class's name, a number, {label: probability or value}, a list of entities, a passage's span or a vector.
        With `probabilities`, a classifier gives {class: probability}. With `domain`, a molecule also gets its similarity
        to the training molecules, whether that is in the domain, and intervals. An input that cannot be read gives None, with a warning.
        """
        self.definition(task)
        return [row[task] for row in self.predict_all(inputs, [task], batch_size, probabilities, domain)]

    def predict_all(
        self,
        inputs: Iterable[Any],
        tasks: Sequence[str] | None = None,
        batch_size: int = INFERENCE_BATCH,
        probabilities: bool = False,
        domain: bool = False,
    ) -> list[dict[str, Any]]:
        """{task: answer} for each input, from one pass of the backbone. By default, for every task that reads such inputs."""
        require_positive(batch_size=batch_size)
        require(
            isinstance(inputs, Iterable) and not isinstance(inputs, str | bytes | Mapping),
            "predict takes a list of inputs. Put the one input in a list.",
        )
        given = [_as_texts(each) for each in rows_of(inputs)]
        widths = {len(row) for row in given if row is not None}
        tasks = self._tasks_for(widths, [tasks] if isinstance(tasks, str) else tasks)
        blank = ("",) * max(widths, default=self.definitions[tasks[0]].widths[0])
        rows = [blank if row is None else row for row in given]
        results = self.answer(dict.fromkeys(tasks, rows), batch_size, probabilities, domain)
        errors = {index: error for each in results.values() for index, error in each.errors.items()}
        errors |= {index: "it is missing, or not text" for index, row in enumerate(given) if row is None}
        if errors:
            first = min(errors)
            warn(
                f"{len(errors)} of {len(rows)} inputs gave no prediction. The first is number {first}: {errors[first]}."
            )
        cut, task = max((each.truncated, task) for task, each in results.items())
        if cut:
            warn(f"{cut} of {len(rows)} inputs were cut to {self.definitions[task].max_length} tokens.")
        return [{task: each.answers[index] for task, each in results.items()} for index in range(len(rows))]

    def _tasks_for(self, widths: set[int], chosen: Sequence[str] | None) -> Sequence[str]:
        def fits(task: str) -> bool:
            return len(widths) <= 1 and widths <= set(self.definition(task).widths)

        for task in chosen or ():
            require(
                not self.definition(task).generates,
                f"Task '{task}' {NO_ANSWERS} Export it, or call model[task].generate.",
            )
        for task in (task for task in chosen or () if not fits(task)):
            definition = self.definitions[task]
            forms = " or ".join(("one text", "a pair of texts")[width - 1] for width in definition.widths)
            raise UserError(f"Every input of '{task}' must be {' and '.join(definition.inputs) or f'alike: {forms}'}.")
        tasks = chosen or [
            task for task, definition in self.definitions.items() if fits(task) and not definition.generates
        ]
        require(tasks, "No task of this model reads such inputs. Give texts, or pairs of texts, and not a mixture.")
        return tasks

    @torch.inference_mode()
    def answer(
        self,
        inputs: Mapping[str, Sequence[Inputs]],
        batch_size: int = INFERENCE_BATCH,
        probabilities: bool = False,
        domain: bool = False,
        as_cells: bool = False,
    ) -> dict[str, Answers]:
        """`inputs` has equally many for each task. `as_cells` gives each answer as a table's cells."""
        for task in inputs if domain else ():
            self.domain_columns(task)  # refuses a task that has none
        examples, run = self.encode_all(inputs), self.runner_of(list(inputs))
        results = {task: Answers([None] * len(own), dict(own.errors), own.truncated) for task, own in examples.items()}
        for rows in _joint_batches(examples, min(self.rows_at_once(each, batch_size) for each in examples.values())):
            made = {id(examples[task]): task for task in rows}
            batches = {key: examples[task].batch(rows[task]) for key, task in made.items()}
            for task, outputs in run({task: batches[id(examples[task])] for task in rows}).items():
                outputs, own = outputs.float().cpu(), [inputs[task][index] for index in rows[task]]
                definition = self.definitions[task]
                answers: list[Any] = (definition.cells if as_cells else definition.answers)(
                    outputs.nan_to_num(), own, probabilities
                )
                if domain:
                    pairs = zip(answers, self.domain(task, batches[id(examples[task])], outputs), strict=True)
                    answers = [[*each, *more.values()] if as_cells else each | more for each, more in pairs]
                for index, answer, is_finite in zip(
                    rows[task], answers, outputs.isfinite().all(1).tolist(), strict=True
                ):
                    if is_finite:
                        results[task].answers[index] = answer
                    else:
                        results[task].errors[index] = _NOT_FINITE
        return results

    @torch.inference_mode()
    def run(self, task: str, examples: Examples, batch_size: int = INFERENCE_BATCH) -> Predictions:
        definition, batches = self.definition(task), examples.inference_batches(batch_size)
        pieces = [(rows, definition.values(self.outputs(task, examples.batch(rows)).float().cpu())) for rows in batches]
        values = (
            stack_outputs(pieces, len(examples))
            if pieces
            else torch.full((len(examples), definition.outputs), torch.nan)
        )
        broken = (~values.isfinite().all(1)).nonzero()[:, 0].tolist()
        return Predictions(values, dict.fromkeys(broken, _NOT_FINITE) | examples.errors)


def _joint_batches(examples: Mapping[str, Examples], batch_size: int) -> Iterator[dict[str, list[int]]]:
    """The same rows for every task that can read them. The longest encoding sets the batches, so that all fit."""
    longest = max(examples.values(), key=lambda each: each.sizes.sum())
    left = [index for index in longest.errors if any(index not in each.errors for each in examples.values())]
    for batch in (*longest.inference_batches(batch_size), *([index] for index in left)):
        rows = {task: [index for index in batch if index not in each.errors] for task, each in examples.items()}
        yield {task: own for task, own in rows.items() if own}
