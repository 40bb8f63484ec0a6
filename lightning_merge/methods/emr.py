from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from lightning_merge.methods.base import Merged, MergeMethod, Size, Sweep
from lightning_merge.methods.linalg import reciprocal
from lightning_merge.methods.task_vectors import TaskVectors


@dataclass
class Emr(MergeMethod):
    """Elect, mask and rescale (Huang et al., 2024): one unified vector, and for each task a bit mask and a scale."""

    _scales: Tensor | None = field(default=None, init=False, repr=False, compare=False)

    stores = "a head and one bit per weight"
    by_rows = True

    def values_held(self, size: Size, block_rows: int) -> int:
        return (4 * size.experts + 6) * block_rows * size.columns

    def survey(self, sweep: Sweep) -> None:
        self._scales = _scales(sweep(_norms))

    def merge(self, tasks: TaskVectors) -> Merged:
        unified, masks = _elect(tasks.stacked)
        scales = _scales(_norms(tasks)) if self._scales is None else self._scales
        packed = torch.from_numpy(np.packbits(masks.cpu().numpy(), axis=2)).transpose(0, 1)
        return Merged(unified, residuals={"unified": unified, "masks": packed}, constants={"scales": scales.float()})


def _elect(stacked: Tensor) -> tuple[Tensor, Tensor]:
    sign = torch.where(stacked.sum(0) > 0, 1.0, -1.0)
    agreeing = (stacked * sign).clamp_(min=0)
    return sign * agreeing.amax(0), agreeing > 0


def _norms(tasks: TaskVectors) -> Tensor:
    """The mean magnitude of each task vector, and of the unified vector under that task's mask.

    The paper sums over the whole model. The authors' code, which we follow, adds up each tensor's mean.
    """
    total = torch.zeros(2, tasks.experts, device=tasks.device)
    for block in tasks.blocks():
        unified, masks = _elect(block.stacked)
        total += torch.stack([block.stacked.abs().sum((1, 2)), (masks * unified.abs()).sum((1, 2))])
    return total / (tasks.shape[0] * tasks.shape[1])


def _scales(norms: Tensor) -> Tensor:
    return norms[0] * reciprocal(norms[1])
