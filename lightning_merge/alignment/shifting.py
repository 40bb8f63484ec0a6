"""Shifts a merged language model from the expert that it serves best toward the others, before any training.

A heavy fine-tune, such as chat training, disturbs the light ones in more directions than a low-rank correction can undo.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.reporting import progress

_SHARES = (0.15, 0.3)


@torch.no_grad()
def shift_from_nearest(
    weights: Mapping[str, Tensor],
    merged: Checkpoint,
    experts: Mapping[str, Checkpoint],
    divergences: Callable[[], Mapping[str, float]],
) -> dict[str, str | float]:
    """Adds share·(the others' mean − the nearest expert) to `weights`, while that lowers the summed roots of `divergences`."""
    found = divergences()
    nearest = min(found, key=found.__getitem__)
    others = [expert for task, expert in experts.items() if task != nearest]

    def shift(share: float) -> None:
        for name, weight in progress("Shifting", weights.items(), leave=False):
            mean = sum(each.read(name).float() for each in others) / len(others)
            weight.copy_(merged.read(name).float() + share * (mean - experts[nearest].read(name).float()))

    best, lowest = 0.0, _cost(found)
    for share in _SHARES if others else ():
        shift(share)
        if (cost := _cost(divergences())) >= lowest:
            shift(best)
            break
        best, lowest = share, cost
    return {"from": nearest, "share": best}


def _cost(divergences: Mapping[str, float]) -> float:
    return sum(each**0.5 for each in divergences.values())
