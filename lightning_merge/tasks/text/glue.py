"""GLUE (Wang et al., 2019): as nyu-mll/glue on the Hub has it, or in the benchmark's own files."""

from pathlib import Path
from typing import NamedTuple

import torch

from lightning_merge.errors import UserError, first_line
from lightning_merge.tables.table import FORMATS, Table
from lightning_merge.tasks.rows import Rows, read_rows
from lightning_merge.tasks.task import Objective, Task

REPOSITORY = "nyu-mll/glue"


class Glue(NamedTuple):
    inputs: tuple[str, ...]
    classes: tuple[str, ...]
    metric: str
    official_folder: str
    official_columns: tuple[str, ...]


_PAIR = ("sentence1", "sentence2")
_QUESTIONS = ("question1", "question2")
_ENTAILMENT = ("entailment", "not_entailment")
GLUE = {
    "cola": Glue(("sentence",), ("unacceptable", "acceptable"), "mcc", "CoLA", ("text", "judgement")),
    "sst2": Glue(("sentence",), ("negative", "positive"), "accuracy", "SST-2", ("sentence", "label")),
    "mnli": Glue(
        ("premise", "hypothesis"),
        ("entailment", "neutral", "contradiction"),
        "accuracy",
        "MNLI",
        (*_PAIR, "gold_label"),
    ),
    "qqp": Glue(_QUESTIONS, ("not_duplicate", "duplicate"), "accuracy_f1", "QQP", (*_QUESTIONS, "is_duplicate")),
    "stsb": Glue(_PAIR, (), "pearson_spearman", "STS-B", (*_PAIR, "score")),
    "mrpc": Glue(_PAIR, ("not_equivalent", "equivalent"), "accuracy_f1", "MRPC", ("#1 String", "#2 String", "Quality")),
    "qnli": Glue(("question", "sentence"), _ENTAILMENT, "accuracy", "QNLI", ("question", "sentence", "label")),
    "rte": Glue(_PAIR, _ENTAILMENT, "accuracy", "RTE", (*_PAIR, "label")),
}


def glue_task(name: str) -> Task:
    entry = GLUE[name]
    objective: Objective = "classes" if entry.classes else "number"
    return Task(name, "text", entry.inputs, ("label",), objective, entry.metric, entry.classes, dataset=name)


def glue_table(name: str, path: Path, labelled: bool = True) -> Table:
    """A file in either layout. GLUE's own files use no quoting, though some of their cells look quoted."""
    entry = GLUE[name]
    count = len(entry.inputs) + labelled
    try:
        table = Table(path, (*entry.inputs, "label")[:count])
    except UserError as error:
        try:
            return _official(name, path, count)
        except UserError:
            raise error from None
    # Only the official files have these columns beside the Hub's.
    table.quoted = table.delimiter != "\t" or {"index", "qid1"}.isdisjoint(table.columns)
    return table


def _official(name: str, path: Path, count: int) -> Table:
    header = None
    if name == "cola":
        header = ("source", "judgement", "mark", "text")
        row = next(iter(Table(path, ["text"], header, quoted=False)), None) if ".tsv" in path.suffixes else None
        if row is None or row.error or row.cells[1] not in ("0", "1"):
            raise UserError(f"{path} is not one of CoLA's own files.")
    return Table(path, GLUE[name].official_columns[:count], header, quoted=False)


def read_glue(task: Task, path: Path) -> Rows:
    assert task.dataset is not None
    # QQP's own files have a few lines that were broken in two.
    table = glue_table(task.dataset, path)
    rows = read_rows(task, table, skip_broken=not table.quoted)
    return Rows(rows.inputs, rows.targets.masked_fill(rows.targets == -1, torch.nan))


def find_glue_file(name: str, split: str, root: Path | None) -> Path:
    """`split` is train or validation."""
    stems = [split] if split == "train" else ["validation", "validation_matched", "dev", "dev_matched"]
    if root is None:
        return _download(name, "validation_matched" if name == "mnli" and split != "train" else split)
    folders = [parent / folder for parent in (root / "glue", root) for folder in (name, GLUE[name].official_folder)]
    endings = [f"{ending}{packed}" for ending in (*FORMATS, "-00000-of-00001.parquet") for packed in ("", ".gz")]
    for path in (folder / f"{stem}{ending}" for folder in folders for stem in stems for ending in endings):
        if path.is_file():
            return path
    raise UserError(f"{folders[0]} has no {split} file. Put {split}.tsv there, or leave --data out to download it.")


def _download(name: str, split: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(REPOSITORY, f"{name}/{split}-00000-of-00001.parquet", repo_type="dataset"))
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise UserError(
            f"Cannot download {name} from {REPOSITORY} ({first_line(error)}). Offline, put train.tsv and validation.tsv "
            f"in ROOT/glue/{name}/ and pass --data ROOT."
        ) from error
