"""Steps that wrap any method: DARE before it, and Subspace Boosting after it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from lightning_merge.errors import require
from lightning_merge.methods.base import Merged, MergeMethod, Size, Solver, Sweep
from lightning_merge.methods.linalg import svd
from lightning_merge.methods.noise import uniform
from lightning_merge.methods.task_vectors import TaskVectors
from lightning_merge.methods.wrapper import Wrapper


@dataclass
class Options:
    dare: float = 0.0  # drop each entry with this probability, and rescale the rest (Yu et al., 2024)
    boost: float | None = None  # β of Subspace Boosting (Skorobogat et al., 2025); 0 is the strongest
    seed: int = 0  # of DARE's masks

    def __post_init__(self) -> None:
        require(0 <= self.dare < 1, f"dare must be from 0 to below 1, not {self.dare}.")
        require(self.boost is None or 0 <= self.boost <= 1, f"boost must be from 0 to 1, not {self.boost}.")


@dataclass
class WithOptions(Wrapper):
    options: Options

    def __post_init__(self) -> None:
        method, boosts = self.method, self.options.boost is not None
        require(method.needs == "no data", "dare and boost apply to the methods that need no data.")
        require(
            not boosts or method.stores == MergeMethod.stores,
            "boost needs one merged vector, and this method keeps one per task.",
        )
        super().__post_init__()
        self.stores, self.batched, self.whole_matrices = method.stores, method.batched, method.whole_matrices or boosts

    def check(self, tasks: Sequence[str]) -> None:
        self.method.check(tasks)

    def survey(self, sweep: Sweep) -> None:
        self.method.survey(lambda statistic: sweep(lambda tasks: statistic(self._drop(tasks))))

    def solver(self, tasks: TaskVectors) -> Solver:
        dropped = self._drop(tasks)
        solve = self.method.solver(dropped)
        return lambda block: self._boost(block, solve(dropped if block is tasks else self._drop(block)))

    def merge_batch(self, batch: Sequence[TaskVectors]) -> list[Merged]:
        return list(map(self._boost, batch, self.method.merge_batch([self._drop(tasks) for tasks in batch])))

    def _drop(self, tasks: TaskVectors) -> TaskVectors:
        if not self.options.dare:
            return tasks
        return replace(tasks, read=partial(_read_dropped, tasks, self.options), factors=[None] * tasks.experts)

    def _boost(self, tasks: TaskVectors, merged: Merged) -> Merged:
        if self.options.boost is None or not tasks.linear or not merged.vector.any():
            return merged
        left, values, right = svd(merged.vector)
        cut = int((values.cumsum(0) < self.options.boost * values.sum())[:-1].sum())
        return replace(merged, vector=(left * values.clamp(min=values[cut])) @ right)

    def flops(self, size: Size) -> float:
        dropping = 500.0 * size.experts * size.rows * size.columns * bool(self.options.dare)
        return self.method.flops(size) + dropping + size.svd_flops * (self.options.boost is not None)

    def values_held(self, size: Size, block_rows: int) -> int:
        return self.method.values_held(size, block_rows) + (size.experts + 4) * block_rows * size.columns


def _read_dropped(tasks: TaskVectors, options: Options, rows: slice) -> Tensor:
    stacked = tasks.read(rows) / (1 - options.dare)
    for name, vector in zip(tasks.names, stacked, strict=True):
        vector *= (uniform(f"{options.seed} {name} {tasks.name}", rows.start, vector.shape) >= options.dare).to(
            vector.device
        )
    return stacked
