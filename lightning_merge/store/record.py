"""merge.json: what a merged model was made from, and how."""

from pathlib import Path
from typing import Any, NotRequired

from typing_extensions import TypedDict

from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.checkpoints.layout import MERGE_FILE
from lightning_merge.storage import parse_record, read_json


class InputRecord(TypedDict):
    source: str  # a Hub id, or an absolute path
    revision: str | None
    hash: str
    needs_base: NotRequired[bool]
    distance: NotRequired[float | None]  # of an expert from the base


class ConfigRecord(TypedDict):
    method: dict[str, Any]  # its name and settings
    others: str | None
    exclude: list[str]
    dtype: str | None
    own_poolers: NotRequired[bool]


class AdaptersRecord(TypedDict):
    adapters: dict[str, dict[str, Any]]  # each task's settings and size
    router: dict[str, Any]


class MergeRecord(TypedDict):
    base: InputRecord
    experts: dict[str, InputRecord]
    config: ConfigRecord
    needs: str  # the data that making it took
    stores: str  # what each task keeps beside the backbone
    versions: dict[str, str]
    diagnostics: dict[str, Any]
    residuals: NotRequired[list[str]]  # the tensors that differ from task to task
    unfinished: NotRequired[bool]  # only the first stage of a method that goes on to train
    gmerging: NotRequired[AdaptersRecord]
    alignment: NotRequired[dict[str, Any]]


def read_merge_record(folder: Path) -> MergeRecord:
    return parse_record(read_json(folder / MERGE_FILE), MergeRecord, folder / MERGE_FILE)


def describe_input(checkpoint: Checkpoint, digest: str) -> InputRecord:
    described = InputRecord(source=checkpoint.source.label, revision=checkpoint.source.revision, hash=digest)
    return {**described, "needs_base": True} if checkpoint.needs_base else described
