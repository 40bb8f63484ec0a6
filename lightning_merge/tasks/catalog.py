"""Every built-in task by name, and any task's rows and score."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.errors import UserError, require, unknown
from lightning_merge.tables.columns import read_columns
from lightning_merge.tables.table import simplify
from lightning_merge.tasks.dataset import BuiltIn, Dataset
from lightning_merge.tasks.modality import Modality
from lightning_merge.tasks.molecules.datasets import MOLECULENET, OGB
from lightning_merge.tasks.own_tasks import define_task
from lightning_merge.tasks.registry import MODALITIES, task_from_record
from lightning_merge.tasks.rows import Rows, Split
from lightning_merge.tasks.task import Score, Task
from lightning_merge.tasks.text.glue import GLUE

BUILT_IN: dict[str, BuiltIn] = {**GLUE, **MOLECULENET, **OGB}
TABLE_OPTIONS = ("train", "validation", "test", "inputs", "labels", "objective")  # what find_task takes of finetune's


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
) -> Task:
    """The user's own task if there is a `train` table, or else a built-in one. The arguments are finetune's."""
    files = {split: path for split, path in {"train": train, "selection": validation, "test": test}.items() if path}
    if train:
        return define_task(name, modality, files, inputs or modality.default_inputs, labels or (), objective)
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
    return known.task(root)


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


def labelled_rows(task: Task, file: str | None, root: Path | None, split: Split) -> Rows:
    """From `file` if there is one, or else from the task's own split."""
    return dataset_of(task).read(task, file).labelled(file) if file else load_splits(task, root, [split])[split]


def unlabelled_inputs(name: str, expert: Checkpoint, file: str | None, root: Path | None) -> Rows:
    """Inputs like those that an expert trained on, without their labels: from `file`, or from its training split."""
    modality, known = MODALITIES[expert.modality], find_built_in(name)
    if expert.task:
        task = task_from_record(expert.task, name)
    elif known and not (file and modality.default_inputs):
        task = known.task(root)
    elif file:
        table = modality.unlabelled_table(Path(file))
        return Rows.unlabelled(read_columns(table, len(table.wanted))[0])
    else:
        raise UserError(f"Expert '{name}' does not say what it was trained on. Give inputs with --files {name}=FILE.")
    task, dataset = replace(task, labels=()), dataset_of(task)
    return dataset.read(task, file) if file else dataset.split_training_file(task, root)["train"]


def score(task: Task, outputs: Tensor, targets: Tensor) -> Score:
    """In percent, or for an error such as RMSE in the labels' units."""
    require(
        torch.isfinite(outputs).all(),
        f"The model's outputs for '{task.name}' hold NaN or infinity. Lower the learning rate or the merge's scale.",
    )
    return dataset_of(task).score(task, outputs.double(), targets.double())
