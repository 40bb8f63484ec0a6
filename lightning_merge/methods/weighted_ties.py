from dataclasses import dataclass, field

from lightning_merge.methods.breadcrumbs import magnitude_band
from lightning_merge.methods.sparse import Mask, SparseMethod
from lightning_merge.methods.task_vectors import TaskVectors


@dataclass
class WeightedTies(SparseMethod):
    """TIES as mergekit computes it: it trims each tensor, and the weights vote on the signs and divide the sum."""

    normalize: bool = field(default=True, kw_only=True)

    elects_signs = True

    def mask(self, tasks: TaskVectors) -> Mask:
        return magnitude_band(tasks, self.densities(tasks.names), [0.0] * tasks.experts)
