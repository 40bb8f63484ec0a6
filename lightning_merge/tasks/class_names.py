"""Matches the labels in a user's file to the classes of a head that was trained elsewhere."""

import re
from collections.abc import Collection

from lightning_merge.reporting import note
from lightning_merge.tables.labels import class_key, is_number
from lightning_merge.tables.table import Table
from lightning_merge.tasks.task import Task


def are_placeholders(names: Collection[str]) -> bool:
    """Whether these are the names that transformers gives the classes when a script gives none."""
    return all(re.fullmatch(r"LABEL_\d+", name) for name in names)


def takes_indices(task: Task, table: Table, labels: Collection[str]) -> bool:
    """Whether 0, 1, … may stand for the classes in order, as they do in the files that transformers' Trainer reads."""
    if task.is_ours or any(map(is_number, task.classes)):
        return False
    if not are_placeholders(task.classes) and any(class_key(label).isdecimal() for label in labels):
        order = ", ".join(f"{index} as {name}" for index, name in enumerate(task.classes[:20]))
        note(f"{table.path} has numbers for the classes of '{task.name}'. Reading {order}.")
    return True


def how_to_rename(task: Task) -> str:
    return (
        ""
        if task.is_ours
        else f" If the file has other names for them, give those in order: --classes {task.name}=A,B,…"
    )
