"""WUDI's objective Σᵢ ‖(τ − τᵢ)τᵢᵀ‖² / ‖τᵢ‖² as a quadratic about τ₀ = Σᵢ τᵢ.

With Aᵢ = τᵢᵀτᵢ / ‖τᵢ‖², C = Σ Aᵢ and G = Σ (τ₀ − τᵢ)Aᵢ, the loss at τ₀ + δ is L₀ + 2⟨G, δ⟩ + ⟨δ, δC⟩.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_merge.methods.base import Merged, Size
from lightning_merge.methods.linalg import add_gram, gram, inner, mirror, reciprocal
from lightning_merge.methods.task_vectors import TaskVectors
from lightning_merge.methods.weighted import WeightedMethod


@dataclass
class Constraint:
    """Aᵢ = weight·matrix, or weight·matrixᵀmatrix when `matrix` is a thin root that is cheaper to multiply by."""

    matrix: Tensor
    is_root: bool
    importance: Tensor | float = 1.0
    is_task_vector: bool = False  # whether the root is τᵢ itself

    @cached_property
    def size(self) -> Tensor:
        """‖τᵢ‖², the squared norm of the task vector."""
        return inner(self.matrix, self.matrix) if self.is_root else self.matrix.diagonal().sum()

    @cached_property
    def weight(self) -> Tensor:
        return self.importance * reciprocal(self.size)

    @cached_property
    def row_gram(self) -> Tensor:
        """matrix·matrixᵀ, for a root."""
        return gram(self.matrix.T)

    def add_own_pull(self, total: Tensor, vector: Tensor, rows: slice) -> None:
        """Adds vector·Aᵢ to `total`, where `vector` is these `rows` of τᵢ."""
        if not self.is_root:
            total.addmm_(vector, self.matrix * self.weight)
        else:
            overlaps = self.row_gram[rows] if self.is_task_vector else vector @ self.matrix.T
            total.addmm_(overlaps * self.weight, self.matrix)

    def apply(self, rows: Tensor) -> Tensor:
        """Multiplies `rows` by Aᵢ from the right."""
        if self.is_root:
            return (rows @ self.matrix.T).mul_(self.weight) @ self.matrix
        return (rows @ self.matrix).mul_(self.weight)


class Expansion(NamedTuple):
    start: Tensor  # τ₀
    slope: Tensor  # G
    loss: Tensor  # L₀


class Constraints:
    """Every expert's Aᵢ for one matrix. They are shared by all its rows, which are otherwise independent."""

    def __init__(self, tasks: TaskVectors, importance: Tensor | None = None) -> None:
        self.shares: Tensor | None = None  # of each task vector in τ₀, if that is not their sum
        rows, self.width = tasks.shape
        self.device, self._first_row = tasks.device, tasks.first_row
        wide = is_wide(rows, self.width)
        self.each: list[Constraint] = []
        for expert, factors in enumerate(tasks.factors):
            if factors is not None:
                up, down = factors
                self.each.append(Constraint(torch.linalg.qr(up, mode="r").R @ down, is_root=True))
            elif wide:
                self.each.append(Constraint(tasks.stacked[expert], is_root=True, is_task_vector=True))
            else:
                self.each.append(Constraint(torch.zeros(self.width, self.width, device=self.device), is_root=False))
        full = {expert: each.matrix for expert, each in enumerate(self.each) if not each.is_root}
        for block in tasks.blocks() if full else ():
            for expert, matrix in full.items():
                add_gram(matrix, block.stacked[expert])
        for matrix in full.values():
            mirror(matrix)
        if importance is not None:
            self.weigh(importance)

    def weigh(self, importance: Tensor) -> None:
        for each, value in zip(self.each, importance, strict=True):
            each.importance = value

    @property
    def rank(self) -> int:
        """An upper bound on the rank of C. If it is below `width`, every Aᵢ is held as a thin factor (a root)."""
        return sum(len(each.matrix) for each in self.each)

    @property
    def trace(self) -> Tensor:
        """tr C: the total importance of the experts that moved this matrix."""
        return torch.stack([each.weight.sign() * each.importance for each in self.each]).sum()

    def root(self) -> Tensor:
        """S with C = SᵀS, when every constraint is a root."""
        return torch.cat([each.matrix * each.weight.sqrt() for each in self.each])

    def curvature(self) -> Tensor:
        """C = Σ Aᵢ, the quadratic term of the objective, as a new matrix."""
        total = torch.zeros(self.width, self.width, device=self.device)
        for each in self.each:
            if each.is_root:
                add_gram(total, each.matrix * each.weight.sqrt())
            else:
                total.addcmul_(each.matrix, each.weight)
        return mirror(total)

    def start(self, block: TaskVectors) -> Tensor:
        """τ₀, the merged task vector that the solve starts from."""
        return block.stacked.sum(0) if self.shares is None else torch.tensordot(self.shares, block.stacked, 1)

    def add_own_pulls(self, total: Tensor, block: TaskVectors) -> Tensor:
        """Adds Σ τᵢAᵢ to `total`."""
        first = block.first_row - self._first_row
        for vector, each in zip(block.stacked, self.each, strict=True):
            each.add_own_pull(total, vector, slice(first, first + block.shape[0]))
        return total

    def expand(self, block: TaskVectors) -> Expansion:
        start = self.start(block)
        slope, loss = torch.zeros_like(start), start.new_zeros(())
        for vector, each in zip(block.stacked, self.each, strict=True):
            residual = start - vector
            pull = each.apply(residual)
            slope += pull
            loss += inner(pull, residual)
        return Expansion(start, slope, loss)


def is_wide(rows: int, columns: int) -> bool:
    return 2 * rows < columns


def setup_flops(size: Size) -> float:
    experts, rows, columns = size
    return experts * rows * columns * (columns + (4.0 * rows if is_wide(rows, columns) else 2.0 * columns))


@dataclass
class ConstraintMethod(WeightedMethod):
    """A method built on these constraints. `weights` multiply them: a heavier task is served better."""

    matrices_only = True
    by_rows = True

    def merge(self, tasks: TaskVectors) -> Merged:
        return self.solver(tasks)(tasks)

    def values_held(self, size: Size, block_rows: int) -> int:
        """The peak holds the constraints, C and its Cholesky factor, and the working copies of one block of rows."""
        experts, rows, columns = size
        if is_wide(rows, columns):
            return (experts + 1) * rows * columns + 2 * columns**2 + 9 * block_rows * columns
        return (experts + 2) * columns**2 + (experts + 9) * block_rows * columns
