"""Tasks made from a user's own tables."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from lightning_merge.errors import UserError, require, warn
from lightning_merge.reporting import note
from lightning_merge.tables.labels import (
    Cells,
    class_key,
    is_list,
    is_missing,
    is_number,
    is_signed,
    is_unlabelled,
    is_yes_or_no,
    number_in,
)
from lightning_merge.tables.table import Table
from lightning_merge.tasks.rows import Rows, read_columns, read_rows
from lightning_merge.tasks.task import Objective, Split, Task

MOST_CLASSES = 1000
_MOST_WHOLE_NUMBER_CLASSES = 20
_OPTION = {"train": "--train", "selection": "--validation", "test": "--test"}


def file_hash(path: Path) -> str:
    with path.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()


def define_task(
    name: str,
    modality: Literal["text", "molecule"],
    files: Mapping[str, str],
    inputs: Sequence[str],
    labels: Sequence[str],
    objective: Literal["classes", "number"] | None,
) -> Task:
    if modality == "text":
        require(1 <= len(inputs) <= 2, "Name one or two text columns with --inputs.")
        require(len(labels) == 1, "Name one label column with --labels.")
    else:
        require(len(inputs) == 1, "Name one SMILES column with --inputs.")
        require(labels, "Name the label columns with --labels.")
    tables = {split: Table(path, [*inputs, *labels]) for split, path in files.items()}
    table = tables["train"]
    require(len(set(table.wanted)) == len(table.wanted), "A column is named twice in --inputs and --labels.")
    _, columns = read_columns(table, len(inputs))
    records = {
        split: {"path": str(each.path.resolve()), "sha256": file_hash(each.path)} for split, each in tables.items()
    }
    task = Task(name, modality, tuple(inputs), tuple(labels), "number", "pearson_spearman", files=records)
    for label, column in zip(labels, columns, strict=True):
        for line, cell in (each for each in column if is_list(each[1])):
            raise UserError(
                f"{table.path}, line {line}: '{label}' holds a list, {cell[:40]}, and finetune takes one label a row."
            )
    cells = {cell for column in columns for _, cell in column}
    chosen = _choose_objective(modality, cells) if objective is None else objective
    if chosen == "number":
        return task
    ignored = sum(class_key(cell) == "-1" for column in columns if not is_signed(column) for _, cell in column)
    if ignored:
        warn(f"{table.path} has {ignored} labels of -1, which means unlabelled. If -1 is a class, rename it.")
    if modality == "molecule":
        return replace(task, objective="binary", metric="roc_auc")
    return replace(task, objective="classes", metric="accuracy", classes=_find_classes(table, columns[0]))


def _choose_objective(modality: str, cells: set[str]) -> Objective:
    present = {cell for cell in cells if not is_missing(cell)}
    # A stray word in a column of measurements is a typo to report, not a reason to treat each value as a class.
    numbers = {class_key(cell) for cell in present if is_number(cell)}
    if modality == "molecule":
        measured = any(not is_yes_or_no(key) and key != "-1" for key in numbers)
    else:
        measured = any(not number_in(key).is_integer() for key in numbers) or len(numbers) > _MOST_WHOLE_NUMBER_CLASSES
    note(f"Reading the labels as {'numbers' if measured else 'classes'}. --objective changes that.")
    return "number" if measured else "classes"


def _find_classes(table: Table, cells: Cells) -> tuple[str, ...]:
    names: dict[str, str] = {}
    signed = is_signed(cells)
    for _, cell in cells:
        if not is_unlabelled(cell) or (signed and cell.strip()):
            names.setdefault(class_key(cell), class_key(cell) if is_number(cell) else cell.strip())
    if all(is_number(name) or is_missing(name) for name in names.values()):
        for line, cell in cells:
            require(
                is_number(cell) or is_unlabelled(cell),
                f"{table.path}, line {line}: '{cell}' stands among numbered classes. Empty the cell if it has no label.",
            )
    require(
        2 <= len(names) <= MOST_CLASSES,
        f"{table.path} has {len(names)} different labels, and a classifier needs 2 to {MOST_CLASSES}. Check --labels.",
    )
    order = sorted(names, key=lambda key: (0, float(key), key) if is_number(key) else (1, 0.0, key))
    return tuple(names[key] for key in order)


def read_own_table(task: Task, path: str | Path) -> Rows:
    return read_rows(task, Table(path, [*task.inputs, *task.labels]))


def unchanged_file(task: Task, split: Split) -> Path:
    """The file that the expert was given for a split, which must not have changed: the split would change with it."""
    path = Path(task.files[split]["path"])
    fix = f"Give the rows to use with --files {task.name}=FILE."
    require(path.is_file(), f"Task '{task.name}' was trained with {_OPTION[split]} {path}, which is gone. {fix}")
    require(
        file_hash(path) == task.files[split]["sha256"], f"{path} has changed since '{task.name}' was trained. {fix}"
    )
    return path
