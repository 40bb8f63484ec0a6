from collections.abc import Sequence
from dataclasses import dataclass

from lightning_merge.errors import require
from lightning_merge.methods.base import Merged, MergeMethod
from lightning_merge.methods.task_vectors import TaskVectors


@dataclass
class Passthrough(MergeMethod):
    """The one expert, times `scale`. A recipe's slices use it to stack layers."""

    scale: float = 1.0

    by_rows = True

    def check(self, tasks: Sequence[str]) -> None:
        require(len(tasks) == 1, f"passthrough takes one model for each layer, not {len(tasks)}.")

    def merge(self, tasks: TaskVectors) -> Merged:
        return Merged((tasks.stacked[0] * self.scale).add_(tasks.origin, alpha=self.scale - 1))
