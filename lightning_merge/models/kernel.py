"""Kernel ridge regression on fingerprints, which knows what a small GNN does not on assays of a few thousand molecules.

The kernel is the Tanimoto similarity of the square roots of Morgan counts, plus a Gaussian one on standardised descriptors.
"""

from collections.abc import Mapping
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

RIDGE, DESCRIPTOR_WEIGHT, DESCRIPTOR_WIDTH = 0.3, 3.0, 6.0

_BLOCK = 512
_MOST_ITERATIONS, _TOLERANCE = 500, 1e-4


class FingerprintKernel(nn.Module):
    """Holds the training molecules' fingerprints, sparsely, and a coefficient for each molecule and label."""

    bits: Tensor
    counts: Tensor
    starts: Tensor  # of each molecule in `bits` and `counts`
    descriptors: Tensor
    coefficients: Tensor
    threshold: Tensor  # the similarity from which a molecule is in the domain

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, value in state.items():
            self.register_buffer(name, value)

    @classmethod
    def of(cls, morgan: Tensor, descriptors: Tensor) -> Self:
        """With no coefficients yet."""
        molecules, bits = morgan.nonzero().T
        starts = torch.cat([torch.zeros(1), (morgan > 0).sum(1).cumsum(0)]).int()
        sparse = {"bits": bits.short(), "counts": morgan[molecules, bits], "starts": starts}
        return cls(
            sparse
            | {"descriptors": descriptors, "coefficients": torch.zeros(len(morgan), 0), "threshold": torch.zeros(())}
        )

    def tanimoto(self, morgan: Tensor) -> Tensor:
        """(molecules, training molecules)"""
        roots, bits = self.counts.float().sqrt(), self.bits.int()
        weighted_sums = partial(embedding_bag, bits, offsets=self.starts, mode="sum", include_last_offset=True)
        shared = weighted_sums(morgan.float().sqrt().T.contiguous(), per_sample_weights=roots).T
        totals = weighted_sums(roots.new_ones(morgan.shape[1], 1), per_sample_weights=self.counts.float())[:, 0]
        return shared / (morgan.sum(1, keepdim=True) + totals - shared).clamp(min=1e-6)

    def matrix(self, morgan: Tensor, descriptors: Tensor) -> Tensor:
        mean, spread = self.descriptors.mean(0), self.descriptors.std(0, correction=0)
        spread = spread.masked_fill(spread < 1e-6, torch.inf)
        ours, theirs = ((each - mean) / spread for each in (descriptors, self.descriptors))
        distances = torch.cdist(ours, theirs, compute_mode="donot_use_mm_for_euclid_dist").square() / ours.shape[1]
        return self.tanimoto(morgan) + DESCRIPTOR_WEIGHT * (distances / -DESCRIPTOR_WIDTH).exp()

    def forward(self, morgan: Tensor, descriptors: Tensor) -> Tensor:
        blocks = zip(morgan.split(_BLOCK), descriptors.split(_BLOCK), strict=True)
        exact = self.coefficients.double() if self.coefficients.is_cpu else self.coefficients  # the sum mostly cancels
        return torch.cat([self.matrix(*block).to(exact.dtype) @ exact for block in blocks]).float()


def solve_ridge(matrix: Tensor, targets: Tensor) -> Tensor:
    """Each column's coefficients, on the rows where it is not NaN. Conjugate gradients solve all columns at once."""
    known, residual = ~targets.isnan(), targets.nan_to_num()
    solution, direction, size = torch.zeros_like(residual), residual, residual.square().sum(0)
    enough = _TOLERANCE**2 * size
    for _ in range(_MOST_ITERATIONS):
        if (size <= enough).all():
            break
        image = (matrix @ direction) * known + RIDGE * direction
        step = size / (direction * image).sum(0).clamp(min=1e-30)
        solution, residual, previous = solution + step * direction, residual - step * image, size
        size = residual.square().sum(0)
        direction = residual + size / previous.clamp(min=1e-30) * direction
    return solution
