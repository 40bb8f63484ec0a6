from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from lightning_merge.errors import require
from lightning_merge.methods.by_angles import AngleMethod, arc_shares
from lightning_merge.methods.task_vectors import TaskVectors


@dataclass
class Slerp(AngleMethod):
    """Spherical interpolation of each tensor, from the base at `t` = 0 to the one expert at 1 (Shoemake, 1985)."""

    t: float = 0.5

    relative = False

    def check(self, tasks: Sequence[str]) -> None:
        require(
            len(tasks) == 1, f"slerp goes from the base to one other model, not {len(tasks)}. For more, use multislerp."
        )

    def coefficients(self, products: Tensor, tasks: TaskVectors) -> Tensor:
        return arc_shares(products, self.t, is_straight=0.9995)
