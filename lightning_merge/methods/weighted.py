"""Per-expert weights, for the methods in which they have a meaning."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_merge.errors import require, unknown
from lightning_merge.methods.base import MergeMethod
from lightning_merge.methods.task_vectors import TaskVectors

PerExpert = list[float] | dict[str, float]


def per_expert(given: PerExpert | None, tasks: Sequence[str], what: str = "weights") -> Tensor:
    """One value for each expert, from a list in their order or from {task: value}, where the rest get 1."""
    if isinstance(given, Mapping):
        for name in given.keys() - set(tasks):
            raise unknown(f"task in {what}:", name, tasks)
        given = [given.get(name, 1.0) for name in tasks]
    values = torch.tensor([1.0] * len(tasks) if given is None else given, dtype=torch.float32)
    require(
        len(values) == len(tasks), f"{what} has {len(values)} values for the {len(tasks)} experts {', '.join(tasks)}."
    )
    return values


@dataclass
class WeightedMethod(MergeMethod):
    weights: PerExpert | None = field(default=None, kw_only=True)

    allows_negative_weights = False

    def check(self, tasks: Sequence[str]) -> None:
        values = per_expert(self.weights, tasks)
        require(values.isfinite().all() and values.any(), "weights must be finite, and not all 0.")
        require(
            self.allows_negative_weights or (values >= 0).all(),
            "This method cannot take negative weights. task_arithmetic can.",
        )

    def weights_for(self, tasks: TaskVectors) -> Tensor:
        return per_expert(self.weights, tasks.names).to(tasks.device, non_blocking=True)

    def weighted_sum(self, tasks: TaskVectors) -> Tensor:
        return (
            tasks.stacked.sum(0) if self.weights is None else torch.tensordot(self.weights_for(tasks), tasks.stacked, 1)
        )
