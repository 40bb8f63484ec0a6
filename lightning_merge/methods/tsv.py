from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_merge.methods.base import Merged, Size
from lightning_merge.methods.every_matrix import EveryMatrixMethod
from lightning_merge.methods.linalg import leading_triplets, svd
from lightning_merge.methods.task_vectors import TaskVectors


@dataclass
class Tsv(EveryMatrixMethod):
    """Each expert's leading singular triplets, made orthogonal to the others' (Gargiulo et al., 2025)."""

    scale: float = 1.0

    def merge(self, tasks: TaskVectors) -> Merged:
        moved = [vector for vector in tasks.stacked if vector.any()]
        if not moved:
            return Merged(torch.zeros_like(tasks.stacked[0]))
        count = max(1, min(tasks.shape) // len(moved))
        lefts, values, rights = zip(*(leading_triplets(vector, count) for vector in moved), strict=True)
        return Merged((_polar(torch.cat(lefts, dim=1)) * (self.scale * torch.cat(values))) @ _polar(torch.cat(rights)))

    def flops(self, size: Size) -> float:
        return (2 + size.experts / 3) * size.svd_flops


def _polar(matrix: Tensor) -> Tensor:
    left, _, right = svd(matrix)
    return left @ right
