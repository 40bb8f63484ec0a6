"""CSV files that open safely in a spreadsheet."""

import csv
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning_merge.storage import staged_file
from lightning_merge.tables.labels import is_number


def as_text(cell: object) -> str:
    """A spreadsheet would run a cell that starts with =, +, - or @. An apostrophe keeps it text."""
    if isinstance(cell, float):
        return f"{cell:.7g}"
    text = "" if cell is None else str(cell)
    risky = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if risky and not is_number(text) else text


@contextmanager
def csv_writer(path: Path) -> Iterator[Callable[[Iterable[object]], None]]:
    with (
        staged_file(path) as staged,
        staged.open("w", encoding="utf-8", newline="", errors="backslashreplace") as handle,
    ):
        writer = csv.writer(handle)
        yield lambda cells: writer.writerow(map(as_text, cells))
