from dataclasses import dataclass

import torch

from lightning_merge.errors import require
from lightning_merge.methods.base import Merged, Size
from lightning_merge.methods.every_matrix import EveryMatrixMethod
from lightning_merge.methods.linalg import gram, leading_triplets, reciprocal
from lightning_merge.methods.task_vectors import TaskVectors

_LARGEST_REFINEMENT = 2.0  # in sums of the task vectors' norms


@dataclass
class Ace(EveryMatrixMethod):
    """Regression with each task's input covariance estimated from its centred task vector (arXiv 2603.02945).

    `epsilon` is absolute, and 2e-4 is the paper's value for RoBERTa-base. When the experts' norms differ by more than
    `heterogeneity`, covariances are normalised and the leading `rank_share` of the spectrum is refined.
    """

    epsilon: float = 2e-4
    heterogeneity: float = 0.3
    rank_share: float = 0.3

    def __post_init__(self) -> None:
        require(self.epsilon > 0, f"ace: epsilon must be above 0, not {self.epsilon}.")
        require(0 <= self.rank_share <= 1, f"ace: rank_share must be from 0 to 1, not {self.rank_share}.")

    def merge(self, tasks: TaskVectors) -> Merged:
        moved = [vector for vector in tasks.stacked if (vector != vector[0]).any()]
        rows, width = tasks.shape
        target, refinement = (torch.zeros(tasks.shape, device=tasks.device) for _ in range(2))
        if not moved:
            return Merged(target)
        norms = torch.stack([vector.square().sum() for vector in moved])
        uneven = len(moved) > 1 and bool(norms.log().var() > self.heterogeneity * norms.log().mean().square())
        total, ridge = target.new_zeros(width, width), target.new_zeros(())
        for vector in moved:
            centred = vector - vector.mean(0)
            covariance = gram(centred)
            weight = reciprocal(covariance.diagonal().sum()) if uneven else target.new_ones(())
            total += covariance.mul_(weight)
            ridge += self.epsilon * weight
            target.addmm_(centred, covariance).addcmul_(centred, self.epsilon * weight)
            if uneven:
                refinement.addmm_(vector, covariance)
        shared = total.mean(0) / (norms.mean() if uneven else 1)
        total.diagonal().add_(ridge)
        merged = torch.linalg.solve(total + shared, target, left=False)
        count = int(self.rank_share * min(rows, width))
        if uneven and count:
            left, values, right = leading_triplets(
                merged + refinement - torch.stack(moved).sum(0) @ total / len(moved), count
            )
            # The ridge of an expert that barely moved can dwarf every task vector. Then the refinement is only that ridge.
            if values.mean() * len(values) ** 0.5 <= _LARGEST_REFINEMENT * norms.sqrt().sum():
                merged = merged + values.mean() * left @ right
        return Merged(merged)

    def flops(self, size: Size) -> float:
        return (3.0 * size.experts + 2) * size.rows * size.columns**2 + size.columns**3

    def values_held(self, size: Size, block_rows: int) -> int:
        return (size.experts + 6) * size.rows * size.columns + 4 * size.columns**2
