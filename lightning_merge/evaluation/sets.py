"""Decides which task each head is scored on, and reads that task's rows."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from lightning_merge.errors import require, unknown
from lightning_merge.reporting import note
from lightning_merge.serving.model import NO_ANSWERS
from lightning_merge.settings import named_values
from lightning_merge.tables.objects import named_files
from lightning_merge.tables.table import MissingColumn
from lightning_merge.tasks.catalog import BUILT_IN, find_built_in, load_splits, open_table
from lightning_merge.tasks.rows import Rows, Split
from lightning_merge.tasks.task import Task

NOTHING_TO_SCORE = "No task can be scored. Give labelled rows with --files NAME=FILE, "
"or say which built-in task a head is, as in --tasks NAME=stsb."


@dataclass(frozen=True)
class EvaluationSet:
    """The rows that one head is scored on."""

    task: Task
    rows: Rows
    order: list[int] | None = None  # for each of the task's outputs, its place among the head's

    def in_order(self, outputs: Tensor) -> Tensor:
        return outputs if self.order is None else outputs[:, self.order]


@dataclass(frozen=True)
class RowChoice:
    """evaluate's options that say what to score. The dictionaries are by task."""

    tasks: Mapping[str, str] = field(default_factory=dict)
    classes: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    inputs: Mapping[str, Sequence[str]] = field(default_factory=dict)
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @classmethod
    def parse(cls, names: Sequence[str], options: Mapping[str, Any]) -> Self:
        files = named_files(options.get("files"), names)
        tasks, classes = (named_values(options.get(key), key, names) for key in ("tasks", "classes"))
        inputs, labels = (_columns(options.get(key), key, names, files) for key in ("inputs", "labels"))
        return cls(tasks, classes, files, inputs, labels)


def _columns(given: Any, option: str, names: Sequence[str], files: Mapping[str, str]) -> dict[str, Sequence[str]]:
    """Columns for every file, or NAME=COLUMN,COLUMN for one."""
    if isinstance(given, Mapping):
        given = [f"{name}={each if isinstance(each, str) else ','.join(each)}" for name, each in given.items()]
    entries = [given] if isinstance(given, str) else list(given or ())
    require(files or not entries, f"--{option} names columns of the tables in --files. Give those too.")
    named, shared = [each for each in entries if "=" in each], [each for each in entries if "=" not in each]
    own = {name: columns.split(",") for name, columns in named_values(named, option, names).items()}
    return {**{name: shared for name in files if shared}, **own}


def read_evaluation_sets(
    heads: Mapping[str, Task | None],
    choice: RowChoice,
    root: Path | None,
    split: Split,
    most: int | None,
    labelled: bool = True,
) -> dict[str, EvaluationSet]:
    """A head that `predict` cannot serve is None."""
    sets = {}
    for name, head in heads.items():
        require(head or name not in (*choice.tasks, *choice.files), f"Task '{name}' {NO_ANSWERS}")
        found = head and _read_set(replace(head, name=name), choice, root, split, labelled)
        if found:
            sets[name] = replace(found, rows=found.rows.first(most))
        else:
            reason = f"give its rows with --files {name}=FILE, or say which task it is with --tasks {name}=TASK"
            note(f"Skipping '{name}': {reason if head else 'it gives no answers that can be scored'}.")
    return sets


def _read_set(head: Task, choice: RowChoice, root: Path | None, split: Split, labelled: bool) -> EvaluationSet | None:
    """On the built-in task that was chosen, or else the head's own rows or file, or else the built-in task of its name."""
    name = head.name
    file, chosen, classes = choice.files.get(name), choice.tasks.get(name), choice.classes.get(name)
    names = classes.split(",") if classes else None

    def read(task: Task, order: list[int] | None = None) -> EvaluationSet:
        if file is None:
            rows = load_splits(task, root, [split])[split]
            return EvaluationSet(task, rows if labelled else Rows.unlabelled(rows.inputs), order)
        task, table = open_table(task, file, choice.inputs.get(name), choice.labels.get(name) if labelled else ())
        return EvaluationSet(task, task.read_rows(table).labelled(file), order)

    known = find_built_in(chosen or name)
    if chosen is not None and known is None:
        raise unknown("task in --tasks:", chosen, BUILT_IN)
    if chosen is None and head.is_ours:
        return read(head, head.order_in(head, names) if names else None)
    if known is not None and chosen is None and (head.per_token or not head.head):
        known = None  # the built-in tasks classify or rate whole inputs
    if chosen is None and file is not None:
        with suppress(*[MissingColumn] * bool(known)):
            return read(head.with_classes(names) if names else head)
    if known is None:
        return None
    task = replace(known.task(root), max_length=head.max_length, mean=head.mean, spread=head.spread)
    require(
        (head.modality, head.head, head.outputs) == (task.modality, task.head, task.outputs),
        f"'{name}' has {head.outputs} outputs for {head.modality.name} ({head.objective}), and {task.name} needs {task.outputs} for "
        f"{task.modality.name} ({task.objective}). Map it to its own task with --tasks {name}=TASK.",
    )
    return read(task, task.order_in(head, names))
