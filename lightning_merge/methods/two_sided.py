"""The default merge. It matches each expert along the leading input and output directions of its task vector.

A task vector is a sum of gradients, so its right singular vectors span the task's inputs, and its left ones the outputs
that its loss depends on. WUDI asks for the expert's whole output on those inputs, which several tasks cannot all have.
Asking only for the outputs that matter leaves room for all of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lightning_merge.errors import require
from lightning_merge.methods.base import Merged, Size, Solver
from lightning_merge.methods.constraints import Constraints, is_wide
from lightning_merge.methods.linalg import add_gram, conjugate_gradients, gram, mirror, reciprocal
from lightning_merge.methods.subspaces import POWER_STEPS, Rotations, leading_inputs, outputs_on, rotate_blocks
from lightning_merge.methods.task_vectors import TaskVectors
from lightning_merge.methods.wudi_direct import WudiDirect

_MOST_JOINT_RANK = 1280  # the system's size grows with its square
_FEWEST_STEPS, _MOST_STEPS = 15, 512
_BLOCKS_KEPT = 8  # a matrix in more blocks does its first stage twice, so that it is never in memory whole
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

    batched = True
    default_others = "rows"

    def __post_init__(self) -> None:
        require(min(self.ridge, self.rank, self.damping) > 0, "two_sided: ridge, rank and damping must be above 0.")

    def _rank(self, size: Size) -> int:
        return max(1, min(self.rank, _MOST_JOINT_RANK // size.experts, size.rows, size.columns))

    def _steps(self, experts: int, rank: int) -> int:
        return min(_MOST_STEPS, max(_FEWEST_STEPS, int(_FREE_FLOPS / (4 * experts**2 * rank**3))))

    def solver(self, tasks: TaskVectors) -> Solver:
        if tasks.experts == 1:
            return lambda block: Merged(block.stacked[0])
        return self._solvers([self._first_stage(tasks)])[0]

    def merge_batch(self, batch: Sequence[TaskVectors]) -> list[Merged]:
        """The large products run matrix by matrix. The many small ones, which would leave a GPU idle, run for all at once."""
        if batch[0].experts == 1:
            return super().merge_batch(batch)
        stages = list(map(self._first_stage, batch))
        groups = [stages] if len({each.bases.shape for each in stages}) == 1 else [[each] for each in stages]
        solvers = [solve for group in groups for solve in self._solvers(group)]
        return [solve(tasks) for solve, tasks in zip(solvers, batch, strict=True)]

    def _first_stage(self, tasks: TaskVectors) -> "_FirstStage":
        constraints = Constraints(tasks)
        participation = _participation(torch.stack([each.size for each in constraints.each]), tasks.generative)
        given = self.weights_for(tasks)
        constraints.weigh(given * participation)
        constraints.shares = participation * reciprocal(participation.sum())
        rank = min(self._rank(Size(tasks.experts, *tasks.shape)), max(len(each.matrix) for each in constraints.each))
        return _FirstStage(
            tasks,
            self.vector_solver(constraints, tasks),
            leading_inputs(constraints, rank),
            weights=given * participation,
            added=(1 - participation) * given.sign(),
        )

    def _solvers(self, stages: Sequence["_FirstStage"]) -> list[Solver]:
        """The change from D is Σ LᵢMᵢRᵢᵀ, so only the small cores Mᵢ are unknown."""
        input_products, output_products, kept, weights = (
            torch.stack([getattr(each, name) for each in stages])
            for name in ("input_products", "output_products", "kept", "weights")
        )
        experts, rank = kept.shape[1:3]
        own = output_products.view(-1, experts, rank, experts, rank).diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2)
        right, left = Rotations.of(own)
        left = left * weights.sqrt()[..., None, None]
        cores, losses = self._solve_cores(
            rotate_blocks(left, output_products), rotate_blocks(right, input_products), left @ (own - kept) @ right.mT
        )
        return [
            partial(stage.finish, changes, dict(enumerate(loss)))
            for stage, changes, loss in zip(stages, right.mT @ cores.mT @ left, losses.tolist(), strict=True)
        ]

    def _solve_cores(self, left_gram: Tensor, right_gram: Tensor, misses: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the cores Mᵢ, and the loss before and after adding them. `misses` holds each residual Lᵢᵀ(τᵢ − D)Rᵢ."""
        count, experts, rank, _ = misses.shape
        lefts, rights = (each.view(count, experts, rank, experts, rank) for each in (left_gram, right_gram))
        left_sizes, right_sizes = (each.diagonal(dim1=1, dim2=2) for each in (left_gram, right_gram))
        diagonal = left_sizes.view(count, experts, rank, 1) * right_sizes.view(count, experts, 1, rank)
        # An expert's own directions are orthogonal, so only its overlap with the others needs products.
        own = torch.arange(experts, device=misses.device)[:, None]
        others = (own + torch.arange(1, experts, device=misses.device)) % experts
        lefts = lefts.transpose(2, 3)[:, own, others].transpose(2, 3).flatten(3)  # i: LᵢᵀLⱼ, side by side
        rights = rights.transpose(2, 3)[:, others, own].contiguous()  # (i, j): RⱼᵀRᵢ

        def effect(scale: Tensor, cores: Tensor) -> Tensor:
            return (lefts @ (cores[:, others] @ rights).flatten(2, 3)).addcmul_(scale, cores)

        damped = diagonal + self.damping
        cores = conjugate_gradients(partial(effect, damped), misses, damped, self._steps(experts, rank))
        gained = effect(diagonal, cores)
        after = (misses - gained).square() + self.damping * cores * gained
        return cores, torch.stack([misses.square().flatten(1).sum(1), after.flatten(1).sum(1)], dim=1)

    def flops(self, size: Size) -> float:
        experts, rows, columns = size
        rank = self._rank(size)
        joint = experts * rank
        directions = 2.0 * POWER_STEPS * joint * columns * (rows if is_wide(rows, columns) else columns)
        cores = 4.0 * joint**2 * rank * (self._steps(experts, rank) + 2)
        return super().flops(size) + directions + 6.0 * joint * rows * columns + joint**2 * (rows + columns) + cores

    def values_held(self, size: Size, block_rows: int) -> int:
        joint, columns = size.experts * self._rank(size), size.columns
        kept_rows = size.rows if size.rows <= _BLOCKS_KEPT * block_rows else block_rows
        return super().values_held(size, block_rows) + kept_rows * (columns + joint) + joint * (columns + 8 * joint)


