"""Each task vector's leading input and output directions, and how those of different experts overlap."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_merge.methods.constraints import Constraint, Constraints
from lightning_merge.methods.linalg import eigh, reciprocal, significant
from lightning_merge.methods.task_vectors import TaskVectors

POWER_STEPS = 2


def leading_inputs(constraints: Constraints, rank: int) -> Tensor:
    """(experts, rank, columns): orthonormal rows Bᵢ that span about the same as τᵢ's leading right singular vectors.

    They come from subspace iteration on τᵢᵀτᵢ, which is exact if τᵢ has no higher rank. Any rows left over are zero.
    """
    start = torch.randn(rank, constraints.width, generator=torch.Generator().manual_seed(0))
    start = start.to(constraints.device, non_blocking=True)
    bases = start.new_zeros(len(constraints.each), *start.shape)
    for basis, each in zip(bases, constraints.each, strict=True):
        rows = _iterate(each, start)
        basis[: len(rows)] = rows
    return bases


def _iterate(constraint: Constraint, rows: Tensor) -> Tensor:
    matrix = constraint.matrix
    if not constraint.is_root:
        for _ in range(POWER_STEPS):
            rows = _orthonormal(rows @ matrix)
        return rows
    if len(matrix) <= len(rows):
        return _orthonormal(matrix)
    rows = _orthonormal(rows @ matrix.T)  # the steps between are cheaper on the short side
    for _ in range(POWER_STEPS - 1):
        rows = _orthonormal(rows @ constraint.row_gram)
    return _orthonormal(rows @ matrix)


def _orthonormal(rows: Tensor) -> Tensor:
    return torch.linalg.qr(rows.T).Q.T


def outputs_on(block: TaskVectors, bases: Tensor) -> Tensor:
    """(experts, rank, rows): Oᵢ = Bᵢτᵢᵀ, each expert's outputs on its own leading inputs."""
    if not any(block.factors):
        return bases @ block.stacked.mT
    return torch.stack(
        [
            basis @ pair[1].T @ pair[0].T if pair else basis @ block.stacked[expert].T
            for expert, (pair, basis) in enumerate(zip(block.factors, bases, strict=True))
        ]
    )


class Rotations(NamedTuple):
    """Turn Bᵢ into Rᵢᵀ and Oᵢ into Lᵢᵀ: the singular vectors, each scaled by √(σ / σ₁). Both are (…, rank, rank)."""

    right: Tensor
    left: Tensor

    @classmethod
    def of(cls, own_outputs: Tensor) -> "Rotations":
        """From OᵢOᵢᵀ, whose eigenvalues are σ². A direction that is lost in rounding becomes zero."""
        squares, vectors = eigh(own_outputs)
        values = torch.where(significant(squares, 16), squares, 0).sqrt()
        right = vectors.mT * (values * reciprocal(values.amax(-1, keepdim=True))).sqrt()[..., None]
        return cls(right, right * reciprocal(values)[..., None])


def rotate_blocks(rotations: Tensor, products: Tensor) -> Tensor:
    """Block (i, j) of the symmetric `products`, Xᵢⱼ, becomes Qᵢ·Xᵢⱼ·Qⱼᵀ. Shapes are (matrices, experts, rank, rank or all ranks)."""
    by_rows = (*rotations.shape[:-1], -1)
    half = (rotations @ products.view(by_rows)).view(products.shape)
    return (rotations @ half.mT.reshape(by_rows)).view(products.shape)
