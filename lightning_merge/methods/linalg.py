"""Linear algebra that several methods share."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_merge.specs import row_blocks

_PANEL = 256


def panels(width: int, device: torch.device) -> list[slice]:
    """Runs of rows in which to compute one triangle of a symmetric matrix. A GPU prefers one large product."""
    return list(row_blocks(width, _PANEL if device.type == "cpu" else max(1, width)))


def add_gram(total: Tensor, matrix: Tensor) -> Tensor:
    """Adds matrixᵀ·matrix to the lower block triangle of `total`, at about half the cost. Finish with `mirror`."""
    for panel in panels(len(total), total.device):
        total[panel, : panel.stop].addmm_(matrix[:, panel].T, matrix[:, : panel.stop])
    return total


def mirror(total: Tensor) -> Tensor:
    for panel in panels(len(total), total.device):
        total[: panel.start, panel] = total[panel, : panel.start].T
    return total


def gram(matrix: Tensor) -> Tensor:
    """matrixᵀ·matrix."""
    return mirror(add_gram(matrix.new_zeros(matrix.shape[1], matrix.shape[1]), matrix))


def inner(first: Tensor, second: Tensor) -> Tensor:
    return torch.dot(first.flatten(), second.flatten())


def reciprocal(values: Tensor) -> Tensor:
    """1 / values, with 0 for a task that did not move."""
    return torch.where(values > torch.finfo(values.dtype).tiny, 1 / values, 0)


def significant(values: Tensor, size: int) -> Tensor:
    """Which singular values or eigenvalues stand above float32's rounding. The others have arbitrary directions."""
    return values > values.max() * size * torch.finfo(values.dtype).eps


def svd(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """U, σ and Vᵀ, cut to the matrix's numerical rank."""
    if matrix.shape[0] < matrix.shape[1]:  # LAPACK is quicker on tall matrices
        right, values, left = svd(matrix.T)
        return left.T, values, right.T
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    rank = int(significant(values, 64).sum())
    return left[:, :rank], values[:rank], right[:rank]


def leading_triplets(matrix: Tensor, count: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The first U, σ and Vᵀ, through the smaller Gram matrix: several times quicker than `svd`, but blind to tiny σ."""
    if matrix.shape[0] < matrix.shape[1]:
        right, values, left = leading_triplets(matrix.T, count)
        return left.T, values, right.T
    squares, right = eigenpairs(gram(matrix))
    values, right = squares[:count].sqrt(), right[:, :count]
    return matrix @ right / values, values, right.T


def eigenpairs(symmetric: Tensor) -> tuple[Tensor, Tensor]:
    """The significant eigenvalues, largest first, and their vectors as columns."""
    values, vectors = torch.linalg.eigh(symmetric.cpu() if symmetric.is_mps else symmetric)
    kept = significant(values.clamp(min=0), 16)
    return values[kept].flip(0).to(symmetric.device), vectors[:, kept].flip(1).to(symmetric.device)


def conjugate_gradients(times: Callable[[Tensor], Tensor], target: Tensor, diagonal: Tensor, steps: int) -> Tensor:
    """x with times(x) = target, for a positive definite operator with this diagonal. It stops at float32's precision."""
    solution, residual = torch.zeros_like(target), target.clone()
    direction = residual / diagonal
    size = first = inner(residual, direction)
    for _ in range(steps):
        if size <= 1e-14 * first:
            break
        image = times(direction)
        length = size / inner(direction, image)
        solution.addcmul_(direction, length)
        scaled = residual.addcmul_(image, -length) / diagonal
        size, earlier = inner(residual, scaled), size
        direction = scaled.addcmul_(direction, size / earlier)
    return solution
