"""The merge plan: which tensor gets which treatment, settled before any maths."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import torch

from lightning_merge.checkpoints.differences import matrix_shape, read_matrix
from lightning_merge.checkpoints.layout import Layout
from lightning_merge.errors import UserError, unknown, warn
from lightning_merge.methods.base import MergeMethod
from lightning_merge.specs import Role, TensorSpec

DTYPE_NAMES = ("float32", "bfloat16", "float16")

_DISTANCE_MATRICES = 12
_DISTANCE_ROWS = slice(0, 128)


class Treatment(StrEnum):
    METHOD = "method"
    BASE = "base"
    MEAN = "mean"
    SUM = "sum"
    ROWS = "rows"


OTHERS = tuple(each.value for each in Treatment if each is not Treatment.METHOD)


@dataclass(frozen=True)
class Job:
    """One tensor of the merged model."""

    key: str  # in the merged file
    spec: TensorSpec  # with the output's shape and dtype
    treatment: Treatment
    shape: tuple[int, int]  # of the matrix that the treatment sees
    slices: int | None = None  # how many such matrices, if it is a stack that is merged slice by slice
    left_out: bool = False  # a parameter that stays at the base, although the experts may have changed it
    excluded: bool = False  # by the user's pattern
    copied_from: str | None = None  # the expert whose value an integer buffer takes

    @property
    def matrix(self) -> TensorSpec:
        return self.spec if self.slices is None else self.spec.one_slice


class MergePlan:
    def __init__(
        self,
        layout: Layout,
        method: MergeMethod,
        others: str | None = None,
        exclude: Sequence[str] = (),
        dtype: str | None = None,
        own_poolers: bool = False,
    ) -> None:
        if others is not None and others not in OTHERS:
            raise unknown("value for --others:", others, OTHERS)
        if dtype is not None and dtype not in DTYPE_NAMES:
            raise unknown("dtype", dtype, DTYPE_NAMES)
        self.layout, self.base, self.experts = layout, layout.base, layout.experts
        self.others = Treatment(others or method.default_others)
        self.others_scale = 1.0 if others else method.others_scale
        excluded = self._match(exclude)
        separate = self.layout.shared_pooler() if own_poolers else []
        self.heads = {task: [*names, *separate] for task, names in layout.heads.items()}
        self.jobs: list[Job] = []
        for name, spec in self.layout.shared.items():
            floating = spec.dtype.is_floating_point
            output = replace(spec, dtype=getattr(torch, dtype)) if dtype and floating else spec
            job = Job(self.layout.keys[name], output, Treatment.BASE, matrix_shape(spec, self.layout.merged_rows(name)))
            per_task = name in separate or any(name not in expert.specs for expert in self.experts.values())
            if per_task or not spec.size:
                self.jobs.append(job)
            elif not floating:
                follows = self.others is Treatment.ROWS and name not in excluded
                self.jobs.append(replace(job, copied_from=self._agreed_change(name) if follows else None))
            elif name in excluded:
                self.jobs.append(replace(_treated(job, Treatment(others or "base")), excluded=True))
            elif not method.takes(spec):
                self.jobs.append(_treated(job, self.others))
            elif spec.role is Role.STACK and method.matrices_only:
                self.jobs.append(
                    replace(job, treatment=Treatment.METHOD, shape=matrix_shape(spec.one_slice), slices=spec.rows)
                )
            else:
                self.jobs.append(_treated(job, Treatment.METHOD))
        if not any(job.treatment is not Treatment.BASE for job in self.jobs):
            raise UserError(
                "Nothing is left to merge: the result would be the base. Loosen --exclude, or set --others."
            )
        self.dtype = max(
            (job.spec for job in self.jobs if job.spec.dtype.is_floating_point), key=lambda s: s.size
        ).dtype
        self.distances = {task: self._distance(task) for task in self.experts}

    def _agreed_change(self, name: str) -> str | None:
        """An expert that changed a tensor, if all that changed it have one value. Integers cannot be blended."""
        origin = self.base.read(name)
        changed = {task: own for task, each in self.experts.items() if not torch.equal(own := each.read(name), origin)}
        first = next(iter(changed), None)
        return first if first and all(torch.equal(own, changed[first]) for own in changed.values()) else None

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
            origin, own = (read_matrix(each, spec, _DISTANCE_ROWS).float() for each in (self.base, expert))
            moved += float((own - origin).square().sum())
            size += float(origin.square().sum())
        distance = (moved / size) ** 0.5 if size else 0.0
        if self.base.usual_distance < distance < math.inf:  # the scan of the inputs refuses weights that overflow
            warn(
                f"Expert '{task}' ({expert}) is far from the base: relative distance {distance:.2f}, where fine-tuning "
                f"usually stays under {self.base.usual_distance}. It may come from another base than {self.base}."
            )
        return distance


def _treated(job: Job, treatment: Treatment) -> Job:
    return replace(job, treatment=treatment, left_out=treatment is Treatment.BASE and job.spec.is_parameter)
