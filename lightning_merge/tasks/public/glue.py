"""GLUE (Wang et al., 2019): as nyu-mll/glue on the Hub has it, or in the benchmark's own files."""

from dataclasses import dataclass
from pathlib import Path

import torch

from lightning_merge.errors import UserError, first_line
from lightning_merge.tables.table import FORMATS, Table
from lightning_merge.tasks.dataset import BuiltIn
from lightning_merge.tasks.kinds.classes import Classes
from lightning_merge.tasks.kinds.number import Number
from lightning_merge.tasks.rows import Rows, Split
from lightning_merge.tasks.task import Task
from lightning_merge.tasks.text.modality import TEXT

REPOSITORY = "nyu-mll/glue"


@dataclass(frozen=True)
class Glue(BuiltIn):
    """Its test labels are secret, so its validation split serves as the test split."""

    name: str
    inputs: tuple[str, ...]
    classes: tuple[str, ...]
    metric: str
    official_folder: str
    official_columns: tuple[str, ...]

    modality = TEXT

    def task(self, root: Path | None = None) -> Task:
        kind = Classes if self.classes else Number
        return kind(self.name, TEXT, self.inputs, ("label",), self.metric, self.classes, dataset=self.name)

    def files(self, root: Path | None) -> list[Path]:
        return [self.find_file(split, root) for split in ("train", "validation")]

    def file(self, task: Task, split: Split, root: Path | None) -> Path:
        return self.find_file("train" if split == "train" else "validation", root)

    def held_out(self, task: Task) -> list[Split]:
        return ["selection"]

    def read(self, task: Task, path: str | Path) -> Rows:
        rows = super().read(task, path)
        return Rows(rows.inputs, rows.targets.masked_fill(rows.targets == -1, torch.nan))

    def table(self, task: Task, path: str | Path) -> Table:
        """A file in either layout. GLUE's own files use no quoting, though some of their cells look quoted."""
        count = len(self.inputs) + bool(task.labels)
        try:
            table = Table(path, (*self.inputs, "label")[:count])
        except UserError as error:
            try:
                return self._official_table(Path(path), count)
            except UserError:
                raise error from None
        # Only the official files have these columns beside the Hub's.
        table.quoted = table.delimiter != "\t" or {"index", "qid1"}.isdisjoint(table.columns)
        return table

    def _official_table(self, path: Path, count: int) -> Table:
        header = None
        if self.name == "cola":
            header = ("source", "judgement", "mark", "text")
            row = next(iter(Table(path, ["text"], header, quoted=False)), None) if ".tsv" in path.suffixes else None
            if row is None or row.error or row.cells[1] not in ("0", "1"):
                raise UserError(f"{path} is not one of CoLA's own files.")
        return Table(path, self.official_columns[:count], header, quoted=False)

    def find_file(self, split: str, root: Path | None) -> Path:
        """`split` is train or validation."""
        if root is None:
            return _download(self.name, "validation_matched" if self.name == "mnli" and split != "train" else split)
        stems = [split] if split == "train" else ["validation", "validation_matched", "dev", "dev_matched"]
        folders = [parent / folder for parent in (root / "glue", root) for folder in (self.name, self.official_folder)]
        endings = [f"{ending}{packed}" for ending in (*FORMATS, "-00000-of-00001.parquet") for packed in ("", ".gz")]
        for path in (folder / f"{stem}{ending}" for folder in folders for stem in stems for ending in endings):
            if path.is_file():
                return path
        raise UserError(f"{folders[0]} has no {split} file. Put {split}.tsv there, or leave --data out to download it.")


_PAIR, _PREMISE = ("sentence1", "sentence2"), ("premise", "hypothesis")
_QUESTIONS = ("question1", "question2")
_ENTAILMENT = ("entailment", "not_entailment")
_SETS = (
    Glue("cola", ("sentence",), ("unacceptable", "acceptable"), "mcc", "CoLA", ("text", "judgement")),
    Glue("sst2", ("sentence",), ("negative", "positive"), "accuracy", "SST-2", ("sentence", "label")),
    Glue("mnli", _PREMISE, ("entailment", "neutral", "contradiction"), "accuracy", "MNLI", (*_PAIR, "gold_label")),
    Glue("qqp", _QUESTIONS, ("not_duplicate", "duplicate"), "accuracy_f1", "QQP", (*_QUESTIONS, "is_duplicate")),
    Glue("stsb", _PAIR, (), "pearson_spearman", "STS-B", (*_PAIR, "score")),
    Glue("mrpc", _PAIR, ("not_equivalent", "equivalent"), "accuracy_f1", "MRPC", ("#1 String", "#2 String", "Quality")),
    Glue("qnli", ("question", "sentence"), _ENTAILMENT, "accuracy", "QNLI", ("question", "sentence", "label")),
    Glue("rte", _PAIR, _ENTAILMENT, "accuracy", "RTE", (*_PAIR, "label")),
)
GLUE = {each.name: each for each in _SETS}


def _download(name: str, split: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(REPOSITORY, f"{name}/{split}-00000-of-00001.parquet", repo_type="dataset"))
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise UserError(
            f"Cannot download {name} from {REPOSITORY} ({first_line(error)}). Offline, put train.tsv and validation.tsv "
            f"in ROOT/glue/{name}/ and pass --data ROOT."
        ) from error
