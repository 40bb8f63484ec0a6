"""task.json: what an expert was trained to do."""

from pathlib import Path
from typing import Any

from typing_extensions import TypedDict

from lightning_merge.storage import parse_record, read_json

TASK_FILE = "task.json"


class TableRecord(TypedDict):
    path: str
    sha256: str


class TaskRecord(TypedDict, total=False):
    """The fields of a Task. A record with only a name is enough to merge by."""

    name: str
    modality: str
    inputs: list[str]
    labels: list[str]
    objective: str
    metric: str
    classes: list[str]
    dataset: str | None
    files: dict[str, TableRecord]
    max_length: int | None
    mean: list[float]
    spread: list[float]
    training: dict[str, Any]


def read_task_record(folder: Path) -> TaskRecord | None:
    path = folder / TASK_FILE
    record = read_json(path) if path.exists() else {}
    # Other tools write files of this name too.
    return parse_record(record, TaskRecord, path) if "format_version" in record else None
