"""Reads the wanted columns of a whole table into memory."""

from collections.abc import Sequence

from lightning_merge.errors import UserError, require
from lightning_merge.reporting import note
from lightning_merge.tables.labels import Cells
from lightning_merge.tables.table import Table

Inputs = tuple[str, ...]  # the input cells of one row

_TOTALS = ("total", "totals", "total:", "grand total", "sum")


def read_columns(table: Table, inputs: int, skip_broken: bool = False) -> tuple[list[Inputs], list[Cells]]:
    """The table's wanted columns: the first `inputs` of them row by row, and the others column by column."""
    rows, broken = [], []
    for row in table:
        if not row.error:
            rows.append((row.line, [row.cells[index] for index in table.wanted]))
        elif skip_broken or table.format == ".sdf":
            broken.append(row.line)
        else:
            raise UserError(f"{table.path}, line {row.line}: {row.error}.")
    if rows and _is_totals_row(row.cells, rows[-1][1][:inputs]):
        note(f"{table.path}: skipped the row of totals at line {rows.pop()[0]}.")
    if broken:
        note(f"{table.path}: skipped {len(broken)} rows that cannot be read, the first at {broken[0]}.")
    require(rows, f"{table.path} has no rows under its header.")
    columns = [[(line, cells[index]) for line, cells in rows] for index in range(inputs, len(table.wanted))]
    return [tuple(cells[:inputs]) for _, cells in rows], list(columns)


def _is_totals_row(cells: Sequence[str], inputs: Sequence[str]) -> bool:
    """A spreadsheet's last row: it starts with Total, and has no input. Its sums would pass for labels."""
    return cells[0].strip().casefold() in _TOTALS and all(cell.strip().casefold() in ("", *_TOTALS) for cell in inputs)
