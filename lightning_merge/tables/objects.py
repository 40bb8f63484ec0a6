"""Tables that a Python caller holds in memory. Each is saved into the cache, and from there on is a file like any other."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from lightning_merge.errors import UserError
from lightning_merge.settings import named_values
from lightning_merge.storage import cache_folder, staged_file

# A path, a pandas DataFrame or a datasets Dataset. The command line's parser reads this type, and takes only paths.
if TYPE_CHECKING:
    TableInput = str | Any
else:
    TableInput = str


def as_file(table: Any) -> Any:
    """A path, or None, is returned as it is."""
    if table is None or isinstance(table, str | Path):
        return table
    content = "".join(json.dumps(record, default=_plain) + "\n" for record in _records(table)).encode()
    path = cache_folder("tables", f"{type(table).__name__}-{xxhash.xxh3_64_hexdigest(content)}.jsonl")
    with staged_file(path) as staged:
        staged.write_bytes(content)
    return str(path)


def rows_of(inputs: Any) -> Iterable[Any]:
    """The rows of a DataFrame or Dataset as tuples, where iterating would give column names. Anything else as it is."""
    return (tuple(record.values()) for record in _records(inputs)) if _is_table(inputs) else inputs


def _is_table(value: Any) -> bool:
    return hasattr(value, "itertuples") or (hasattr(value, "features") and hasattr(value, "column_names"))


def _records(table: Any) -> Iterator[dict[str, Any]]:
    if not _is_table(table):
        hint = " Choose one split, as in data['test']." if isinstance(table, Mapping) else ""
        raise UserError(f"A table must be a path, a DataFrame or a Dataset, not a {type(table).__name__}.{hint}")
    if hasattr(table, "itertuples"):
        names = list(map(str, table.columns))
        if len(set(names)) < len(names):
            raise UserError("The DataFrame has two columns with one name. Rename one.")
        rows = table.astype(object).where(table.notna(), None).itertuples(index=False, name=None)
        return (dict(zip(names, row, strict=True)) for row in rows)
    features = table.features
    return ({name: _named(value, features[name]) for name, value in row.items()} for row in table.with_format(None))


def _named(value: Any, feature: Any) -> Any:
    """A Dataset stores a ClassLabel as a number, in an order that need not be the head's."""
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_named(each, feature.feature) for each in value]
    return feature.names[value] if hasattr(feature, "int2str") and value is not None and value >= 0 else value


def _plain(value: Any) -> Any:
    if hasattr(value, "GetAtoms"):
        return as_smiles(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def as_smiles(value: Any) -> Any:
    """An RDKit Mol's SMILES. Anything else is returned as it is."""
    if not hasattr(value, "GetAtoms"):
        return value
    from rdkit import Chem

    return Chem.MolToSmiles(value)


def named_files(files: Any, names: Sequence[str]) -> dict[str, str]:
    """The option --files, as a path for each task that it names."""
    return named_values([as_file(files)] if _is_table(files) else files, "files", names, as_file)
