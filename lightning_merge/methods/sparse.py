"""What TIES, DARE, DELLA and Breadcrumbs share, as mergekit defines them: thin each task vector, and then add them up."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from lightning_merge.errors import require
from lightning_merge.methods.base import Merged, Size, Solver
from lightning_merge.methods.task_vectors import TaskVectors
from lightning_merge.methods.weighted import PerExpert, WeightedMethod, per_expert

Mask = Callable[[TaskVectors], Tensor]  # of a block: the entries that each expert keeps


def each_expert(given: float | PerExpert, tasks: Sequence[str], what: str) -> list[float]:
    """One value for all experts, or one for each. In double precision, since a share becomes a count."""
    if isinstance(given, int | float):
        return [given] * len(tasks)
    per_expert(given, tasks, what)  # refuses a wrong length or name
    return [given.get(name, 1.0) for name in tasks] if isinstance(given, dict) else given


def elected_sum(vectors: Tensor, votes: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted sum of the entries whose weighted sign is that of `votes`, and the sum of their weights."""
    sign = votes.ge(0).to(vectors.dtype).mul_(2).sub_(1)
    total, shares = torch.zeros_like(votes), torch.zeros_like(votes)
    for vector, weight in zip(vectors, weights.tolist(), strict=True):
        agreeing = (vector * sign).mul_(weight).clamp_(min=0)
        total += agreeing
        shares.add_(agreeing.sign_(), alpha=weight)
    return total.mul_(sign), shares


@dataclass
class SparseMethod(WeightedMethod):
    """`density` is the share of each tensor that an expert keeps. `rescale` restores the sum of its magnitudes.

    `normalize` divides by the weights that took part, and `scale` multiplies the result.
    """

    density: float | PerExpert = field(default=0.5, kw_only=True)
    scale: float = field(default=1.0, kw_only=True)
    normalize: bool = field(default=False, kw_only=True)
    rescale: bool = field(default=False, kw_only=True)

    elects_signs: ClassVar[bool] = False
    by_rows = True
    allows_negative_weights = True

    def check(self, tasks: Sequence[str]) -> None:
        super().check(tasks)
        require(
            all(0 <= each <= 1 for each in self.densities(tasks)), f"density must be from 0 to 1, not {self.density}."
        )

    def densities(self, tasks: Sequence[str]) -> list[float]:
        return each_expert(self.density, tasks, "density")

    @abstractmethod
    def mask(self, tasks: TaskVectors) -> Mask: ...

    def solver(self, tasks: TaskVectors) -> Solver:
        mask, weights = self.mask(tasks), self.weights_for(tasks)
        whole = tasks.stacked * mask(tasks) if tasks.block_rows >= tasks.shape[0] else None

        def thinned(block: TaskVectors) -> Tensor:
            return block.stacked * mask(block) if whole is None else whole

        factors = torch.ones_like(weights)
        if self.rescale:
            sizes = (
                torch.stack([each.abs().sum(2).sum(1) for each in (block.stacked, thinned(block))])
                for block in tasks.blocks()
            )
            before, after = torch.stack(list(sizes)).sum(0)
            factors = torch.where(after > 0, before / after, 1)
        return lambda block: Merged(self._combine(thinned(block), weights, factors).mul_(self.scale))

    def _combine(self, vectors: Tensor, weights: Tensor, factors: Tensor) -> Tensor:
        total, shares = torch.tensordot(weights * factors, vectors, 1), weights.sum()
        if self.elects_signs:
            total, shares = elected_sum(vectors * factors[:, None, None] if self.rescale else vectors, total, weights)
        return total.div_(shares.masked_fill(shares.abs() < 1e-8, 1)) if self.normalize else total

    def merge(self, tasks: TaskVectors) -> Merged:
        return self.solver(tasks)(tasks)

    def flops(self, size: Size) -> float:
        return 800.0 * size.experts * size.rows * size.columns  # bound by memory
