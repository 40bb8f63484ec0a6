"""Where a task's rows come from."""

import hashlib
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar, get_args

from torch import Tensor

from lightning_merge.errors import require
from lightning_merge.tables.table import Table
from lightning_merge.tasks.modality import Modality
from lightning_merge.tasks.rows import Rows, Split
from lightning_merge.tasks.task import Score, Task

_OPTION = {"train": "--train", "selection": "--validation", "test": "--test"}


def file_hash(path: Path) -> str:
    with path.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()


class Dataset:
    """The user's own tables, which the task names. `root` is the folder of the built-in data sets, if there is one."""

    def table(self, task: Task, path: str | Path) -> Table:
        """A file with the task's input and label columns."""
        return Table(path, [*task.inputs, *task.labels])

    def read(self, task: Task, path: str | Path) -> Rows:
        return task.read_rows(self.table(task, path))

    def file(self, task: Task, split: Split, root: Path | None) -> Path:
        """The file that the expert was given for a split. It must not have changed: the split would change with it."""
        path = Path(task.files[split]["path"])
        fix = f"Give the rows to use with --files {task.name}=FILE."
        require(path.is_file(), f"Task '{task.name}' was trained with {_OPTION[split]} {path}, which is gone. {fix}")
        require(
            file_hash(path) == task.files[split]["sha256"], f"{path} has changed since '{task.name}' was trained. {fix}"
        )
        return path

    def held_out(self, task: Task) -> list[Split]:
        """The splits that have no file of their own, and are taken out of the training file."""
        return [split for split in get_args(Split)[1:] if split not in task.files]

    def training_rows(self, task: Task, root: Path | None) -> Rows:
        return self.read(task, self.file(task, "train", root))

    def split_training_file(self, task: Task, root: Path | None) -> dict[Split, Rows]:
        return task.split(self.training_rows(task, root), self.held_out(task))

    def score(self, task: Task, outputs: Tensor, targets: Tensor) -> Score:
        return task.score(outputs, targets)


class BuiltIn(Dataset, ABC):
    """A public data set, found under `root` or downloaded."""

    modality: ClassVar[Modality]
    name: str

    @abstractmethod
    def task(self, root: Path | None) -> Task: ...

    @abstractmethod
    def files(self, root: Path | None) -> list[Path]: ...
