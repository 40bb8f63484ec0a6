"""A column of measured values, some of which are only bounds, such as >10."""

import math
import re

from lightning_merge.tables.labels import Cells, is_number, parse_numbers
from lightning_merge.tables.table import Table

BELOW, EXACT, ABOVE = -1.0, 0.0, 1.0

_QUALIFIER = re.compile(r"\s*+([<>≤≥]{1,2}=?|=)\s*+")


def split_qualifier(cell: str) -> tuple[float, str]:
    """Where the true value lies from the number, and the number."""
    match = _QUALIFIER.match(cell)
    if match is None or not is_number(cell[match.end() :]):
        return EXACT, cell
    return BELOW if match[1][0] in "<≤" else ABOVE if match[1][0] in ">≥" else EXACT, cell[match.end() :]


def parse_measurements(table: Table, column: str, cells: Cells) -> tuple[list[float], list[float]]:
    """The numbers and their qualifiers. Both are NaN where nothing was measured."""
    parts = [split_qualifier(cell) for _, cell in cells]
    values = parse_numbers(table, column, [(line, text) for (line, _), (_, text) in zip(cells, parts, strict=True)])
    return values, [math.nan if math.isnan(value) else side for value, (side, _) in zip(values, parts, strict=True)]
