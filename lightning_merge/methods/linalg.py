"""Linear algebra that several methods share."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_merge.specs import row_blocks

_PANEL = 128
_CHECKED_STEPS = (64, 128, 256)  # off the CPU, a look at the residual waits for the device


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


def factor_in_place(matrix: Tensor) -> bool:
    """Puts the Cholesky factor L in the lower block triangle. False if the matrix is not positive definite.

    Panel by panel, most of the work is matrix products, which a CPU does far faster than LAPACK's own steps.
    """
    failures = []
    for part in panels(len(matrix), matrix.device):
        matrix[part.start :, part].addmm_(matrix[part.start :, : part.start], matrix[part, : part.start].T, alpha=-1)
        corner, failure = torch.linalg.cholesky_ex(matrix[part, part])
        matrix[part, part] = corner
        matrix[part.stop :, part] = torch.linalg.solve_triangular(corner, matrix[part.stop :, part].T, upper=False).T
        failures.append(failure)
    return not torch.stack(failures).any()


def divide_by_factor(rows: Tensor, factor: Tensor) -> Tensor:
    """rows·(LLᵀ)⁻¹, for the L of `factor_in_place`."""
    result, parts = rows.clone(memory_format=torch.contiguous_format), panels(len(factor), factor.device)
    for part in parts:
        result[:, part].addmm_(result[:, : part.start], factor[part, : part.start].T, alpha=-1)
        result[:, part] = torch.linalg.solve_triangular(factor[part, part], result[:, part].T, upper=False).T
    for part in reversed(parts):
        result[:, part].addmm_(result[:, part.stop :], factor[part.stop :, part], alpha=-1)
        result[:, part] = torch.linalg.solve_triangular(factor[part, part].T, result[:, part].T, upper=True).T
    return result


def inner(first: Tensor, second: Tensor) -> Tensor:
    return torch.dot(first.flatten(), second.flatten())


def reciprocal(values: Tensor) -> Tensor:
    """1 / values, with 0 for a task that did not move."""
    return torch.where(values > torch.finfo(values.dtype).tiny, 1 / values, 0)


def significant(values: Tensor, size: int) -> Tensor:
    """Which singular values or eigenvalues stand above float32's rounding. The others have arbitrary directions."""
    return values > values.amax(-1, keepdim=True).clamp(min=0) * size * torch.finfo(values.dtype).eps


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


def eigh(symmetric: Tensor) -> tuple[Tensor, Tensor]:
    """torch.linalg.eigh, which MPS lacks."""
    values, vectors = torch.linalg.eigh(symmetric.cpu() if symmetric.is_mps else symmetric)
    return values.to(symmetric.device), vectors.to(symmetric.device)


def eigenpairs(symmetric: Tensor) -> tuple[Tensor, Tensor]:
    """The significant eigenvalues, largest first, and their vectors as columns."""
    values, vectors = eigh(symmetric)
    count = int(significant(values, 16).sum())
    return values.flip(0)[:count], vectors.flip(1)[:, :count]


def conjugate_gradients(times: Callable[[Tensor], Tensor], target: Tensor, diagonal: Tensor, steps: int) -> Tensor:
    """x with times(x) = target, for a positive definite operator with this diagonal.

    The first axis holds separate problems. Each stops at float32's precision.
    """

    def dot(first: Tensor, second: Tensor) -> Tensor:
        return torch.linalg.vecdot(first.flatten(1), second.flatten(1)).view(-1, *[1] * (target.ndim - 1))

    solution, residual = torch.zeros_like(target), target.clone()
    direction = residual / diagonal
    size = first = dot(residual, direction)
    for step in range(steps):
        unsolved = size > 1e-14 * first
        if (target.device.type == "cpu" or step in _CHECKED_STEPS) and not unsolved.any():
            break
        image = times(direction)
        length = torch.where(unsolved, size / dot(direction, image), 0)
        solution.addcmul_(direction, length)
        scaled = residual.addcmul_(image, -length) / diagonal
        size, earlier = dot(residual, scaled), size
        direction = scaled.addcmul_(direction, torch.where(unsolved, size / earlier, 0))
    return solution
