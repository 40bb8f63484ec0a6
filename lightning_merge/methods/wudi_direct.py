from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lightning_merge.errors import UserError, require
from lightning_merge.methods.base import Merged, Size, Solver
from lightning_merge.methods.constraints import ConstraintMethod, Constraints, setup_flops
from lightning_merge.methods.linalg import divide_by_factor, factor_in_place, gram, inner
from lightning_merge.methods.task_vectors import TaskVectors


@dataclass
class WudiDirect(ConstraintMethod):
    """τ = τ₀ − G(C + λI)⁻¹, where λ is `ridge` times C's mean eigenvalue.

    The ridge does what early stopping does in `wudi`: the exact optimum makes a worse model.
    """

    ridge: float = 0.3

    def __post_init__(self) -> None:
        require(self.ridge > 0, f"wudi_direct: ridge must be above 0, not {self.ridge}.")

    def solver(self, tasks: TaskVectors) -> Solver:
        return self._solver(Constraints(tasks, self.weights_for(tasks)), tasks)

    def _damping(self, constraints: Constraints) -> Tensor:
        return self.ridge * torch.where(constraints.trace > 0, constraints.trace, 1) / constraints.width

    def _solver(self, constraints: Constraints, tasks: TaskVectors) -> Solver:
        damping = self._damping(constraints)
        if constraints.rank < constraints.width:
            root = constraints.root()
            return partial(_solve_low_rank, constraints, root, self._factor(gram(root.T), damping, tasks), damping)
        return partial(_solve, constraints, self._factor(constraints.curvature(), damping, tasks), damping)

    def vector_solver(self, constraints: Constraints, tasks: TaskVectors) -> Callable[[TaskVectors], Tensor]:
        """τ without its loss, which is quicker: τ = (λτ₀ + Σ τᵢAᵢ)(C + λI)⁻¹."""
        if constraints.rank < constraints.width:
            solve = self._solver(constraints, tasks)
            return lambda block: solve(block).vector
        damping = self._damping(constraints)
        factor = self._factor(constraints.curvature(), damping, tasks)
        return lambda block: divide_by_factor(
            constraints.add_own_pulls(constraints.start(block).mul_(damping), block), factor
        )

    def _factor(self, matrix: Tensor, damping: Tensor, tasks: TaskVectors) -> Tensor:
        matrix.diagonal().add_(damping)
        if not factor_in_place(matrix):
            raise UserError(f"The ridge {self.ridge} is too small to solve {tasks.name} in float32. Raise it.")
        return matrix

    def flops(self, size: Size) -> float:
        order = min(size.columns, size.experts * size.rows)
        return setup_flops(size) + order**3 / 3 + 2.0 * size.rows * order**2


def _loss_curve(before: Tensor, after: Tensor) -> dict[str, dict[int, float]]:
    return {"loss": dict(enumerate(torch.stack([before, after]).tolist()))}


def _solve(constraints: Constraints, factor: Tensor, damping: Tensor, block: TaskVectors) -> Merged:
    start, slope, loss = constraints.expand(block)
    step = divide_by_factor(slope, factor)
    gain = inner(slope, step) + damping * inner(step, step)
    return Merged(start.sub_(step), _loss_curve(loss, loss - gain))


def _solve_low_rank(
    constraints: Constraints, root: Tensor, factor: Tensor, damping: Tensor, block: TaskVectors
) -> Merged:
    """With C = SᵀS and G = HS, the step is H(SSᵀ + λI)⁻¹S: a system of S's height, not its width."""
    pieces = root.split([len(each.matrix) for each in constraints.each])
    factors = [pair for pair in block.factors if pair is not None]
    if len(factors) == block.experts:
        shares = [1.0] * block.experts if constraints.shares is None else list(constraints.shares)
        up = torch.cat([own_up * share for (own_up, _), share in zip(factors, shares, strict=True)], dim=1)
        down = torch.cat([own_down for _, own_down in factors])
        start = up @ down
        own = [own_up @ (own_down @ piece.T) for (own_up, own_down), piece in zip(factors, pieces, strict=True)]
        residual = up @ (down @ root.T) - torch.cat(own, dim=1)
    else:
        start = constraints.start(block)
        residual = torch.cat([(start - own) @ piece.T for own, piece in zip(block.stacked, pieces, strict=True)], dim=1)
    step = divide_by_factor(residual, factor)
    curves = _loss_curve(inner(residual, residual), damping**2 * inner(step, step))
    return Merged(start.addmm_(step, root, alpha=-1), curves)
