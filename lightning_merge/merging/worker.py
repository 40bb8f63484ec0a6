"""Merges tensors on one device: read, solve, add to the base, write."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from lightning_merge.checkpoints.differences import MatrixReader
from lightning_merge.checkpoints.writer import WeightWriter
from lightning_merge.errors import UserError, first_line, require
from lightning_merge.merging.plan import Job, MergePlan, Treatment
from lightning_merge.merging.schedule import Work, method_for
from lightning_merge.methods.base import Merged, MergeMethod
from lightning_merge.methods.interference import interference_sums
from lightning_merge.methods.task_vectors import TaskVectors
from lightning_merge.specs import Role
from lightning_merge.store.residuals import ResidualWriter


def problems(plan: MergePlan, work: Work, device: torch.device) -> Iterator[TaskVectors]:
    """A tensor's one matrix, or each slice of a stack."""
    job = work.job
    for index in [None] if job.slices is None else range(job.slices):
        reader = MatrixReader(plan.base, list(plan.experts.values()), job.spec, device, index)
        yield TaskVectors(
            job.key if index is None else f"{job.key}[{index}]",
            list(plan.experts),
            job.shape,
            reader.task_vectors,
            device,
            work.block_rows,
            [pair and (pair[0][: job.shape[0]], pair[1]) for pair in reader.factors],
            linear=job.matrix.role is Role.LINEAR,
            generative=plan.layout.is_generative,
            read_origin=reader.origin,
        )


class TensorDiagnostics:
    """One tensor's diagnostics, added up over its blocks of rows. They become its line in the journal."""

    def __init__(self, job: Job) -> None:
        self._entry: dict[str, Any] = {"key": job.key, "curves": {}}
        self._sums: dict[str, Tensor] = {}

    def add(self, name: str, values: Tensor) -> None:
        self._sums[name] = self._sums[name] + values if name in self._sums else values

    def add_block(self, tasks: TaskVectors, merged: Merged) -> None:
        for tag, curve in merged.curves.items():
            total = self._entry["curves"].setdefault(tag, {})
            total.update({step: total.get(step, 0.0) + float(value) for step, value in curve.items()})
        self._entry["summary"] = merged.summary
        self.add("moved", torch.linalg.vector_norm(tasks.stacked, dim=(1, 2)).square())
        self.add("update", torch.linalg.vector_norm(merged.vector).square())
        # With residuals, no task uses the merged vector as it is.
        if tasks.linear and not merged.residuals and not merged.constants:
            self.add("interference", interference_sums(tasks.stacked, merged.vector))

    def entry(self, **more: Any) -> dict[str, Any]:
        return self._entry | {name: values.tolist() for name, values in self._sums.items()} | more


Solved = Iterable[tuple[TaskVectors, Merged]]  # for each block of rows


class Worker:
    def __init__(self, plan: MergePlan, method: MergeMethod, writer: WeightWriter, device: torch.device) -> None:
        self.plan, self.method, self.writer, self.device = plan, method, writer, device

    def prefetch(self, batch: Sequence[Work]) -> None:
        for work in batch:
            experts = (
                self.plan.experts.values() if work.job.treatment is not Treatment.BASE or work.job.left_out else ()
            )
            for checkpoint in (self.plan.base, *experts):
                checkpoint.prefetch(work.job.spec.name)

    def run(self, batch: Sequence[Work]) -> Iterator[dict[str, Any]]:
        """Writes each tensor, and yields its journal entry."""
        try:
            if batch[0].job.treatment is Treatment.BASE:
                yield self._copy(batch[0])
            elif len(batch) == 1:
                yield self._store(batch[0].job, self._solve(batch[0]), 0.0)
            else:
                yield from self._solve_together(batch)
        except torch.linalg.LinAlgError as error:
            raise UserError(
                f"The method cannot solve {batch[0].job.key} in float32 ({first_line(error)}). "
                "Check that no expert diverged, or --exclude that tensor."
            ) from error

    def _solve_together(self, batch: Sequence[Work]) -> Iterator[dict[str, Any]]:
        start = time.perf_counter()
        together = [next(problems(self.plan, work, self.device)) for work in batch]
        solutions = self.method.merge_batch(together)
        seconds = (time.perf_counter() - start) / len(batch)
        for work, tasks, merged in zip(batch, together, solutions, strict=True):
            yield self._store(work.job, [(tasks, merged)], seconds)

    def _solve(self, work: Work) -> Solved:
        for tasks in problems(self.plan, work, self.device):
            solve = method_for(work.job, self.method, self.plan.others_scale).solver(tasks)
            for block in tasks.blocks():
                yield block, solve(block)

    def _copy(self, work: Work) -> dict[str, Any]:
        job, start = work.job, time.perf_counter()
        diagnostics = TensorDiagnostics(job)
        for tasks in problems(self.plan, work, self.device) if job.left_out else ():
            for block in tasks.blocks():
                diagnostics.add("moved", torch.linalg.vector_norm(block.stacked, dim=(1, 2)).square())
        source = self.plan.experts[job.copied_from] if job.copied_from else self.plan.base
        common = replace(job.spec, shape=(self.plan.layout.merged_rows(job.spec.name), *job.spec.shape[1:]))
        checksum = self._write(job, (source.read(job.spec.name, rows) for rows in common.row_blocks()))
        return diagnostics.entry(checksum=checksum, seconds=time.perf_counter() - start)

    def _store(self, job: Job, solved: Solved, seconds: float) -> dict[str, Any]:
        start, diagnostics = time.perf_counter(), TensorDiagnostics(job)
        residual: ResidualWriter | None = None

        def blocks() -> Iterator[Tensor]:
            nonlocal residual
            for tasks, merged in solved:
                require(
                    tuple(merged.vector.shape) == tasks.shape,
                    f"The method returned shape {tuple(merged.vector.shape)} for {job.key}, and must return {tasks.shape}.",
                )
                diagnostics.add_block(tasks, merged)
                if merged.residuals or merged.constants:
                    residual = residual or ResidualWriter(
                        self.writer.folder, job.spec.name, job.shape[0], merged.residuals, merged.constants
                    )
                    residual.append(merged.residuals)
                yield _weights(job, tasks, merged)

        checksum = self._write(job, _transposed_blocks(job, blocks()) if job.matrix.transposed else blocks())
        if residual is not None:
            residual.finish()
        entry = diagnostics.entry(checksum=checksum, seconds=seconds + time.perf_counter() - start)
        return entry | ({"residual": job.spec.name} if residual else {})

    def _write(self, job: Job, blocks: Iterable[Tensor]) -> str:
        extra = self.plan.layout.extra_rows(job.spec.name)
        return self.writer.write(job.key, blocks if extra is None else chain(blocks, [extra]))


def _weights(job: Job, tasks: TaskVectors, merged: Merged) -> Tensor:
    origin = tasks.origin
    if job.spec.role is Role.VARIANCE:
        # A sum of shrinking variances can pass zero. None may fall below the smallest that any input has.
        lowest = origin + tasks.stacked.amin(0).clamp(max=0)
        return torch.maximum(origin + merged.vector, lowest.clamp(min=0))
    return origin + merged.vector


def _transposed_blocks(job: Job, blocks: Iterable[Tensor]) -> Iterator[Tensor]:
    """Blocks of rows are columns of a matrix that is stored as (in, out), so it is put together before it is written."""
    stored, filled = torch.empty(job.matrix.shape, dtype=job.spec.dtype), 0
    for block in blocks:
        stored[:, filled : filled + len(block)] = block.T
        filled = (filled + len(block)) % job.shape[0]
        if not filled:
            yield stored
