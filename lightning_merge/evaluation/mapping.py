"""Which task a head is scored on, and which of its outputs means which class."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lightning_merge.errors import UserError, require, unknown, warn
from lightning_merge.tables.labels import class_key
from lightning_merge.tasks.catalog import BUILT_IN, built_in_name, built_in_task
from lightning_merge.tasks.task import Task


def map_head(
    name: str, head: Task, target: str | None, classes: Sequence[str] | None, root: Path | None
) -> tuple[Task, list[int]] | None:
    """The task, and for each of its outputs the head's. None if nothing says what the head was trained on."""
    if target is None and (head.dataset or head.files):
        task = head
    elif (known := built_in_name(target or name)) is not None:
        task = replace(built_in_task(known, root), max_length=head.max_length, mean=head.mean, spread=head.spread)
    elif target is None:
        return None
    else:
        raise unknown("task in --tasks:", target, BUILT_IN)
    require(
        (head.modality, head.outputs) == (task.modality, task.outputs),
        f"'{name}' has {head.outputs} outputs for {head.modality}, and {task.name} needs {task.outputs} for "
        f"{task.modality}. Map it to its own task with --tasks {name}=TASK.",
    )
    in_order = list(range(task.outputs))
    if task.objective != "classes":
        return task, in_order
    have, wanted = ([class_key(each) for each in names] for names in (classes or head.classes, task.classes))
    if sorted(have) == sorted(wanted):
        return task, [have.index(each) for each in wanted]
    fix = f"Give its outputs' order with --classes {name}={','.join(task.classes)}, rearranged as needed."
    if classes is None and all(each in (f"label{index}", str(index)) for index, each in enumerate(have)):
        warn(f"'{name}' does not name its classes, so they are taken in {task.name}'s order. {fix}")
        return task, in_order
    raise UserError(
        f"The classes of '{name}' ({', '.join(classes or head.classes)}) are not those of {task.name}. {fix}"
    )
