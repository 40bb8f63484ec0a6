"""How far a merged matrix is from each expert, on the inputs that the expert's task vector reveals."""

import torch
from torch import Tensor

PROBES = 16


def interference_sums(stacked: Tensor, merged: Tensor) -> Tensor:
    """(3, experts): ‖(τ − τᵢ)τᵢᵀ‖² at τ = 0, at τ = Σ τᵢ and at the merged τ.

    Exact values would cost as much as a solve, so more than PROBES rows are first mixed down to that many.
    """
    rows = merged.shape[0]
    own = stacked
    if rows > PROBES:
        signs = torch.randint(2, (PROBES, rows), generator=torch.Generator().manual_seed(0)) * 2.0 - 1
        probes = signs.to(merged.device, non_blocking=True) / PROBES**0.5
        own, merged = probes @ stacked, probes @ merged
    residuals = torch.stack([torch.zeros_like(merged), own.sum(0), merged]) - own[:, None]
    return (residuals.flatten(1, 2) @ stacked.mT).square_().view(len(stacked), 3, -1).sum(2).T
