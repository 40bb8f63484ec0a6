"""MoleculeNet (Wu et al., 2018) and the Open Graph Benchmark's molecule sets (Hu et al., 2020)."""

import gzip
import sys
import tempfile
import zipfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from lightning_merge.downloads import download
from lightning_merge.errors import UserError, require
from lightning_merge.storage import cache_folder
from lightning_merge.tables.table import Table
from lightning_merge.tasks.rows import Rows, read_rows
from lightning_merge.tasks.task import Objective, Split, Task

MOLECULENET_URL = "https://deepchemdata.s3-us-west-1.amazonaws.com/datasets"
OGB_URL = "https://snap.stanford.edu/ogb/data/graphproppred/csv_mol_download"


class MoleculeNet(NamedTuple):
    file: str
    smiles: str = "smiles"
    labels: tuple[str, ...] = ()  # empty: every column but the SMILES and the id


MOLECULENET = {
    "tox21": MoleculeNet("tox21.csv.gz"),
    "toxcast": MoleculeNet("toxcast_data.csv.gz"),
    "sider": MoleculeNet("sider.csv.gz"),
    "clintox": MoleculeNet("clintox.csv.gz"),
    "bbbp": MoleculeNet("BBBP.csv", labels=("p_np",)),
    "bace": MoleculeNet("bace.csv", "mol", ("Class",)),
    "hiv": MoleculeNet("HIV.csv", labels=("HIV_active",)),
    "muv": MoleculeNet("muv.csv.gz"),
}
OGB = {f"ogbg-mol{name}": name for name in (*MOLECULENET, "pcba", "esol", "freesolv")} | {
    "ogbg-mollipo": "lipophilicity"
}
_OGB_METRICS = {"rocauc": "roc_auc", "ap": "average_precision", "rmse": "rmse"}
_OGB_SPLITS = {"train": "train", "selection": "valid", "test": "test"}


@cache
def ogb_evaluator(name: str) -> Any:
    # ogb asks a server for its latest version on import, unless the package that asks is missing.
    blocked = sys.modules.setdefault("outdated", None) is None  # type: ignore[arg-type]
    try:
        from ogb.graphproppred import Evaluator
    finally:
        if blocked:
            del sys.modules["outdated"]
    return Evaluator(name)


def _moleculenet_file(name: str, root: Path | None) -> Path:
    file = MOLECULENET[name].file
    if root is None:
        advice = f"put {file} in ROOT/moleculenet/ and pass --data ROOT"
        return download(f"{MOLECULENET_URL}/{file}", cache_folder("moleculenet", file), advice)
    plain = root / "moleculenet" / file.removesuffix(".gz")
    for path in (plain, plain.with_name(f"{plain.name}.gz")):
        if path.is_file():
            return path
    raise UserError(f"{plain.parent} has no {file}. Put it there, or leave --data out to download it.")


def _ogb_folder(name: str, root: Path | None) -> Path:
    """Read directly: ogb's own loader prompts on standard input, and fails on its pickle cache."""
    folder = (cache_folder() if root is None else root) / "ogb" / name.replace("-", "_")
    if root is None and not folder.exists():
        advice = f"unpack it as ROOT/ogb/{folder.name}/ and pass --data ROOT"
        archive = download(f"{OGB_URL}/{OGB[name]}.zip", folder.with_suffix(".zip"), advice)
        try:
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, zipfile.ZipFile(archive) as contents:
                contents.extractall(scratch)
                (Path(scratch) / OGB[name]).rename(folder)
        except (zipfile.BadZipFile, OSError) as error:
            require(folder.exists(), f"The download of {name} is damaged ({error}). Run the command again.")
        archive.unlink(missing_ok=True)
    require(folder.is_dir(), f"{folder} does not exist. Put OGB's folder there, or leave --data out to download it.")
    return folder


def molecule_source(name: str, root: Path | None) -> tuple[Path, str]:
    """The table, and its SMILES column."""
    if name in OGB:
        return _ogb_folder(name, root) / "mapping" / "mol.csv.gz", "smiles"
    return _moleculenet_file(name, root), MOLECULENET[name].smiles


def molecule_task(name: str, root: Path | None) -> Task:
    path, smiles = molecule_source(name, root)
    listed = MOLECULENET[name].labels if name in MOLECULENET else ()
    labels = listed or tuple(column for column in Table(path, [smiles]).columns if column not in (smiles, "mol_id"))
    metric = _OGB_METRICS[ogb_evaluator(name).eval_metric] if name in OGB else "roc_auc"
    objective: Objective = "number" if metric == "rmse" else "binary"
    return Task(name, "molecule", ("smiles",), labels, objective, metric, dataset=name)


def read_molecule_set(task: Task, root: Path | None) -> Rows:
    assert task.dataset is not None
    path, smiles = molecule_source(task.dataset, root)
    return read_rows(task, Table(path, [smiles, *task.labels]))


def ogb_split(name: str, split: Split, root: Path | None) -> list[int]:
    path = _ogb_folder(name, root) / "split" / "scaffold" / f"{_OGB_SPLITS[split]}.csv.gz"
    require(path.is_file(), f"{path} is missing. Copy OGB's folder again.")
    return [int(index) for index in gzip.decompress(path.read_bytes()).split()]
