from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_merge.methods.noise import uniform
from lightning_merge.methods.sparse import Mask, SparseMethod
from lightning_merge.methods.task_vectors import TaskVectors


@dataclass
class DareLinear(SparseMethod):
    """Keeps each entry with the probability `density` (Yu et al., 2024)."""

    rescale: bool = field(default=True, kw_only=True)
    seed: int = field(default=0, kw_only=True)

    def draw(self, block: TaskVectors, chances: list[float] | Tensor) -> Tensor:
        """A mask, from each expert's chance of keeping an entry. The draws are on the CPU, so that no device changes them."""
        draws = (uniform(f"keep {self.seed} {name} {block.name}", block.first_row, block.shape) for name in block.names)
        return torch.stack([own < chance for own, chance in zip(draws, chances, strict=True)]).to(block.device)

    def mask(self, tasks: TaskVectors) -> Mask:
        return lambda block: self.draw(block, self.densities(tasks.names))


class DareTies(DareLinear):
    """DARE, with TIES's election of signs."""

    elects_signs = True
