from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from lightning_merge.errors import require
from lightning_merge.methods.selection import find_cuts
from lightning_merge.methods.sparse import Mask, SparseMethod, each_expert
from lightning_merge.methods.task_vectors import TaskVectors
from lightning_merge.methods.weighted import PerExpert


def magnitude_band(tasks: TaskVectors, densities: Sequence[float], outliers: Sequence[float]) -> Mask:
    """Keeps each expert's largest entries, after skipping the share `outliers` of the very largest."""
    size = tasks.shape[0] * tasks.shape[1]
    kept = [int(density * size) for density in densities]
    skipped = [min(int(share * size), size - count) for share, count in zip(outliers, kept, strict=True)]
    wanted = [(expert, skipped[expert] + more) for expert, count in enumerate(kept) for more in (0, count)]
    cuts = find_cuts(tasks, lambda block: block.stacked.abs(), wanted)

    def mask(block: TaskVectors) -> torch.Tensor:
        bands = zip(block.stacked.abs(), cuts[::2], cuts[1::2], skipped, strict=True)
        return torch.stack(
            [
                last.keeps(own, block) ^ first.keeps(own, block) if skips else last.keeps(own, block)
                for own, first, last, skips in bands
            ]
        )

    return mask


@dataclass
class Breadcrumbs(SparseMethod):
    """Drops each task vector's smallest entries, and the share `gamma` of its largest (Davari and Belilovsky, 2024)."""

    gamma: float | PerExpert = field(default=0.01, kw_only=True)

    def check(self, tasks: Sequence[str]) -> None:
        super().check(tasks)
        require(
            all(0 <= each <= 1 for each in each_expert(self.gamma, tasks, "gamma")),
            f"gamma must be from 0 to 1, not {self.gamma}.",
        )

    def mask(self, tasks: TaskVectors) -> Mask:
        return magnitude_band(tasks, self.densities(tasks.names), each_expert(self.gamma, tasks.names, "gamma"))


class BreadcrumbsTies(Breadcrumbs):
    """Breadcrumbs, with TIES's election of signs."""

    elects_signs = True
