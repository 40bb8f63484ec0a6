"""A column that lists each row's labels: by name, by number, or as a 0 or 1 for every class."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_merge.errors import require
from lightning_merge.tables.columns import Inputs
from lightning_merge.tables.labels import Cells, class_key, is_missing, is_number, is_yes_or_no, parse_classes
from lightning_merge.tables.lists import is_list, parse_items, parse_nested
from lightning_merge.tables.table import Table
from lightning_merge.tasks.class_names import how_to_rename, takes_indices
from lightning_merge.tasks.task import Task

_SEPARATOR = "[;,|]"


def holds_tags(inputs: Sequence[Inputs], cells: Cells) -> bool:
    """Whether the cells have a tag for each word: most are as long as their texts, or the tags mark where entities begin."""
    rows = [(texts[0], cell, parse_items(cell)) for texts, (_, cell) in zip(inputs, cells, strict=True)]
    several = [(text, tags) for text, cell, tags in rows if len(tags) > 1 or (tags and is_list(text) and is_list(cell))]
    fitting = sum(len(parse_items(text)) == len(tags) for text, tags in several)
    return fitting > len(rows) / 2 or any(
        "O" in tags and any(tag.startswith("B-") for tag in tags) for _, tags in several
    )


def holds_label_sets(inputs: Sequence[Inputs], cells: Cells) -> bool:
    """Whether the cells are lists of labels, as opposed to tags or the answers to a question."""
    lists = [value for _, cell in cells if (value := parse_nested(cell))]
    are_flat = all(isinstance(value, list) and not isinstance(value[0], dict) for value in lists)
    return bool(lists) and are_flat and not holds_tags(inputs, cells)


def are_lists(cells: Cells) -> bool:
    """For a column that is known to be of yes-or-no labels: whether it names them, rather than answers for one."""
    plain = {cell for _, cell in cells if not (is_missing(cell) or is_number(cell) or is_yes_or_no(cell))}
    return any(is_list(cell) or len(parse_items(cell, _SEPARATOR)) > 1 for cell in plain)


def _items(cells: Cells) -> list[list[str]]:
    return [parse_items(cell, _SEPARATOR) for _, cell in cells]


def _are_flags(rows: Sequence[list[str]]) -> bool:
    """Whether every list has a 0 or 1 for each class. The list [0, 1] alone could also name two classes."""
    filled = [[class_key(item) for item in row] for row in rows if row]
    return len({len(row) for row in filled}) == 1 < len(filled[0]) and all(set(row) <= {"0", "1"} for row in filled)


def find_listed_classes(table: Table, cells: Cells) -> tuple[str, ...]:
    rows = _items(cells)
    if _are_flags(rows):
        return tuple(f"LABEL_{index}" for index in range(max(map(len, rows))))
    names: dict[str, str] = {}
    for item in (item for row in rows for item in row):
        names.setdefault(class_key(item), item.strip())
    require(names, f"{table.path} lists no label in any row. Check --labels.")
    return tuple(names[key] for key in sorted(names, key=lambda key: (len(key) if key.isdecimal() else math.inf, key)))


def parse_label_sets(task: Task, table: Table, cells: Cells) -> Tensor:
    """(rows, classes). An empty cell or list means that no label applies."""
    rows, targets = _items(cells), torch.zeros(len(cells), task.outputs)
    if _are_flags(rows) and max(map(len, rows)) == task.outputs:
        return torch.tensor([[float(class_key(item)) for item in row] or [math.nan] * task.outputs for row in rows])
    listed = [(line, item) for (line, _), row in zip(cells, rows, strict=True) for item in row]
    by_index = takes_indices(task, table, {item for _, item in listed})
    classes = torch.tensor(parse_classes(table, task.labels[0], listed, task.classes, by_index, how_to_rename(task)))
    owners, named = torch.arange(len(rows)).repeat_interleave(torch.tensor(list(map(len, rows)))), ~classes.isnan()
    targets[owners[named], classes[named].long()] = 1
    return targets
