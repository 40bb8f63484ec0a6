"""What a merge measures of each tensor."""

from typing import Any

import torch
from torch import Tensor

from lightning_merge.merging.plan import Job
from lightning_merge.methods.base import Merged
from lightning_merge.methods.interference import interference_sums
from lightning_merge.methods.task_vectors import TaskVectors


class TensorDiagnostics:
    """One tensor's diagnostics, added up over its blocks of rows. They become its line in the journal."""

    def __init__(self, job: Job) -> None:
        self._entry: dict[str, Any] = {"key": job.key, "curves": {}}
        self._sums: dict[str, Tensor] = {}

    def _add(self, name: str, values: Tensor) -> None:
        self._sums[name] = self._sums[name] + values if name in self._sums else values

    def add_movement(self, tasks: TaskVectors) -> None:
        self._add("moved", torch.linalg.vector_norm(tasks.stacked, dim=(1, 2)).square())

    def add_block(self, tasks: TaskVectors, merged: Merged) -> None:
        for tag, curve in merged.curves.items():
            total = self._entry["curves"].setdefault(tag, {})
            total.update({step: total.get(step, 0.0) + float(value) for step, value in curve.items()})
        self._entry["summary"] = merged.summary
        self.add_movement(tasks)
        self._add("update", torch.linalg.vector_norm(merged.vector).square())
        # With residuals, no task uses the merged vector as it is.
        if tasks.linear and not merged.residuals and not merged.constants:
            self._add("interference", interference_sums(tasks.stacked, merged.vector))

    def entry(self, **more: Any) -> dict[str, Any]:
        if not self._sums:
            return self._entry | more
        joined = torch.cat([each.flatten() for each in self._sums.values()]).cpu()  # one wait for the device
        parts = zip(self._sums.items(), joined.split([each.numel() for each in self._sums.values()]), strict=True)
        return self._entry | {name: part.view(values.shape).tolist() for (name, values), part in parts} | more
