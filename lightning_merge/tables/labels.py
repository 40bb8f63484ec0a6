"""Label cells as numbers. A row or cell without a label is NaN."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from lightning_merge.errors import UserError, warn
from lightning_merge.tables.table import Table

Cells = Sequence[tuple[int, str]]  # (line, text)

_NUMBER = re.compile(r"[+-]?(\d++([.,]\d*+)?|[.,]\d++)([eE][+-]?\d++)?")
_WHOLE_NUMBER = re.compile(r"\+?(-?\d++)([.,]0*+)?([eE][+-]?0++)?")  # NumPy saves 1 as 1.000e+00
_BETWEEN_WORDS = re.compile(r"(?<=[^\W_])[\s_-]++(?=[^\W\d_])|(?<=[^\W\d_])[\s_-]++(?=\d)")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_NOT_MEASURED = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
_YES_NO = {"1": 1.0, "true": 1.0, "yes": 1.0, "active": 1.0, "0": 0.0, "false": 0.0, "no": 0.0, "inactive": 0.0}


def _plain(cell: str) -> str:
    return cell.strip().replace("−", "-")


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(_plain(cell)) is not None


def is_missing(cell: str) -> bool:
    return cell.strip().casefold() in _NOT_MEASURED


def number_in(cell: str) -> float:
    return float(_plain(cell).replace(",", "."))


def class_key(cell: str) -> str:
    """One spelling for a class: 1.0 is 1, and 'Not Entailment' is not_entailment. But A- is not A, nor 1.10 1.1."""
    if whole := _WHOLE_NUMBER.fullmatch(_plain(cell)):
        return whole[1]
    if is_number(cell):
        return _plain(cell).replace(",", ".")
    key = _BETWEEN_WORDS.sub("", unicodedata.normalize("NFKC", _plain(cell))).casefold()
    return key.removesuffix(".") or key


def is_signed(cells: Cells) -> bool:
    """In a column of only -1 and 1, -1 is the negative class. Elsewhere it means unlabelled."""
    return {class_key(cell) for cell in {cell for _, cell in cells} if not is_missing(cell)} == {"-1", "1"}


def is_unlabelled(cell: str) -> bool:
    return class_key(cell) in ("", "-1")


def warn_of_minus_ones(table: Table, columns: Sequence[Cells]) -> None:
    ignored = sum(class_key(cell) == "-1" for column in columns if not is_signed(column) for _, cell in column)
    if ignored:
        warn(f"{table.path} has {ignored} labels of -1, which means unlabelled. If -1 is a class, rename it.")


def bad_cell(table: Table, column: str, line: int, cell: str, problem: str) -> UserError:
    return UserError(f"{table.path}, line {line}: '{cell[:80]}' in column '{column}' {problem}")


def parse_numbers(table: Table, column: str, cells: Cells) -> list[float]:
    present = [(line, _plain(cell)) for line, cell in cells if not is_missing(cell)]
    for line, cell in present:
        if not is_number(cell) or not math.isfinite(number_in(cell)):
            raise bad_cell(table, column, line, cell, "is not a plain number. Fix the cell, or empty it.")
    commas, points = ([each for each in present if mark in each[1]] for mark in ",.")
    if commas and points:
        raise bad_cell(
            table, column, *commas[0], f"has a comma, and line {points[0][0]} a point. Use one decimal mark."
        )
    doubtful = points if table.delimiter == ";" else commas
    if doubtful and all(_GROUPED.fullmatch(cell) for _, cell in doubtful):
        raise bad_cell(
            table, column, *doubtful[0], "may be a decimal or thousands. Save numbers without grouping, as 1234.5."
        )
    return [math.nan if is_missing(cell) else number_in(cell) for _, cell in cells]


def parse_classes(
    table: Table, column: str, cells: Cells, classes: Sequence[str], by_index: bool, fix: str = ""
) -> list[float]:
    """`by_index` also accepts 0, 1, … for the classes in order. `fix` ends the message for an unknown class."""
    indices = {str(index): index for index in range(len(classes))} if by_index else {}
    indices |= {class_key(name): index for index, name in enumerate(classes)}
    keys = {cell: class_key(cell) for cell in {cell for _, cell in cells}}
    # Another file may spell the class 1.5 as 1.50. That is clear if it is the file's only spelling of that number.
    spellings = Counter(number_in(key) for key in set(keys.values()) if is_number(key))
    for key in {key for key in keys.values() if is_number(key) and spellings[number_in(key)] == 1} - indices.keys():
        same = [index for index, name in enumerate(classes) if is_number(name) and number_in(name) == number_in(key)]
        indices |= {key: same[0]} if len(same) == 1 else {}
    values = []
    for line, cell in cells:
        index = indices.get(keys[cell], math.nan if is_unlabelled(cell) else None)
        if index is None:
            raise bad_cell(table, column, line, cell, f"is none of the classes {', '.join(classes[:20])}.{fix}")
        values.append(float(index))
    return values


def is_yes_or_no(cell: str) -> bool:
    return class_key(cell) in _YES_NO


def parse_binary(table: Table, column: str, cells: Cells, signed: bool = False) -> list[float]:
    words = _YES_NO | ({"-1": 0.0} if signed or is_signed(cells) else {})
    meanings = {cell: words.get(class_key(cell)) for cell in {cell for _, cell in cells}}
    for line, cell in cells:
        if meanings[cell] is None and cell and not (is_missing(cell) or is_unlabelled(cell)):
            raise bad_cell(
                table, column, line, cell, "is not 0, 1 or empty. For a measured value, pass --objective number."
            )
    return [math.nan if (value := meanings[cell]) is None else value for _, cell in cells]
