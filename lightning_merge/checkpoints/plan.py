"""The merge plan: which tensor gets which treatment, settled before any maths."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import torch

from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.checkpoints.differences import matrix_shape, read_matrix
from lightning_merge.errors import UserError, unknown, warn
from lightning_merge.specs import Role, TensorSpec

DTYPE_NAMES = ("float32", "bfloat16", "float16")

_DISTANCE_MATRICES = 12
_DISTANCE_ROWS = slice(0, 128)


class Treatment(StrEnum):
    METHOD = "method"
    BASE = "base"
    MEAN = "mean"
    SUM = "sum"


@dataclass(frozen=True)
class Job:
    """One tensor of the merged model."""

    key: str  # in the merged file
    spec: TensorSpec  # with the output's shape and dtype
    treatment: Treatment
    shape: tuple[int, int]  # of the matrix that the treatment sees


class MergePlan:
    def __init__(
        self,
        base: Checkpoint,
        experts: Mapping[str, Checkpoint],
        matrices_only: bool,
        others: str = "base",
        exclude: Sequence[str] = (),
        dtype: str | None = None,
        own_poolers: bool = False,
    ) -> None:
        if others not in ("base", "mean", "sum"):
            raise unknown("value for --others:", others, ("base", "mean", "sum"))
        if dtype is not None and dtype not in DTYPE_NAMES:
            raise unknown("dtype", dtype, DTYPE_NAMES)
        self.base, self.experts = base, experts
        self.layout = base.layout(experts)
        excluded = self._match(exclude)
        separate = self.layout.shared_pooler() if own_poolers else []
        for head in self.layout.heads.values():
            head += separate
        self.jobs: list[Job] = []
        for name, spec in self.layout.shared.items():
            floating = spec.dtype.is_floating_point
            per_task = name in separate or any(name not in expert.specs for expert in experts.values())
            if not floating or not spec.size or per_task:
                treatment = Treatment.BASE
            elif name in excluded or (matrices_only and spec.role is not Role.LINEAR):
                treatment = Treatment(others)
            else:
                treatment = Treatment.METHOD
            output = replace(spec, dtype=getattr(torch, dtype)) if dtype and floating else spec
            shape = matrix_shape(spec, self.layout.merged_rows(name))
            self.jobs.append(Job(self.layout.keys[name], output, treatment, shape))
        if not any(job.treatment is not Treatment.BASE for job in self.jobs):
            raise UserError(
                "Nothing is left to merge: the result would be the base. Loosen --exclude, or set --others."
            )
        self.dtype = max(
            (job.spec for job in self.jobs if job.spec.dtype.is_floating_point), key=lambda s: s.size
        ).dtype
        self.distances = {task: self._distance(task) for task in experts}

    def _match(self, patterns: Sequence[str]) -> set[str]:
        excluded: set[str] = set()
        for pattern in patterns:
            try:
                search = re.compile(pattern).search
            except re.error as error:
                raise UserError(f"--exclude '{pattern}' is not a regular expression: {error}.") from error
            matches = {name for name, key in self.layout.keys.items() if search(name) or search(key)}
            if not matches and not any(search(name) for names in self.layout.heads.values() for name in names):
                warn(f"--exclude '{pattern}' matches no tensor. Names look like {list(self.layout.keys.values())[-1]}.")
            excluded |= matches
        return excluded

    def _distance(self, task: str) -> float:
        """‖expert − base‖ / ‖base‖ on a sample of the linear weights."""
        expert = self.experts[task]
        specs = [job.spec for job in self.jobs if job.spec.role is Role.LINEAR and not job.spec.per_token]
        specs = [spec for spec in specs if spec.name in expert.specs]
        moved = size = 0.0
        for spec in specs[:: max(1, len(specs) // _DISTANCE_MATRICES)]:
            origin, own = (
                read_matrix(each, spec, _DISTANCE_ROWS, torch.device("cpu")).float() for each in (self.base, expert)
            )
            moved += float((own - origin).square().sum())
            size += float(origin.square().sum())
        distance = (moved / size) ** 0.5 if size else 0.0
        if distance > self.base.usual_distance:
            warn(
                f"Expert '{task}' ({expert}) is far from the base: relative distance {distance:.2f}, where fine-tuning "
                f"usually stays under {self.base.usual_distance}. It may come from another base than {self.base}."
            )
        return distance
