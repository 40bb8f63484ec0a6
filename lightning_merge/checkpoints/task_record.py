"""task.json: what an expert was trained to do."""

from pathlib import Path
from typing import Any

from typing_extensions import TypedDict

from lightning_merge.errors import require
from lightning_merge.storage import parse_record, read_json

TASK_FILE, FINGERPRINT_FILE = "task.json", "fingerprints.safetensors"


class TableRecord(TypedDict):
    path: str
    sha256: str


class CalibrationRecord(TypedDict):
    """A molecular task's outputs are scale × the network's + offset + the fingerprint kernel's. Each list is by label."""

    scale: list[float]
    offset: list[float]
    half_width: list[float | None]  # of a number's 90% interval
    fingerprints: bool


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
    form: str
    calibration: CalibrationRecord | None
    columns: list[str]
    split_by: str
    fold: list[int]
    training: dict[str, Any]


def read_task_record(folder: Path) -> TaskRecord | None:
    path = folder / TASK_FILE
    record = read_json(path) if path.exists() else {}
    # Other tools write files of this name too.
    return parse_record(record, TaskRecord, path) if "format_version" in record else None


def fingerprint_file(record: TaskRecord | None, folder: Path) -> Path | None:
    """None for a task that has no fingerprints."""
    calibration, path = (record or {}).get("calibration"), folder / FINGERPRINT_FILE
    if not calibration or not calibration["fingerprints"]:
        return None
    require(path.is_file(), f"{path} is missing, and its task's predictions need it. Copy the model again.")
    return path
