"""Defines a task from a user's own tables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lightning_merge.checkpoints.task_record import TableRecord
from lightning_merge.errors import require
from lightning_merge.reporting import note
from lightning_merge.tables.columns import read_columns
from lightning_merge.tables.labels import class_key, is_number
from lightning_merge.tables.table import MissingColumn, Table, first_table
from lightning_merge.tasks.dataset import file_hash
from lightning_merge.tasks.kinds.next_token import NextToken
from lightning_merge.tasks.modality import Modality
from lightning_merge.tasks.registry import task_kind
from lightning_merge.tasks.task import KINDS, Task


def define_task(
    name: str,
    modality: Modality,
    files: Mapping[str, str],
    inputs: Sequence[str],
    labels: Sequence[str],
    objective: str | None,
    options: Mapping[str, Any] | None = None,
) -> Task:
    """`files` has a table for train, and perhaps for selection and test."""
    if modality.has_tokens and (task_kind(objective).generates if objective else not (labels or inputs)):
        return _language_task(name, modality, files, inputs, labels).with_options(objective, options or {})
    modality.check_columns(inputs, labels)
    tables = {split: Table(path, [*inputs, *labels]) for split, path in files.items()}
    table = tables["train"]
    require(len(set(table.wanted)) == len(table.wanted), "A column is named twice in --inputs and --labels.")
    rows, columns = read_columns(table, len(inputs))
    kinds = (kind for kind in KINDS.values() if modality.has_tokens and kind.recognises(rows, columns))
    kind = next(kinds, None) if objective is None else None
    if kind is None:
        # Only numbers decide. A stray word among measurements is a typo to report, not a sign that each value is a class.
        numbers = {class_key(cell) for cell in {cell for column in columns for _, cell in column} if is_number(cell)}
        kind = task_kind(modality.choose_objective(objective, numbers, len(labels)))
    require(modality.has_tokens or not kind.per_token, f"--objective {objective} is for text.")
    require(len(inputs) in kind(name, modality).widths, f"--objective {objective} cannot take {len(inputs)} --inputs.")
    if objective is None and modality.has_tokens:
        note(f"Reading the labels with --objective {kind.objective}. Give another to change that.")
    return (
        kind(name, modality, tuple(inputs), tuple(labels), files=_records(tables))
        .with_options(objective, options or {})
        .defined_by(table, columns)
    )


def _records(tables: Mapping[str, Table]) -> dict[str, TableRecord]:
    return {
        split: TableRecord(path=str(each.path.resolve()), sha256=file_hash(each.path)) for split, each in tables.items()
    }


def _language_task(
    name: str, modality: Modality, files: Mapping[str, str], inputs: Sequence[str], labels: Sequence[str]
) -> Task:
    task = NextToken(name, modality).with_labels(labels)
    require(len(inputs) <= 2, "Name a text or a conversation, or a prompt and its completion, with --inputs.")
    choices = [tuple(inputs)] if inputs else list(task.usual_inputs)
    try:
        columns = choices[first_table(files["train"], choices)[1]]
    except MissingColumn as error:
        raise MissingColumn(f"{error} Name the columns with --inputs, and for a classifier --labels.") from error
    note(f"Training a language model on {' and '.join(columns)}. For a classifier, give --inputs and --labels.")
    return replace(task, inputs=columns, files=_records({split: Table(path, columns) for split, path in files.items()}))
