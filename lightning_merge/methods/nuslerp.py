from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import pad

from lightning_merge.errors import require
from lightning_merge.methods.by_angles import AngleMethod, Vectors, arc_shares
from lightning_merge.methods.task_vectors import TaskVectors
from lightning_merge.methods.weighted import WeightedMethod


@dataclass
class NuSlerp(WeightedMethod, AngleMethod):
    """Spherical interpolation between two experts, by their weights: of their task vectors if `relative`, or else of themselves."""

    relative: bool = True
    vectors: Vectors = "tensor"

    allows_negative_weights = True

    def check(self, tasks: Sequence[str]) -> None:
        require(
            len(tasks) == 2, f"nuslerp takes two models beside any base, not {len(tasks)}. For more, use multislerp."
        )
        super().check(tasks)

    def coefficients(self, products: Tensor, tasks: TaskVectors) -> Tensor:
        first, second = self.weights_for(tasks).tolist()
        t = second / (first + second) if abs(first + second) > 1e-6 else 0.5
        return pad(arc_shares(products[:, 1:, 1:], t, is_straight=1 - 1e-12), (1, 0))
