"""Decides which task each head is scored on, and reads that task's rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from lightning_merge.errors import require, unknown
from lightning_merge.reporting import note
from lightning_merge.tasks.catalog import BUILT_IN, find_built_in, labelled_rows, score
from lightning_merge.tasks.rows import Rows, Split
from lightning_merge.tasks.task import Score, Task

NOTHING_TO_SCORE = "No task can be scored. Say which built-in task a head is, as in --tasks NAME=stsb."


@dataclass(frozen=True)
class EvaluationSet:
    """The labelled rows that one head is scored on."""

    task: Task
    order: list[int]  # for each of the task's outputs, its place among the head's
    rows: Rows

    def score(self, outputs: Tensor, rows: Tensor | None = None) -> Score:
        """On all rows that have outputs, or on those among `rows`, which may repeat."""
        rows = torch.arange(len(outputs)) if rows is None else rows
        usable = rows[~outputs[rows, 0].isnan()]
        return score(self.task, outputs[usable][:, self.order], self.rows.targets[usable])


def read_evaluation_sets(
    heads: Mapping[str, Task | None],
    root: Path | None,
    split: Split,
    most: int | None,
    tasks: Mapping[str, str],
    classes: Mapping[str, str],
    files: Mapping[str, str],
) -> dict[str, EvaluationSet]:
    """The last three are evaluate's options. A head that is no classifier or regressor is None."""
    sets = {}
    for name, head in heads.items():
        require(head or name not in (*tasks, *files), f"Task '{name}' is not a classifier or regressor of whole texts.")
        task = head and _task_of_head(name, head, tasks.get(name), root)
        if head is None or task is None:
            require(
                name not in files, f"'{name}' does not say which columns it reads. Map it with --tasks {name}=TASK."
            )
            reason = f"say which task it is with --tasks {name}=TASK" if head else "it is no classifier"
            note(f"Skipping '{name}': {reason}.")
            continue
        order = task.order_in(replace(head, name=name), classes[name].split(",") if name in classes else None)
        sets[name] = EvaluationSet(task, order, labelled_rows(task, files.get(name), root, split).first(most))
    return sets


def _task_of_head(name: str, head: Task, chosen: str | None, root: Path | None) -> Task | None:
    """The `chosen` built-in task, or else the head's own, or else the built-in task of its name."""
    if chosen is None and (head.dataset or head.files):
        return head
    known = find_built_in(chosen or name)
    if known is None:
        if chosen is not None:
            raise unknown("task in --tasks:", chosen, BUILT_IN)
        return None
    task = replace(known.task(root), max_length=head.max_length, mean=head.mean, spread=head.spread)
    require(
        (head.modality, head.outputs) == (task.modality, task.outputs),
        f"'{name}' has {head.outputs} outputs for {head.modality.name}, and {task.name} needs {task.outputs} for "
        f"{task.modality.name}. Map it to its own task with --tasks {name}=TASK.",
    )
    return task
