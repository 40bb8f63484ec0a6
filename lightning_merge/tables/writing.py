"""CSV files that open safely in a spreadsheet, and SD files."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import groupby, repeat
from pathlib import Path
from typing import Any

from lightning_merge.storage import staged_file
from lightning_merge.tables.labels import is_number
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


def _line(cells: Iterable[object]) -> str:
    """What the csv module writes, but with each run of numbers formatted at once: a molecule can have hundreds."""
    fields = []
    for kind, run in groupby(cells, type):
        if kind is float:
            numbers = tuple(run)
            fields.append((",%.7g" * len(numbers))[1:] % numbers)
        else:
            texts = map(as_text, run)
            fields += ['"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text for text in texts]
    return (",".join(fields) or '""') + "\r\n"


@contextmanager
def csv_writer(path: Path) -> Iterator[Callable[[Iterable[object]], object]]:
    with (
        staged_file(path) as staged,
        staged.open("w", encoding="utf-8", newline="", errors="backslashreplace") as handle,
    ):
        yield lambda cells: handle.write(_line(cells))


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
                for cell in cells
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
