from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_merge.methods.by_angles import AngleMethod, lengths
from lightning_merge.methods.task_vectors import TaskVectors
from lightning_merge.methods.weighted import WeightedMethod


@dataclass
class MultiSlerp(WeightedMethod, AngleMethod):
    """The weighted mean of the experts' directions, at the weighted mean of their lengths: of their task vectors if `relative`."""

    relative: bool = True
    normalize: bool = True
    epsilon: float = 1e-8

    allows_negative_weights = True

    def coefficients(self, products: Tensor, tasks: TaskVectors) -> Tensor:
        products, weights = products[:, 1:, 1:], self.weights_for(tasks).cpu().double()
        weights = weights / weights.sum() if self.normalize else weights
        directions = weights / (lengths(products) + self.epsilon)
        size = lengths(directions[:, None] @ products @ directions[:, :, None])
        shares = directions / size * (lengths(products) @ weights)[:, None]
        return pad(torch.where(size > self.epsilon, shares, weights), (1, 0))  # opposite directions have no mean
