"""Every built-in task by name, and any task's splits."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

from lightning_merge.errors import UserError, require, unknown
from lightning_merge.reporting import note
from lightning_merge.tables.table import Table, find_column, simplify
from lightning_merge.tasks.molecules.datasets import (
    MOLECULENET,
    OGB,
    molecule_source,
    molecule_task,
    ogb_split,
    read_molecule_set,
)
from lightning_merge.tasks.own_tables import define_task, read_own_table, unchanged_file
from lightning_merge.tasks.rows import Rows, read_columns
from lightning_merge.tasks.task import Split, Task
from lightning_merge.tasks.text.glue import GLUE, find_glue_file, glue_table, glue_task, read_glue

MOLECULE_SETS = (*MOLECULENET, *OGB)
BUILT_IN = (*GLUE, *MOLECULE_SETS)

_HELD_OUT_SHARE = 0.1
_MOST_SELECTION_ROWS = 1000


def data_root(data: str | None) -> Path | None:
    given = data or os.environ.get("LIGHTNING_MERGE_DATA")
    if not given:
        return None
    root = Path(given).expanduser()
    require(root.is_dir(), f"The data folder {given} does not exist. Check --data and $LIGHTNING_MERGE_DATA.")
    return root


def built_in_name(name: str) -> str | None:
    """'SST-2' is sst2."""
    return next((known for known in BUILT_IN if simplify(known) == simplify(name)), None)


def built_in_task(name: str, root: Path | None) -> Task:
    return glue_task(name) if name in GLUE else molecule_task(name, root)


def find_task(
    name: str,
    modality: Literal["text", "molecule"],
    root: Path | None,
    files: dict[str, str],
    inputs: list[str] | None,
    labels: list[str] | None,
    objective: Literal["classes", "number"] | None,
) -> Task:
    """The user's own task if `files` has a training table, or else a built-in one."""
    if "train" in files:
        default_inputs = ["smiles"] if modality == "molecule" else []
        return define_task(name, modality, files, inputs or default_inputs, labels or [], objective)
    require(
        not (files or inputs or labels or objective),
        "--validation, --test, --inputs, --labels and --objective need --train.",
    )
    known = built_in_name(name)
    if known is None:
        raise UserError(f"{unknown('task', name, BUILT_IN)} For your own table, pass --train, --inputs and --labels.")
    task = built_in_task(known, root)
    require(task.modality == modality, f"{known} is a {task.modality} task, and --base is a {modality} model.")
    return task


def built_in_files(name: str, root: Path | None) -> list[Path]:
    if name in GLUE:
        return [find_glue_file(name, split, root) for split in ("train", "validation")]
    return [molecule_source(name, root)[0]]


def read_file(task: Task, path: str | Path) -> Rows:
    return read_glue(task, Path(path)) if task.dataset in GLUE else read_own_table(task, path)


def only_labelled(rows: Rows, what: str) -> Rows:
    labelled = rows.labelled()
    require(len(labelled), f"{what} has no labelled rows. Give more rows, or a file with labels.")
    if len(labelled) < len(rows):
        note(f"{what}: left out {len(rows) - len(labelled)} rows without a label.")
    return labelled


def load_splits(task: Task, root: Path | None, splits: Sequence[Split]) -> dict[Split, Rows]:
    """Labelled rows. `test` is what gets reported: for GLUE, whose test labels are secret, its validation split."""
    loaded: dict[Split, Rows] = {}
    for split in splits:
        if split in loaded:
            continue
        if task.dataset in GLUE and split == "test":
            loaded[split] = read_glue(task, find_glue_file(task.dataset, "validation", root))
        elif split != "train" and split in task.files:
            loaded[split] = read_own_table(task, unchanged_file(task, split))
        else:
            loaded |= _divide(task, root)
    return {split: only_labelled(loaded[split], f"The {split} split of '{task.name}'") for split in splits}


def _divide(task: Task, root: Path | None) -> dict[Split, Rows]:
    """The training file, less the splits that have no file of their own."""
    if task.dataset in GLUE:
        rows = read_glue(task, find_glue_file(task.dataset, "train", root))
    else:
        rows = (
            read_own_table(task, unchanged_file(task, "train"))
            if task.dataset is None
            else read_molecule_set(task, root)
        )
    if task.dataset in OGB:
        return {split: rows.take(ogb_split(task.dataset, split, root)) for split in get_args(Split)}
    if task.modality == "molecule":
        return _divide_by_scaffold(task, rows)
    return _divide_by_hash(task, only_labelled(rows, f"The training file of '{task.name}'"))


def _divide_by_hash(task: Task, rows: Rows) -> dict[Split, Rows]:
    count = int(_HELD_OUT_SHARE * len(rows))
    splits: dict[Split, Rows] = {}
    if "test" not in task.files and task.dataset is None:
        rows, splits["test"] = rows.split_off(count)
    if "selection" not in task.files:
        rows, splits["selection"] = rows.split_off(min(count, _MOST_SELECTION_ROWS))
    return {"train": rows, **splits}


def _divide_by_scaffold(task: Task, rows: Rows) -> dict[Split, Rows]:
    from lightning_merge.tasks.molecules.examples import scaffold_split

    held_out: list[Split] = [split for split in get_args(Split)[1:] if split not in task.files]
    shares = [round(1 - _HELD_OUT_SHARE * len(held_out), 2), *[_HELD_OUT_SHARE] * len(held_out)]
    parts = scaffold_split([smiles for (smiles,) in rows.inputs], shares)
    kept = sum(map(len, parts))
    require(kept, f"RDKit rejects every SMILES of '{task.name}'. Check --inputs.")
    require(all(parts), f"'{task.name}' has too few scaffolds to split by. Give --validation and --test files.")
    if kept < len(rows):
        note(
            f"'{task.name}': skipped {len(rows) - kept} of {len(rows)} molecules that are empty, too large or rejected by RDKit."
        )
    names: list[Split] = ["train", *held_out]
    return {split: rows.take(part) for split, part in zip(names, parts, strict=True)}


def unlabelled_inputs(
    name: str, modality: str, record: Mapping[str, Any] | None, file: str | None, root: Path | None
) -> Rows:
    """Inputs like those that an expert trained on, without their labels: from `file`, or from its training split."""
    known = built_in_name(name)
    task = Task.from_record(record, name) if record else None
    if task is None and known is not None and (known in GLUE or file is None):
        task = built_in_task(known, root)
    if file is not None:
        return _read_inputs(task, modality, Path(file))
    if task is None:
        raise UserError(f"Expert '{name}' does not say what it was trained on. Give inputs with --files {name}=FILE.")
    if task.modality == "molecule":
        return _divide(replace(task, labels=()), root)["train"]
    path = find_glue_file(task.dataset, "train", root) if task.dataset else unchanged_file(task, "train")
    return _divide_by_hash(task, _read_inputs(task, modality, path))["train"]


def _read_inputs(task: Task | None, modality: str, path: Path) -> Rows:
    if task is not None and task.dataset in GLUE:
        table = glue_table(task.dataset, path, labelled=False)
    elif task is not None or modality == "molecule":
        table = Table(path, task.inputs if task else ["smiles"])
    else:
        table = Table(path, ["text"])
        table = Table(path, ["text", "text_pair"]) if find_column(table.columns, "text_pair") else table
    return Rows.unlabelled(read_columns(table, len(table.wanted), skip_broken=not table.quoted)[0])
