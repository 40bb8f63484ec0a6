"""study.json: all of a study's results. Every form of the report is made from it alone."""

from pathlib import Path
from typing import Any, Literal, NotRequired, get_args

from typing_extensions import TypedDict

from lightning_merge.storage import parse_record, read_json

STUDY_FILE = "study.json"

Summary = Literal["mean_score", "mean_normalized", "worst_normalized"]
MEANS: tuple[Summary, ...] = get_args(Summary)  # the scores that sum up a model


class ScoresRecord(TypedDict):
    """Means over seeds."""

    tasks: dict[str, dict[str, Any]]
    mean_score: float | None
    mean_normalized: float | None
    worst_normalized: float | None
    spread: dict[str, float | None]  # standard deviations over seeds
    seeds: list[dict[str, Any]]  # what evaluate gave for each


class VariantRecord(TypedDict):
    """One point of a row's grid."""

    settings: dict[str, Any]
    test: ScoresRecord | None
    selection: ScoresRecord | None
    cost: dict[str, Any] | None  # seconds and memory
    model: dict[str, Any] | None  # its size, and the data that it needs
    recommended: bool
    models: list[str]  # the folders that were kept
    error: str | None


class RowRecord(TypedDict):
    select: bool
    published: dict[str, float]
    variants: list[VariantRecord]


class SectionRecord(TypedDict):
    title: str
    text: str
    rows: list[str]


class StudyRecord(TypedDict):
    title: str
    base: str
    version: str
    begun_with: NotRequired[str]  # the release that made its first steps
    sections: list[SectionRecord]
    experts: dict[str, dict[str, float | None]]  # the cost of training each
    rows: dict[str, RowRecord]
    choose: list[str]


def read_study_record(folder: Path) -> StudyRecord | None:
    path = folder / STUDY_FILE
    return parse_record(read_json(path), StudyRecord, path) if path.exists() else None
