"""The table formats that name each row's fields. Each yields (line, fields), or (line, why it cannot be read)."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

Opener = Callable[[str], IO[Any]]  # takes a mode
Records = Iterator[tuple[int, dict[str, Any] | str]]


_SQUAD = re.compile(r'\{\s*("version"\s*:[^,]*,\s*)?"data"\s*:\s*\[\s*\{.*"paragraphs"', re.DOTALL)


class _TypedFloat(float):
    """A number that prints as it was typed, so that the classes 1.1 and 1.10 stay apart."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def json_records(open_file: Opener) -> Records:
    """One object on each line, one array of objects, or SQuAD's nested articles."""
    with open_file("rt") as handle:
        start = handle.read(4096).lstrip()
        handle.seek(0)
        records: Iterable[Any] = map(_parse_line, handle)
        if start.startswith("["):
            records = json.load(handle, parse_float=_TypedFloat)
        elif _SQUAD.match(start):
            records = _squad_questions(json.load(handle))
        for number, record in enumerate(records, start=1):
            if isinstance(record, Exception):
                yield number, f"not JSON ({record})"
            elif record is not None:
                yield number, record if isinstance(record, dict) else "not a JSON object"


def _squad_questions(content: Any) -> list[dict[str, Any]]:
    try:
        paragraphs = [paragraph for article in content["data"] for paragraph in article["paragraphs"]]
        return [{**question, "context": each["context"]} for each in paragraphs for question in each["qas"]]
    except (KeyError, TypeError) as error:
        raise ValueError(f"it starts as SQuAD's files do, but breaks their layout at {error}") from error


def _parse_line(line: str) -> Any:
    try:
        return json.loads(line, parse_float=_TypedFloat) if line.strip() else None
    except (ValueError, RecursionError) as error:
        return error


def parquet_records(open_file: Opener) -> Records:
    from pyarrow.parquet import ParquetFile

    with open_file("rb") as handle:
        batches = ParquetFile(handle).iter_batches(4096)
        yield from enumerate((record for batch in batches for record in batch.to_pylist()), start=1)


def smiles_lines(open_file: Opener, smiles_column: str) -> Records:
    """A SMILES and then a name on each line, or the columns of a header that starts with 'smiles'."""
    names = [smiles_column, "name"]
    with open_file("rt") as handle:
        lines = ((number, line.strip()) for number, line in enumerate(handle, start=1))
        for index, (number, line) in enumerate(each for each in lines if each[1] and not each[1].startswith("#")):
            separator = "\t" if "\t" in line else None
            if index == 0 and "smiles" in line.split()[0].casefold():
                names = [smiles_column, *line.split(separator)[1:]]
                names += ["name"] * (len(names) == 1)
            else:
                yield number, dict(zip(names, line.split(separator, len(names) - 1), strict=False))


def sdf_records(open_file: Opener, smiles_column: str) -> Records:
    from rdkit import Chem, rdBase

    with open_file("rb") as handle, rdBase.BlockLogs():
        for number, molecule in enumerate(Chem.ForwardSDMolSupplier(handle), start=1):
            if molecule is None:
                yield number, "RDKit cannot read this record"
                continue
            fields = {name: molecule.GetProp(name) for name in molecule.GetPropNames()}
            record = {smiles_column: "", "name": molecule.GetProp("_Name"), **fields}
            yield number, {**record, smiles_column: Chem.MolToSmiles(molecule)}
