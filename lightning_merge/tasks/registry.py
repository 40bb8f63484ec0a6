"""Finds kinds and modalities by the names that records and configs give them."""

from dataclasses import fields
from typing import Any

from lightning_merge.checkpoints.task_record import TaskRecord
from lightning_merge.errors import UserError, unknown
from lightning_merge.tasks import kinds  # noqa: F401  (fills KINDS)
from lightning_merge.tasks.modality import Modality
from lightning_merge.tasks.molecules.modality import MOLECULES
from lightning_merge.tasks.task import KINDS, Task
from lightning_merge.tasks.text.modality import TEXT

MODALITIES: dict[str, Modality] = {each.name: each for each in (TEXT, MOLECULES)}

_REQUIRED_KEYS = ("name", "modality", "inputs", "labels", "objective", "metric")


def task_kind(objective: str) -> type[Task]:
    """The class of a kind that can be trained."""
    trainable = {name: kind for name, kind in KINDS.items() if kind.head}
    if objective not in trainable:
        raise unknown("objective", objective, trainable)
    return trainable[objective]


def task_from_record(record: TaskRecord, origin: object) -> Task:
    for key in (key for key in _REQUIRED_KEYS if key not in record):
        raise UserError(f"The task.json of {origin} is incomplete: it has no {key}. Restore or delete it.")
    if record["modality"] not in MODALITIES:
        raise unknown(f"modality in the task.json of {origin}:", record["modality"], MODALITIES)
    kind = task_kind(record["objective"])
    stored: dict[str, Any] = {key: tuple(value) if isinstance(value, list) else value for key, value in record.items()}
    stored["modality"] = MODALITIES[record["modality"]]
    return kind(**{each.name: stored[each.name] for each in fields(kind) if each.name in stored})
