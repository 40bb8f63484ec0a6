from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Literal

import torch
from torch import Tensor

from lightning_merge.devices import matmul_precision
from lightning_merge.errors import require
from lightning_merge.methods.adam import Adam
from lightning_merge.methods.base import Merged, Size, Solver
from lightning_merge.methods.constraints import ConstraintMethod, Constraints, Expansion, setup_flops
from lightning_merge.methods.task_vectors import TaskVectors

LOG_EVERY = 10

Products = Literal["float32", "tf32", "bfloat16"]

# Writes G + δC, given G and δ, to its third argument. All three are (matrices, rows, columns).
Gradient = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass
class Wudi(ConstraintMethod):
    """WUDI (Cheng et al., 2025): the published Adam steps, at one matrix product each."""

    steps: int = 300
    lr: float = 2e-5
    l1: float = 0.0  # adds l1·‖τ‖₁ to the loss
    products: Products = "float32"  # tf32 and bfloat16 are quicker on a GPU, and less exact

    batched = True

    def __post_init__(self) -> None:
        require(min(self.steps, self.l1) >= 0, "wudi: steps and l1 cannot be negative.")
        require(self.lr > 0, f"wudi: lr must be above 0, not {self.lr}.")

    def solver(self, tasks: TaskVectors) -> Solver:
        constraints = Constraints(tasks, self.weights_for(tasks))
        gradient = _gradient([constraints], self.products)
        return lambda block: self._descend([constraints.expand(block)], gradient)[0]

    def merge_batch(self, batch: Sequence[TaskVectors]) -> list[Merged]:
        constraints = [Constraints(tasks, self.weights_for(tasks)) for tasks in batch]
        expansions = [each.expand(tasks) for each, tasks in zip(constraints, batch, strict=True)]
        return self._descend(expansions, _gradient(constraints, self.products))

    def _descend(self, expansions: Sequence[Expansion], gradient_at: Gradient) -> list[Merged]:
        start, slope, first_loss = map(torch.stack, zip(*expansions, strict=True))
        delta, gradient = torch.zeros_like(slope), torch.empty_like(slope)
        # The true gradient is 2(G + δC). Adam is blind to that factor once ε is halved too.
        adam = Adam(delta, self.lr, eps=0.5e-8)
        losses = {}
        for step in range(self.steps + 1):
            gradient_at(slope, delta, gradient)
            if step % LOG_EVERY == 0 or step == self.steps:
                losses[step] = first_loss + (slope + gradient).mul_(delta).sum((1, 2))
                if self.l1:
                    losses[step] += self.l1 * (start + delta).abs_().sum((1, 2))
            if step < self.steps:
                adam.step(gradient.add_((start + delta).sign_(), alpha=self.l1 / 2) if self.l1 else gradient)
        curves = torch.stack(list(losses.values()), dim=1).tolist()
        return [
            Merged(vector, {"loss": dict(zip(losses, curve, strict=True))})
            for vector, curve in zip(start.add_(delta), curves, strict=True)
        ]

    def flops(self, size: Size) -> float:
        product = min(2.0 * size.columns, 4.0 * size.experts * size.rows)
        return setup_flops(size) + self.steps * size.rows * size.columns * (product + 60)  # 60: Adam's memory traffic


def _gradient(constraints: Sequence[Constraints], products: Products) -> Gradient:
    if len({each.rank for each in constraints}) == 1 and 2 * constraints[0].rank < constraints[0].width:
        root = torch.stack([each.root() for each in constraints])
        factors = [root.mT, root]
    else:
        factors = [torch.stack([each.curvature() for each in constraints])]
    if products == "bfloat16":
        return partial(_in_bfloat16, [factor.bfloat16() for factor in factors])
    return partial(_in_tf32 if products == "tf32" else _in_float32, factors)


def _in_float32(factors: Sequence[Tensor], slope: Tensor, delta: Tensor, out: Tensor) -> Tensor:
    return torch.baddbmm(slope, reduce(torch.bmm, factors[:-1], delta), factors[-1], out=out)


def _in_tf32(factors: Sequence[Tensor], slope: Tensor, delta: Tensor, out: Tensor) -> Tensor:
    with matmul_precision("tf32"):
        return _in_float32(factors, slope, delta, out)


def _in_bfloat16(factors: Sequence[Tensor], slope: Tensor, delta: Tensor, out: Tensor) -> Tensor:
    """Only δC is rounded. G, δ and Adam's state stay in float32."""
    return torch.add(slope, reduce(torch.bmm, factors, delta.bfloat16()), out=out)
