"""Every built-in task by name, and any task's rows and score."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.errors import UserError, require, unknown
from lightning_merge.tables.table import MissingColumn, Table, first_table, simplify
from lightning_merge.tasks.dataset import BuiltIn, Dataset
from lightning_merge.tasks.kinds.number import Number
from lightning_merge.tasks.modality import Modality
from lightning_merge.tasks.own_tasks import define_task
from lightning_merge.tasks.public.glue import GLUE
from lightning_merge.tasks.public.moleculenet import MOLECULENET, OGB
from lightning_merge.tasks.registry import MODALITIES, task_from_record
from lightning_merge.tasks.rows import Rows, Split
from lightning_merge.tasks.task import Score, Task

BUILT_IN: dict[str, BuiltIn] = {**GLUE, **MOLECULENET, **OGB}
TABLE_OPTIONS = (
    "train",
    "validation",
    "test",
    "inputs",
    "labels",
    "objective",
    "log",
    "split_by",
    "standardise",
    "fold",
)  # what find_task takes of finetune's


def data_root(data: str | None) -> Path | None:
    given = data or os.environ.get("LIGHTNING_MERGE_DATA")
    if not given:
        return None
    root = Path(given).expanduser()
    require(root.is_dir(), f"The data folder {given} does not exist. Check --data and $LIGHTNING_MERGE_DATA.")
    return root


def find_built_in(name: str) -> BuiltIn | None:
    """'SST-2' finds sst2."""
    return next((each for known, each in BUILT_IN.items() if simplify(known) == simplify(name)), None)


def dataset_of(task: Task) -> Dataset:
    return BUILT_IN.get(task.dataset or "", Dataset())


def find_task(
    name: str,
    modality: Modality,
    root: Path | None,
    train: str | None = None,
    validation: str | None = None,
    test: str | None = None,
    inputs: Sequence[str] | None = None,
    labels: Sequence[str] | None = None,
    objective: str | None = None,
    **options: Any,
) -> Task:
    """The user's own task if there is a `train` table, or else a built-in one. The arguments are finetune's."""
    files = {split: path for split, path in {"train": train, "selection": validation, "test": test}.items() if path}
    options = {key: value for key, value in options.items() if value is not None}
    if train:
        return define_task(name, modality, files, inputs or modality.default_inputs, labels or (), objective, options)
    require(
        not (files or inputs or labels or objective),
        "--validation, --test, --inputs, --labels and --objective need --train.",
    )
    known = find_built_in(name)
    if known is None:
        raise UserError(f"{unknown('task', name, BUILT_IN)} For your own table, pass --train, --inputs and --labels.")
    require(
        known.modality is modality,
        f"{known.name} is a {known.modality.name} task, and --base is a {modality.name} model.",
    )
    return known.task(root).with_options(None, options)


def load_splits(task: Task, root: Path | None, splits: Sequence[Split]) -> dict[Split, Rows]:
    """The labelled rows of each split."""
    dataset = dataset_of(task)
    loaded: dict[Split, Rows] = {}
    for split in (split for split in splits if split not in loaded):
        if split in ("train", *dataset.held_out(task)):
            loaded |= dataset.split_training_file(task, root)
        else:
            loaded[split] = dataset.read(task, dataset.file(task, split, root))
    return {split: loaded[split].labelled(f"The {split} split of '{task.name}'") for split in splits}


def open_table(
    task: Task, path: str, inputs: Sequence[str] | None = None, labels: Sequence[str] | None = None
) -> tuple[Task, Table]:
    """A user's file, and the task with the columns that the file has for it. By default, the task's own or the usual ones."""
    if inputs is not None:
        wanted = " or ".join(map(str, task.widths))
        require(len(inputs) in task.widths, f"'{task.name}' reads {wanted} columns, and --inputs has {len(inputs)}.")
    elif task.dataset and not labels:
        own = task if labels is None else replace(task, labels=())
        with suppress(MissingColumn):
            return own, dataset_of(task).table(own, path)
    choices = task.input_choices if inputs is None else [tuple(inputs)]
    task = replace(task, inputs=choices[_first_choice(path, choices, "--inputs")[1]])
    columns = task.label_choices if labels is None else [tuple(labels)]
    table, number = _first_choice(path, [(*task.inputs, *each) for each in columns], "--labels")
    return replace(task, labels=()) if labels == () else task.with_labels(columns[number]), table


def _first_choice(path: str, choices: Sequence[Sequence[str]], option: str) -> tuple[Table, int]:
    try:
        return first_table(path, choices)
    except MissingColumn as error:
        raise MissingColumn(f"{error} Name the columns with {option}.") from error


def labelled_rows(task: Task, file: str | None, root: Path | None, split: Split) -> Rows:
    """From `file` if there is one, or else from the task's own split."""
    return dataset_of(task).read(task, file).labelled(file) if file else load_splits(task, root, [split])[split]


def unlabelled_inputs(name: str, expert: Checkpoint, head: Task | None, file: str | None, root: Path | None) -> Rows:
    """Inputs like those that an expert trained on, without their labels: from `file`, or from its training split.

    `head` is what the expert's config says of it, which tells the usual columns of one without task.json.
    """
    modality, known = MODALITIES[expert.modality], find_built_in(name)
    if expert.task:
        task = task_from_record(expert.task, name)
    elif known and not (file and modality.default_inputs):
        task = known.task(root)
    elif file:
        task = head or Number(name, modality)
    else:
        raise UserError(f"Expert '{name}' does not say what it was trained on. Give inputs with --files {name}=FILE.")
    if file:
        task, table = open_table(task, file, labels=())
        return task.read_rows(table)
    return dataset_of(task).split_training_file(replace(task, labels=()), root)["train"]


def score(task: Task, outputs: Tensor, targets: Tensor) -> Score:
    """Of `Task.outcomes`. In percent, or for an error such as RMSE in the labels' units."""
    require(
        torch.isfinite(outputs).all(),
        f"The model's outputs for '{task.name}' hold NaN or infinity. Lower the learning rate or the merge's scale.",
    )
    return dataset_of(task).score(task, outputs.double(), targets.double())
