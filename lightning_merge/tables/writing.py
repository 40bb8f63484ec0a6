"""CSV files that open safely in a spreadsheet, and SD files."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import groupby, repeat
from pathlib import Path
from typing import Any

import numpy as np

from lightning_merge.storage import staged_file
from lightning_merge.tables.labels import is_number
from lightning_merge.tables.numbers import joined, joined_array
from lightning_merge.tables.table import Table

_NEEDS_QUOTES = re.compile(r'[,"\r\n]')


def _plain(cell: object) -> str:
    if isinstance(cell, bool):
        return str(cell).lower()
    return "" if cell is None else f"{cell:.7g}" if isinstance(cell, float) else str(cell)


def as_text(cell: object) -> str:
    """A spreadsheet would run a cell that starts with =, +, - or @. An apostrophe keeps it text."""
    text = _plain(cell)
    risky = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if risky and not is_number(text) else text


def csv_line(cells: Iterable[Any]) -> str:
    """What the csv module writes, but with each run of numbers formatted at once. A float32 array stands for such a run."""
    fields = []
    for kind, run in groupby(cells, type):
        if kind is float:
            fields.append(joined(list(run)))
        elif kind is np.ndarray:
            fields += map(joined_array, run)
        else:
            texts = map(as_text, run)
            fields += ['"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text for text in texts]
    return (",".join(fields) or '""') + "\r\n"


@contextmanager
def line_writer(path: Path) -> Iterator[Callable[[str], object]]:
    with (
        staged_file(path) as staged,
        staged.open("w", encoding="utf-8", newline="", errors="backslashreplace") as handle,
    ):
        yield handle.write


@contextmanager
def csv_writer(path: Path) -> Iterator[Callable[[Iterable[object]], object]]:
    with line_writer(path) as write:
        yield lambda cells: write(csv_line(cells))


@contextmanager
def sdf_writer(path: Path, source: Table, smiles_column: int) -> Iterator[Callable[[Iterable[object]], None]]:
    """Takes a header, and then the cells of each of `source`'s rows, which become properties. An SD file keeps its coordinates."""
    from rdkit import Chem, rdBase

    with ExitStack() as files, rdBase.BlockLogs():
        staged, header = files.enter_context(staged_file(path)), list[str]()
        writer = files.enter_context(Chem.SDWriter(str(staged)))
        is_sdf = source.format == ".sdf"
        originals: Any = (
            Chem.ForwardSDMolSupplier(files.enter_context(source.open("rb")), removeHs=False)
            if is_sdf
            else repeat(None)
        )

        def write(cells: Iterable[object]) -> None:
            # A blank line or $$$$ would end the property or the record.
            texts = [
                " ".join(_plain(cell).encode(errors="backslashreplace").decode().split()).replace("$$$$", "$ $ $ $")
                for run in cells
                for cell in (run.tolist() if isinstance(run, np.ndarray) else [run])
            ]
            if not header:
                return header.extend(texts)
            molecule = (
                next(originals) or (None if texts[-1] else Chem.MolFromSmiles(texts[smiles_column])) or Chem.Mol()
            )
            for name, text in zip(header, texts, strict=True):
                molecule.SetProp(name, text)
                if name.casefold() == "name" and not is_sdf:
                    molecule.SetProp("_Name", text)
            writer.write(molecule)

        yield write
