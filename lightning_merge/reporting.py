"""Terminal output: notes and progress on standard error, tables on standard output."""

import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm


def is_first_process() -> bool:
    """Whether this is rank zero, judged before any Trainer exists."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))


def note(message: str) -> None:
    if is_first_process():
        tqdm.write(message, file=sys.stderr)


def progress(description: str, iterable: Iterable[Any] | None = None, **options: Any) -> tqdm:
    # A log file gets a line now and then; a terminal gets a live bar.
    interval = 0.2 if sys.stderr.isatty() else 15.0
    return tqdm(iterable, desc=description, mininterval=interval, delay=1, disable=not is_first_process(), **options)


def print_table(title: str, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    from rich.box import SIMPLE_HEAD
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    # Text, because rich would read a user's "[name]" as markup.
    table = Table(title=Text(title), title_justify="left", box=SIMPLE_HEAD)
    for column in header:
        table.add_column(Text(column), overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def format_bytes(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
