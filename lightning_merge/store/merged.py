"""Reads a merged model's folder."""

import json
from pathlib import Path

import xxhash

from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.checkpoints.layout import HEADS, MERGE_FILE
from lightning_merge.checkpoints.opening import open_checkpoint
from lightning_merge.checkpoints.source import Source, find_folder_with, find_source
from lightning_merge.checkpoints.task_record import FINGERPRINT_FILE
from lightning_merge.checkpoints.tensor_files import ADAPTER_NAMES
from lightning_merge.errors import require, unknown
from lightning_merge.ownership import is_scores_file
from lightning_merge.settings import check_task_name
from lightning_merge.storage import write_record
from lightning_merge.store.head import Head, TransformerHead
from lightning_merge.store.model_card import model_card
from lightning_merge.store.record import InputRecord, MergeRecord, read_merge_record

_WITH_FINGERPRINTS = ", with the fingerprints of its training molecules"
_HEAD_CLASSES = {"text": TransformerHead, "molecule": Head}  # by modality


def is_merged(path: str | Path) -> bool:
    return (Path(path).expanduser() / MERGE_FILE).exists()


def find_merged(reference: str | Path) -> Path | None:
    """The folder of a merged model, given as a path or a Hub id."""
    return find_folder_with(MERGE_FILE, reference)


def write_description(folder: Path, record: MergeRecord) -> None:
    if any(folder.glob(f"{HEADS}/*/{FINGERPRINT_FILE}")) and not record["stores"].endswith(_WITH_FINGERPRINTS):
        record = {**record, "stores": record["stores"] + _WITH_FINGERPRINTS}
    write_record(folder / MERGE_FILE, record)
    (folder / "README.md").write_text(model_card(record), encoding="utf-8")


class MergedFolder:
    def __init__(self, path: str | Path, trust_remote_code: bool = False) -> None:
        self.path = find_merged(path) or Path(path).expanduser()
        require(self.path.exists(), f"{path} does not exist. Give the folder that 'lightning-merge merge' wrote.")
        require(
            is_merged(self.path), f"{path} has no {MERGE_FILE}. Give the folder that 'lightning-merge merge' wrote."
        )
        self.record = read_merge_record(self.path)
        self.tasks = [check_task_name(task) for task in self.record["experts"]]
        self.trust_remote_code = trust_remote_code
        self.backbone: Checkpoint = open_checkpoint(self.path, trust_remote_code=trust_remote_code)

    @property
    def is_routed(self) -> bool:
        """Whether the residuals are mixed for each input, rather than chosen by task."""
        return self.record["config"]["method"]["name"] == "twin"

    def files(self) -> list[Path]:
        return list(self.path.rglob("*"))

    def own_files(self) -> dict[str, Path]:
        """The model's files by their names in its folder, without scores, which would not describe a changed copy."""
        paths = [
            path for path in self.files() if path.is_file() and not (path.suffix == ".json" and is_scores_file(path))
        ]
        names = (path.relative_to(self.path).as_posix() for path in paths)
        return {name: self.path / name for name in names if not name.startswith(".")}

    def fingerprint(self) -> str:
        """Of the record, which holds the inputs' hashes and every setting. It ties a file of scores to this model."""
        return xxhash.xxh3_64_hexdigest(json.dumps(self.record, sort_keys=True).encode())

    def head(self, task: str) -> Head:
        if task not in self.tasks:
            raise unknown("task", task, self.tasks)
        return _HEAD_CLASSES[self.backbone.modality](self.path, self.backbone, self.record, task)

    def open_base(self, moved_to: str | None = None) -> Checkpoint:
        return self._open_input(self.record["base"], moved_to, None)

    def find_expert(self, task: str, moved_to: str | None = None) -> Source:
        return find_source(moved_to or _reference(self.record["experts"][task]))

    def open_expert(self, task: str, moved_to: str | None = None, base_moved_to: str | None = None) -> Checkpoint:
        """Opens a task's expert, and checks by its hash that it is the one that was merged."""
        entry = self.record["experts"][task]
        needs_base = self.find_expert(task, moved_to).weights.name in ADAPTER_NAMES or entry.get("needs_base")
        return self._open_input(entry, moved_to, self.open_base(base_moved_to) if needs_base else None)

    def _open_input(self, entry: InputRecord, moved_to: str | None, base: Checkpoint | None) -> Checkpoint:
        checkpoint = open_checkpoint(moved_to or _reference(entry), base, self.trust_remote_code)
        require(checkpoint.digest() == entry["hash"], f"{checkpoint} does not hold the weights that were merged.")
        return checkpoint


def _reference(entry: InputRecord) -> str:
    return f"{entry['source']}@{entry['revision']}" if entry["revision"] else entry["source"]