class _FirstStage:
    """One matrix's D, and the sums over its rows that the cores' system needs. See `subspaces` for Bᵢ and Oᵢ."""

    def __init__(
        self,
        tasks: TaskVectors,
        one_sided: Callable[[TaskVectors], Tensor],
        bases: Tensor,
        weights: Tensor,
        added: Tensor,
    ) -> None:
        experts, rank, _ = bases.shape
        keeps_blocks = tasks.shape[0] <= _BLOCKS_KEPT * tasks.block_rows
        self.bases, self.weights, self._added, self._first_row = bases, weights, added, tasks.first_row
        self.input_products = gram(bases.flatten(0, 1).T)  # BᵢBⱼᵀ
        self.output_products = torch.zeros_like(self.input_products)  # OᵢOⱼᵀ
        self.kept = bases.new_zeros(experts, rank, rank)  # OᵢDBᵢᵀ: how much of its outputs D gives each expert
        self._blocks: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        for block in tasks.blocks():
            start, outputs = one_sided(block), outputs_on(block, bases)
            add_gram(self.output_products, outputs.flatten(0, 1).T)
            self.kept.baddbmm_(outputs, (bases.flatten(0, 1) @ start.T).view(outputs.shape).mT)
            if keeps_blocks:
                self._blocks[block.first_row, block.shape[0]] = start, outputs
        mirror(self.output_products)
        self._one_sided = None if keeps_blocks else one_sided  # it holds the constraints, which are large

    def finish(self, changes: Tensor, losses: dict[int, float], block: TaskVectors) -> Merged:
        """D + Σ (changesᵢ·Oᵢ)ᵀBᵢ, for one block of rows."""
        if self._one_sided is None:
            start, outputs = self._blocks[block.first_row, block.shape[0]]
        else:
            start, outputs = self._one_sided(block), outputs_on(block, self.bases)
        vector = start.addmm((changes @ outputs).flatten(0, 1).T, self.bases.flatten(0, 1))
        if block.generative:
            vector += torch.tensordot(self._added, block.stacked, 1)
        return Merged(vector, {"loss": losses} if block.first_row == self._first_row else {})


def _participation(sizes: Tensor, generative: bool) -> Tensor:
    """How fully each expert takes part in the solve, from 0 to 1, given its ‖τᵢ‖². One that did not move takes no part.

    Under a shared language-model head, a light fine-tune would have the solve undo half of a heavy one, such as chat
    training, on all the inputs that they share. So one that moved far less than the largest is added instead.
    """
    if not generative:
        return (sizes > 0).float()
    return (sizes * reciprocal(sizes.max()) / _FULL_PARTICIPATION**2).clamp(max=1).square()
