from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_merge.errors import require
from lightning_merge.methods.base import Merged, MergeMethod, Solver
from lightning_merge.methods.selection import find_cuts
from lightning_merge.methods.sparse import elected_sum
from lightning_merge.methods.task_vectors import TaskVectors

_NEGLIGIBLE = 1e-6  # mergekit's floor, under which all experts count alike


@dataclass
class Sce(MergeMethod):
    """Select, calculate, erase (Wan et al., 2024).

    It keeps the share `select_topk` of the entries on which the experts differ most, weighs each expert by its mean square
    there, and averages the entries that have the elected sign.
    """

    select_topk: float = 1.0

    by_rows = True

    def __post_init__(self) -> None:
        require(0 <= self.select_topk <= 1, f"sce: select_topk must be from 0 to 1, not {self.select_topk}.")

    def solver(self, tasks: TaskVectors) -> Solver:
        cut = None
        if self.select_topk < 1:
            differing = sum(int(_variance(block).count_nonzero()) for block in tasks.blocks())
            [cut] = find_cuts(tasks, _variance, [(0, int(differing * self.select_topk))])

        def selected(block: TaskVectors) -> Tensor:
            return block.stacked if cut is None else block.stacked * cut.keeps(_variance(block), block)

        squares = torch.stack([selected(block).square().sum(2).sum(1) for block in tasks.blocks()]).sum(0)
        is_negligible = squares.sum() < _NEGLIGIBLE * tasks.shape[0] * tasks.shape[1]
        weights = torch.full_like(squares, 1 / tasks.experts) if is_negligible else squares / squares.sum()

        def solve(block: TaskVectors) -> Merged:
            vectors = selected(block)
            total, shares = elected_sum(vectors, vectors.sum(0), weights)
            return Merged(total.div_(shares.clamp_(min=_NEGLIGIBLE)))

        return solve

    def merge(self, tasks: TaskVectors) -> Merged:
        return self.solver(tasks)(tasks)


def _variance(block: TaskVectors) -> Tensor:
    return (
        (block.stacked - block.stacked.mean(0)).square_().mean(0, keepdim=True)
    )  # torch's var is slow along a first axis
