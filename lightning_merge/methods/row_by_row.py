from dataclasses import dataclass

import torch

from lightning_merge.methods.base import Merged
from lightning_merge.methods.linalg import reciprocal
from lightning_merge.methods.task_vectors import TaskVectors
from lightning_merge.methods.weighted import WeightedMethod


@dataclass
class RowByRow(WeightedMethod):
    """Each row's mean over the experts, weighted by the square of how far each moved it, times their agreement.

    The agreement is ‖mean‖² over the weighted mean of ‖row‖². It is 1 for a row that one expert moved, or that all moved
    alike, and near 0 for one that they pull apart. Weight decay, which shrinks every row a little, hardly counts.
    Each entry of a vector is a row.
    """

    by_rows = True

    def merge(self, tasks: TaskVectors) -> Merged:
        squares = torch.linalg.vector_norm(tasks.stacked, dim=2, keepdim=True).square_()
        shares = squares * self.weights_for(tasks).abs()[:, None, None]
        shares *= reciprocal(shares.sum(0))
        mean = (tasks.stacked * shares).sum(0)
        agreement = mean.square().sum(1, keepdim=True) * reciprocal((shares * squares).sum(0))
        return Merged(mean.mul_(agreement))
