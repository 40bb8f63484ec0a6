"""A method whose settings differ from tensor to tensor, as a recipe's filters and gradients make them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning_merge.errors import UserError, require
from lightning_merge.methods.base import MergeMethod, Size, Solver
from lightning_merge.methods.sparse import SparseMethod
from lightning_merge.methods.task_arithmetic import TaskArithmetic
from lightning_merge.methods.task_vectors import TaskVectors
from lightning_merge.methods.wrapper import Wrapper


@dataclass
class PerTensor(Wrapper):
    """`changes` holds, by a tensor's key, the settings in which it differs from `method`, a dataclass."""

    changes: Mapping[str, Mapping[str, Any]]

    def __post_init__(self) -> None:
        method = self.method
        require(
            type(method).survey is MergeMethod.survey and method.needs == "no data",
            "This method looks at the whole model at once, so its settings cannot differ from tensor to tensor.",
        )
        super().__post_init__()

    def flops(self, size: Size) -> float:
        return self.method.flops(size)

    def values_held(self, size: Size, block_rows: int) -> int:
        return self.method.values_held(size, block_rows)

    def _method_for(self, key: str) -> MergeMethod:
        method = replace(self.method, **self.changes.get(key.partition("[")[0], {}))
        weights = getattr(method, "weights", None)
        # A gradient often starts at 0 for every model, which leaves a sum of task vectors at the base.
        is_off = isinstance(method, SparseMethod | TaskArithmetic) and isinstance(weights, list) and not any(weights)
        return TaskArithmetic(0.0) if is_off else method

    def check(self, tasks: Sequence[str]) -> None:
        distinct = {json.dumps(own, sort_keys=True): key for key, own in self.changes.items()}
        for key in ("", *distinct.values()):
            try:
                self._method_for(key).check(tasks)
            except UserError as error:
                raise UserError(f"For {key}: {error}" if key else str(error)) from error

    def solver(self, tasks: TaskVectors) -> Solver:
        return self._method_for(tasks.name).solver(tasks)
