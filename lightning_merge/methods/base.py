"""The contract between a merge method and the engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning_merge.specs import Role, TensorSpec

if TYPE_CHECKING:
    from torch import Tensor

    from lightning_merge.methods.task_vectors import TaskVectors

# Streams over every tensor that the method merges, on all ranks, and returns the sum of a statistic of each.
Sweep = Callable[[Callable[["TaskVectors"], "Tensor"]], "Tensor"]
Solver = Callable[["TaskVectors"], "Merged"]


@dataclass
class Merged:
    """A merged task vector, with the method's diagnostics and anything that it stores for each task."""

    vector: Tensor
    # {tag: {step: value}} for TensorBoard. Curves add up over blocks of rows.
    curves: dict[str, dict[int, float]] = field(default_factory=dict)
    # Numbers, lists by task, or matrices of task × task. merge.json gets their mean over tensors.
    summary: dict[str, Any] = field(default_factory=dict)
    # Stored beside the backbone, by methods whose weights differ by task: `residuals` run along the rows.
    residuals: dict[str, Tensor] = field(default_factory=dict)
    constants: dict[str, Tensor] = field(default_factory=dict)


class Size(NamedTuple):
    """One tensor's problem: `experts` task vectors of rows × columns."""

    experts: int
    rows: int
    columns: int

    @property
    def svd_flops(self) -> float:
        return 30.0 * self.rows * self.columns * min(self.rows, self.columns)


class MergeMethod(ABC):
    """Turns one tensor's task vectors into one. Subclass it as a dataclass whose fields are the settings."""

    needs = "no data"  # or "unlabelled data", or "labels"
    stores = "a head"  # per task
    matrices_only = False  # merge linear weights, and leave the rest to `others`
    by_rows = False  # `solver` may be given a block of rows at a time
    whole_matrices = False  # but a linear weight must come whole
    batched = False  # `merge_batch` is faster than a loop on a GPU
    default_others = "base"  # what the tensors that it does not take get, unless the user says

    @property
    def others_scale(self) -> float:
        """Multiplies the change that `default_others` makes."""
        return 1.0

    def takes(self, spec: TensorSpec) -> bool:
        """Whether this method merges a floating-point tensor."""
        return not self.matrices_only or spec.role in (Role.LINEAR, Role.STACK)

    @abstractmethod
    def merge(self, tasks: TaskVectors) -> Merged:
        """The merged task vector, of shape `tasks.shape`."""

    def check(self, tasks: Sequence[str]) -> None:  # noqa: B027
        """Raises UserError if the settings do not suit these experts."""

    def survey(self, sweep: Sweep) -> None:  # noqa: B027
        """Gathers whole-model statistics before any tensor is merged."""

    def solver(self, tasks: TaskVectors) -> Solver:
        """Does the work that all rows of a tensor share, and returns a function that merges one block of rows."""
        return self.merge

    def merge_batch(self, batch: Sequence[TaskVectors]) -> list[Merged]:
        """Merges several tensors of one shape."""
        return [self.merge(tasks) for tasks in batch]

    def flops(self, size: Size) -> float:
        """Arithmetic for one tensor, to balance ranks and estimate time."""
        if not self.matrices_only:
            return 0.0
        return 8.0 * size.experts * size.rows * size.columns * min(size.rows, size.columns)

    def values_held(self, size: Size, block_rows: int) -> int:
        """How many float32 values are alive at the peak, when rows come `block_rows` at a time."""
        return (3 * size.experts + 4) * block_rows * size.columns
