"""The base of the methods that run another."""

from dataclasses import dataclass
from typing import Any

from lightning_merge.methods.base import Merged, MergeMethod
from lightning_merge.methods.task_vectors import TaskVectors
from lightning_merge.specs import TensorSpec


@dataclass
class Wrapper(MergeMethod):
    """Takes the tensors that `method` takes, in the same blocks, and treats the others as it does. A subclass gives `solver`."""

    method: Any

    def __post_init__(self) -> None:
        self.matrices_only, self.by_rows = self.method.matrices_only, self.method.by_rows
        self.whole_matrices, self.default_others = self.method.whole_matrices, self.method.default_others

    @property
    def others_scale(self) -> float:
        return self.method.others_scale

    def takes(self, spec: TensorSpec) -> bool:
        return self.method.takes(spec)

    def merge(self, tasks: TaskVectors) -> Merged:
        return self.solver(tasks)(tasks)
