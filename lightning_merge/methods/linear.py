from collections.abc import Sequence
from dataclasses import dataclass

from lightning_merge.errors import require
from lightning_merge.methods.base import Merged
from lightning_merge.methods.task_vectors import TaskVectors
from lightning_merge.methods.weighted import WeightedMethod, per_expert


@dataclass
class Linear(WeightedMethod):
    """The weighted sum of the experts themselves. `normalize` makes it their mean."""

    normalize: bool = True

    by_rows = True
    allows_negative_weights = True

    def check(self, tasks: Sequence[str]) -> None:
        super().check(tasks)
        require(
            not self.normalize or per_expert(self.weights, tasks).sum() != 0,
            "linear cannot normalize weights that add up to 0.",
        )

    def merge(self, tasks: TaskVectors) -> Merged:
        total, vector = float(self.weights_for(tasks).sum()), self.weighted_sum(tasks)
        return Merged(vector.div_(total) if self.normalize else vector.add_(tasks.origin, alpha=total - 1))
