"""The default merge. It matches each expert along the leading input and output directions of its task vector.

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
from lightning_merge.methods.linalg import add_gram, conjugate_gradients, eigenpairs, gram, inner, mirror, reciprocal
from lightning_merge.methods.task_vectors import TaskVectors
from lightning_merge.methods.wudi_direct import WudiDirect

_MOST_JOINT_RANK = 1280  # the system's size grows with its square
_POWER_STEPS = 2
_STEPS = 15
_FULL_PARTICIPATION = 0.5  # of the largest task vector's norm
_FREE_FLOPS = 1e9  # a small system gets as many steps as this pays for


@dataclass
class TwoSided(WudiDirect):
    """From D, `wudi_direct`'s solution with its ridge toward the mean of the experts that moved, minimises

        Σᵢ ‖Lᵢᵀ(τ − τᵢ)Rᵢ‖² + `damping`·‖τ − D‖²,

    where Lᵢ and Rᵢ are τᵢ's leading `rank` singular vectors, each scaled by √(σ / σ₁).
    """

    rank: int = 128
    damping: float = 0.002

    default_others = "rows"

    def __post_init__(self) -> None:
        require(min(self.ridge, self.rank, self.damping) > 0, "two_sided: ridge, rank and damping must be above 0.")

    def _rank(self, size: Size) -> int:
        return max(1, min(self.rank, _MOST_JOINT_RANK // size.experts, size.rows, size.columns))

    def solver(self, tasks: TaskVectors) -> Solver:
        """The change from D is Σ LᵢMᵢRᵢᵀ, so only the small cores Mᵢ are unknown. Their system is a sum over rows."""
        if tasks.experts == 1:
            return lambda block: Merged(block.stacked[0])
        constraints = Constraints(tasks)
        participation = _participation(torch.stack([each.size for each in constraints.each]), tasks.generative)
        weights = self.weights_for(tasks) * participation
        constraints.weigh(weights)
        constraints.shares = participation * reciprocal(participation.sum())
        rank = min(self._rank(Size(tasks.experts, *tasks.shape)), max(len(each.matrix) for each in constraints.each))
        right = torch.zeros(tasks.experts, rank, tasks.shape[1], device=tasks.device)  # Rᵢᵀ
        to_left = right.new_zeros(tasks.experts, rank, 1)  # turns (τᵢRᵢ)ᵀ into Lᵢᵀ
        for expert, each in enumerate(constraints.each):
            values, vectors = _leading_inputs(each, rank)
            right[expert, : len(values)] = vectors * (values / values[:1]).sqrt()[:, None]
            to_left[expert, : len(values), 0] = weights[expert].sqrt() / values
        one_sided = self.solver_for(constraints, tasks)

        def first_stage(block: TaskVectors) -> tuple[Tensor, Tensor]:
            return one_sided(block).vector, _outputs(block, right)

        left_gram = right.new_zeros(tasks.experts * rank, tasks.experts * rank)
        misses = right.new_zeros(tasks.experts, rank, rank)
        for block in tasks.blocks():
            start, outputs = last = first_stage(block)
            left = outputs.mT * to_left
            add_gram(left_gram, left.flatten(0, 1).T)
            misses.baddbmm_(left, outputs - (right @ start.T).mT)
        cores, losses = self._solve_cores(mirror(left_gram), gram(right.flatten(0, 1).T), misses)

        def solve(block: TaskVectors) -> Merged:
            # A matrix in several blocks does its first stage again, so that it is never in memory whole.
            start, outputs = last if block.shape == tasks.shape else first_stage(block)
            vector = start.addmm((cores.mT @ (outputs.mT * to_left)).flatten(0, 1).T, right.flatten(0, 1))
            if tasks.generative:
                vector += torch.tensordot((1 - participation) * self.weights_for(tasks).sign(), block.stacked, 1)
            return Merged(vector, {"loss": losses} if block.first_row == tasks.first_row else {})

        return solve

    def _solve_cores(self, left_gram: Tensor, right_gram: Tensor, misses: Tensor) -> tuple[Tensor, dict[int, float]]:
        """Returns the cores Mᵢ, and the loss before and after adding them. `misses` holds each residual Lᵢᵀ(τᵢ − D)Rᵢ."""
        experts, rank, _ = misses.shape
        lefts = left_gram.view(experts, rank, experts, rank).permute(0, 2, 1, 3).contiguous()  # (i, j): LᵢᵀLⱼ
        rights = right_gram.view(experts, rank, experts, rank).permute(2, 0, 1, 3).contiguous()  # (i, j): RⱼᵀRᵢ
        diagonal = left_gram.diagonal().view(experts, rank, 1) * right_gram.diagonal().view(experts, 1, rank)

        def effect(cores: Tensor) -> Tensor:
            return (lefts @ cores @ rights).sum(1)

        steps = max(_STEPS, int(_FREE_FLOPS / (4 * experts**2 * rank**3)))
        cores = conjugate_gradients(
            lambda each: effect(each).add_(each, alpha=self.damping), misses, diagonal + self.damping, steps
        )
        gained = effect(cores)
        loss = (misses - gained).square().sum() + self.damping * inner(cores, gained)
        return cores, {0: float(inner(misses, misses)), 1: float(loss)}

    def flops(self, size: Size) -> float:
        experts, rows, columns = size
        joint = experts * self._rank(size)
        subspaces = joint * columns * (2.0 * (_POWER_STEPS + 1) * min(columns, 2 * rows) + 6 * rows)
        return super().flops(size) + subspaces + joint**2 * (rows + columns + 4.0 * _STEPS * self._rank(size))

    def values_held(self, size: Size, block_rows: int) -> int:
        joint, columns = size.experts * self._rank(size), size.columns
        return (
            super().values_held(size, block_rows)
            + 2 * block_rows * columns
            + joint * (columns + 4 * block_rows + 6 * joint)
        )


def _participation(sizes: Tensor, generative: bool) -> Tensor:
    """How fully each expert takes part in the solve, from 0 to 1, given its ‖τᵢ‖². One that did not move takes no part.

    Under a shared language-model head, a light fine-tune would have the solve undo half of a heavy one, such as chat
    training, on all the inputs that they share. So one that moved far less than the largest is added instead.
    """
    if not generative:
        return (sizes > 0).float()
    return (sizes * reciprocal(sizes.max()) / _FULL_PARTICIPATION**2).clamp(max=1).square()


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
    """τᵢRᵢ for each expert."""
    return torch.stack(
        [
            pair[0] @ (pair[1] @ own.T) if pair else block.stacked[expert] @ own.T
            for expert, (pair, own) in enumerate(zip(block.factors, right, strict=True))
        ]
    )
