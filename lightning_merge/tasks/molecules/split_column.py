"""Splits molecules by a column of their table: one that names each row's split, or one of dates or numbers."""

from collections.abc import Sequence
from datetime import datetime

from lightning_merge.errors import require
from lightning_merge.tables.columns import read_columns
from lightning_merge.tables.labels import bad_cell, class_key, is_number, number_in
from lightning_merge.tables.table import Table
from lightning_merge.tasks.molecules.examples import identities
from lightning_merge.tasks.molecules.splits import fill_in_order
from lightning_merge.tasks.rows import Split

_NAMES = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "selection": 1, "dev": 1, "test": 2}
_RANKS: dict[Split, int] = {"train": 0, "selection": 1, "test": 2}


def _moment(table: Table, column: str, line: int, cell: str) -> float:
    if is_number(cell):
        return number_in(cell)
    try:
        return datetime.fromisoformat(cell.strip().replace("/", "-")).replace(tzinfo=None).toordinal()
    except ValueError:
        problem = "is no number, no date as in 2024-05-31, and none of train, validation and test."
        raise bad_cell(table, column, line, cell, problem) from None


def split_by_column(
    table: Table, keys: Sequence[int], form: str, held_out: Sequence[Split], shares: Sequence[float]
) -> list[list[int]]:
    """`table` has the SMILES and the column, and `keys` are the molecules to split. A molecule counts where it first appears."""
    inputs, [cells] = read_columns(table, 1)
    column, is_named = table.columns[table.wanted[1]], all(class_key(cell) in _NAMES for _, cell in cells)
    earliest: dict[int, float] = {}
    for key, (line, cell) in zip(identities([smiles for (smiles,) in inputs], form)[1], cells, strict=True):
        value = _NAMES[class_key(cell)] if is_named else _moment(table, column, line, cell)
        earliest[key] = min(value, earliest.get(key, value))
    groups: dict[float, list[int]] = {}
    for index, key in enumerate(keys):
        if key:
            groups.setdefault(earliest[key], []).append(index)
    if not is_named:
        return fill_in_order([groups[value] for value in sorted(groups)], shares)
    for split in (split for split, rank in _RANKS.items() if rank in groups):
        require(
            split in ("train", *held_out), f"'{column}' marks {split} rows, and a file gives those too. Leave one out."
        )
    for split in (
        split for split in held_out if _RANKS[split] not in groups
    ):  # such as a table with only train and test
        training = sorted(groups.get(0, []), key=keys.__getitem__)
        count = round(shares[-1] * len(training))
        groups[_RANKS[split]], groups[0] = sorted(training[:count]), sorted(training[count:])
    return [groups.get(rank, []) for rank in (0, *(_RANKS[split] for split in held_out))]
