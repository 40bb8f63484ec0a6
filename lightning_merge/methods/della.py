from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_merge.errors import require
from lightning_merge.methods.dare import DareLinear
from lightning_merge.methods.sparse import Mask, each_expert
from lightning_merge.methods.task_vectors import TaskVectors
from lightning_merge.methods.weighted import PerExpert


@dataclass
class DellaLinear(DareLinear):
    """DARE whose chances rise from `density` − `epsilon` to `density` + `epsilon` with an entry's rank in its row (Deep et al., 2024)."""

    epsilon: float | PerExpert = field(default=0.15, kw_only=True)

    def _ranges(self, tasks: Sequence[str]) -> list[tuple[float, float]]:
        """Each expert's density and epsilon. One that keeps all or nothing has no range."""
        pairs = zip(self.densities(tasks), each_expert(self.epsilon, tasks, "epsilon"), strict=True)
        return [(density, epsilon if 0 < density < 1 else 0.0) for density, epsilon in pairs]

    def check(self, tasks: Sequence[str]) -> None:
        super().check(tasks)
        for density, epsilon in self._ranges(tasks):
            require(
                0 <= epsilon <= min(density, 1 - density) + 1e-9,
                f"density ± epsilon must stay from 0 to 1, and is {density:g} ± {epsilon:g}.",
            )

    def mask(self, tasks: TaskVectors) -> Mask:
        density, epsilon = torch.tensor(self._ranges(tasks.names)).T[:, :, None, None]
        vector_ranks = _ranks(tasks.stacked.mT).mT if tasks.shape[1] == 1 else None  # a bias or a norm is one row

        def mask(block: TaskVectors) -> Tensor:
            rows = slice(block.first_row, block.first_row + block.shape[0])
            ranks = _ranks(block.stacked) if vector_ranks is None else vector_ranks[:, rows]
            return self.draw(block, (2 * ranks - 1) * epsilon + density)

        return mask


def _ranks(vectors: Tensor) -> Tensor:
    """From 0 to 1 along each row, on the CPU. The column in the low bits breaks ties, and a sort of plain integers is the fastest."""
    width = vectors.shape[2]
    keys = vectors.abs().cpu().contiguous().view(torch.int32).long().mul_(1 << 32).add_(torch.arange(width))
    keys.numpy().sort()
    return torch.empty(keys.shape).scatter_(
        2, keys.bitwise_and_((1 << 32) - 1), torch.linspace(0, 1, width).expand(keys.shape)
    )


@dataclass
class Della(DellaLinear):
    """DELLA, with TIES's election of signs."""

    normalize: bool = field(default=True, kw_only=True)

    elects_signs = True
