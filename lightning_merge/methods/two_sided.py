"""A merge that constrains both what each task sends into a layer and what it reads from it.

A task vector is a sum of gradients, so its right singular vectors span the task's inputs, and its left ones the outputs
that its loss depends on. WUDI asks for the expert's whole output on those inputs, which several tasks cannot all have.
Asking only for the outputs that matter leaves room for all of them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_merge.errors import require
from lightning_merge.methods.base import Merged, Size, Solver
from lightning_merge.methods.constraints import Constraint, Constraints
from lightning_merge.methods.linalg import conjugate_gradients, eigenpairs, gram
from lightning_merge.methods.task_vectors import TaskVectors
from lightning_merge.methods.wudi_direct import WudiDirect

_MOST_JOINT_RANK = 1280  # the system's size grows with its square
_POWER_STEPS = 2
_STEPS = 15
_FREE_FLOPS = 1e9  # a small system gets as many steps as this pays for


@dataclass
class TwoSided(WudiDirect):
    """From D, `wudi_direct`'s solution with its ridge toward the mean, minimises

        Σᵢ ‖Lᵢᵀ(τ − τᵢ)Rᵢ‖² + `damping`·‖τ − D‖²,

    where Lᵢ and Rᵢ are τᵢ's leading `rank` singular vectors, each scaled by √(σ / σ₁).
    """

    rank: int = 128
    damping: float = 0.002

    def __post_init__(self) -> None:
        require(min(self.ridge, self.rank, self.damping) > 0, "two_sided: ridge, rank and damping must be above 0.")

    def _rank(self, size: Size) -> int:
        return max(1, min(self.rank, _MOST_JOINT_RANK // size.experts, size.rows, size.columns))

    def solver(self, tasks: TaskVectors) -> Solver:
        weights = self.weights_for(tasks)
        constraints = Constraints(tasks, weights, start_share=1 / tasks.experts)
        rank = min(self._rank(Size(tasks.experts, *tasks.shape)), max(len(each.matrix) for each in constraints.each))
        right = torch.zeros(tasks.experts, rank, tasks.shape[1], device=tasks.device)
        values = right.new_zeros(tasks.experts, rank)
        for expert, each in enumerate(constraints.each):
            found, vectors = _leading_inputs(each, rank)
            values[expert, : len(found)], right[expert, : len(found)] = found, vectors
        solve = self.solver_for(constraints, tasks)
        merged, left = right.new_empty(tasks.shape), right.new_empty(tasks.experts, tasks.shape[0], rank)
        loss = {0: 0.0, 1: 0.0}
        for block in tasks.blocks():
            rows, first = _rows_of(block, tasks), solve(block)
            merged[rows], left[:, rows] = first.vector, _outputs(block, right)
            loss = {step: value + first.curves["loss"][step] for step, value in loss.items()}
        del solve, constraints
        self._correct(merged, left, right, values, weights)
        return lambda block: Merged(
            merged[_rows_of(block, tasks)], {"loss": loss} if block.first_row == tasks.first_row else {}
        )

    def _correct(self, merged: Tensor, left: Tensor, right: Tensor, values: Tensor, weights: Tensor) -> None:
        """The change is Σ LᵢMᵢRᵢᵀ, so only the small Mᵢ are unknown. `left` comes as UΣ, and `right` as Vᵀ."""
        experts, rank = values.shape
        kept = values > 0
        stress = torch.where(kept, values / values[:, :1], 0).sqrt()
        misses = left - (merged @ right.flatten(0, 1).T).unflatten(1, (experts, rank)).transpose(0, 1)
        left = left.mT * (torch.where(kept, stress / values, 0) * weights[:, None].sqrt())[:, :, None]
        right = right * stress[:, :, None]
        target = left @ misses * stress[:, None]
        if not target.any():
            return
        # (i, j) holds LᵢᵀLⱼ and RⱼᵀRᵢ.
        outer, inner = (
            gram(side.flatten(0, 1).T).view(experts, rank, experts, rank).transpose(1, 2).contiguous()
            for side in (left, right)
        )
        inner = inner.transpose(0, 1).contiguous()
        diagonal = left.square().sum(2)[:, :, None] * stress.square()[:, None] + self.damping
        steps = max(_STEPS, int(_FREE_FLOPS / (4 * experts**2 * rank**3)))
        cores = conjugate_gradients(
            lambda cores: (outer @ cores @ inner).sum(1).add_(cores, alpha=self.damping), target, diagonal, steps
        )
        merged.addmm_((cores.mT @ left).flatten(0, 1).T, right.flatten(0, 1))

    def flops(self, size: Size) -> float:
        experts, rows, columns = size
        joint = experts * self._rank(size)
        subspaces = joint * columns * (2.0 * (_POWER_STEPS + 1) * min(columns, 2 * rows) + 6 * rows)
        return super().flops(size) + subspaces + joint**2 * (rows + columns + 4.0 * _STEPS * self._rank(size))

    def values_held(self, size: Size, block_rows: int) -> int:
        experts, rows, columns = size
        joint = experts * self._rank(size)
        return super().values_held(size, block_rows) + rows * columns + joint * (2 * columns + 4 * rows + 4 * joint)


def _rows_of(block: TaskVectors, tasks: TaskVectors) -> slice:
    start = block.first_row - tasks.first_row
    return slice(start, start + block.shape[0])


def _leading_inputs(constraint: Constraint, rank: int) -> tuple[Tensor, Tensor]:
    """σ and Vᵀ by subspace iteration on τᵀτ: exact if τ has no higher rank, and else close where σ is large."""
    matrix = constraint.matrix

    def times_gram(rows: Tensor) -> Tensor:
        return rows @ matrix.T @ matrix if constraint.is_root else rows @ matrix

    if constraint.is_root and len(matrix) <= rank:
        basis = torch.linalg.qr(matrix.T).Q.T
    else:
        basis = torch.randn(rank, matrix.shape[1], generator=torch.Generator().manual_seed(0)).to(matrix.device)
        for _ in range(_POWER_STEPS):
            basis = torch.linalg.qr(times_gram(basis).T).Q.T
    squares, rotation = eigenpairs(times_gram(basis) @ basis.T)
    return squares.sqrt(), rotation.T @ basis


def _outputs(block: TaskVectors, right: Tensor) -> Tensor:
    """τᵢVᵢ for each expert."""
    return torch.stack(
        [
            pair[0] @ (pair[1] @ own.T) if pair else block.stacked[expert] @ own.T
            for expert, (pair, own) in enumerate(zip(block.factors, right, strict=True))
        ]
    )
