"""MoleculeNet (Wu et al., 2018) and the Open Graph Benchmark's molecule sets (Hu et al., 2020)."""

import gzip
import math
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_merge.downloads import download
from lightning_merge.errors import UserError, require
from lightning_merge.storage import cache_folder
from lightning_merge.tables.table import Table
from lightning_merge.tasks.dataset import BuiltIn
from lightning_merge.tasks.kinds.binary import Binary
from lightning_merge.tasks.kinds.number import Number
from lightning_merge.tasks.metrics import LOWER_IS_BETTER
from lightning_merge.tasks.molecules.modality import MOLECULES
from lightning_merge.tasks.rows import Rows, Split
from lightning_merge.tasks.task import Score, Task

MOLECULENET_URL = "https://deepchemdata.s3-us-west-1.amazonaws.com/datasets"
OGB_URL = "https://snap.stanford.edu/ogb/data/graphproppred/csv_mol_download"

_OGB_METRICS = {"rocauc": "roc_auc", "ap": "average_precision", "rmse": "rmse"}
_OGB_SPLITS: dict[Split, str] = {"train": "train", "selection": "valid", "test": "test"}


@dataclass(frozen=True)
class MoleculeNet(BuiltIn):
    name: str
    download_name: str
    smiles: str = "smiles"
    labels: tuple[str, ...] = ()  # empty: every column but the SMILES and the id

    modality = MOLECULES

    def files(self, root: Path | None) -> list[Path]:
        file = self.download_name
        if root is None:
            advice = f"put {file} in ROOT/moleculenet/ and pass --data ROOT"
            return [download(f"{MOLECULENET_URL}/{file}", cache_folder("moleculenet", file), advice)]
        plain = root / "moleculenet" / file.removesuffix(".gz")
        for path in (plain, plain.with_name(f"{plain.name}.gz")):
            if path.is_file():
                return [path]
        raise UserError(f"{plain.parent} has no {file}. Put it there, or leave --data out to download it.")

    def task(self, root: Path | None) -> Task:
        columns = Table(self.files(root)[0], [self.smiles]).columns
        labels = self.labels or tuple(column for column in columns if column not in (self.smiles, "mol_id"))
        return Binary(self.name, MOLECULES, ("smiles",), labels, dataset=self.name)

    def training_rows(self, task: Task, root: Path | None) -> Rows:
        return task.read_rows(Table(self.files(root)[0], [self.smiles, *task.labels]))


class Ogb(MoleculeNet):
    """Has OGB's splits and OGB's scores. Its own loader prompts on standard input and fails on its cache, so we read its files."""

    def _folder(self, root: Path | None) -> Path:
        folder = (cache_folder() if root is None else root) / "ogb" / self.name.replace("-", "_")
        if root is None and not folder.exists():
            advice = f"unpack it as ROOT/ogb/{folder.name}/ and pass --data ROOT"
            archive = download(f"{OGB_URL}/{self.download_name}.zip", folder.with_suffix(".zip"), advice)
            try:
                with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, zipfile.ZipFile(archive) as contents:
                    contents.extractall(scratch)
                    (Path(scratch) / self.download_name).rename(folder)
            except (zipfile.BadZipFile, OSError) as error:
                require(folder.exists(), f"The download of {self.name} is damaged ({error}). Run the command again.")
            finally:
                archive.unlink(missing_ok=True)
        require(
            folder.is_dir(), f"{folder} does not exist. Put OGB's folder there, or leave --data out to download it."
        )
        return folder

    def files(self, root: Path | None) -> list[Path]:
        return [self._folder(root) / "mapping" / "mol.csv.gz"]

    def task(self, root: Path | None) -> Task:
        metric = _OGB_METRICS[_ogb_evaluator(self.name).eval_metric]
        kind = Number if metric == "rmse" else Binary
        return kind(self.name, MOLECULES, ("smiles",), super().task(root).labels, metric, dataset=self.name)

    def split_training_file(self, task: Task, root: Path | None) -> dict[Split, Rows]:
        rows, splits = self.training_rows(task, root), {}
        for split, stem in _OGB_SPLITS.items():
            path = self._folder(root) / "split" / "scaffold" / f"{stem}.csv.gz"
            require(path.is_file(), f"{path} is missing. Copy OGB's folder again.")
            splits[split] = rows.take([int(index) for index in gzip.decompress(path.read_bytes()).split()])
        return splits

    def score(self, task: Task, outputs: Tensor, targets: Tensor) -> Score:
        columns = zip(task.labels, targets.T, strict=True)
        left_out = tuple(label for label, truth in columns if len(truth[~truth.isnan()].unique()) < 2)
        if len(left_out) == len(task.labels):
            return Score(math.nan, left_out)
        given = {"y_true": targets.numpy(), "y_pred": task.scored_values(outputs).numpy()}
        (value,) = _ogb_evaluator(self.name).eval(given).values()
        return Score(float(value) * (1 if task.metric in LOWER_IS_BETTER else 100), left_out)


@cache
def _ogb_evaluator(name: str) -> Any:
    # ogb asks a server for its latest version on import, unless the package that asks is missing.
    blocked = sys.modules.setdefault("outdated", None) is None  # type: ignore[arg-type]
    try:
        from ogb.graphproppred import Evaluator
    finally:
        if blocked:
            del sys.modules["outdated"]
    return Evaluator(name)


_SETS = (
    MoleculeNet("tox21", "tox21.csv.gz"),
    MoleculeNet("toxcast", "toxcast_data.csv.gz"),
    MoleculeNet("sider", "sider.csv.gz"),
    MoleculeNet("clintox", "clintox.csv.gz"),
    MoleculeNet("bbbp", "BBBP.csv", labels=("p_np",)),
    MoleculeNet("bace", "bace.csv", "mol", ("Class",)),
    MoleculeNet("hiv", "HIV.csv", labels=("HIV_active",)),
    MoleculeNet("muv", "muv.csv.gz"),
)
MOLECULENET = {each.name: each for each in _SETS}
_OGB_ARCHIVES = {name: name for name in (*MOLECULENET, "pcba", "esol", "freesolv")} | {"lipo": "lipophilicity"}
OGB = {f"ogbg-mol{name}": Ogb(f"ogbg-mol{name}", archive) for name, archive in _OGB_ARCHIVES.items()}
