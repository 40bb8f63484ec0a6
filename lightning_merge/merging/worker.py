"""Merges tensors on one device: read, solve, add to the base, write."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.checkpoints.differences import MatrixReader
from lightning_merge.checkpoints.writer import WeightWriter
from lightning_merge.errors import UserError, first_line, require
from lightning_merge.merging.diagnostics import TensorDiagnostics
from lightning_merge.merging.overlap import Overlap
from lightning_merge.merging.plan import Job, MergePlan, Treatment
from lightning_merge.merging.schedule import Work, method_for
from lightning_merge.methods.base import Merged, MergeMethod
from lightning_merge.methods.task_vectors import TaskVectors
from lightning_merge.reporting import note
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


Solved = Iterable[tuple[TaskVectors, Merged]]  # for each block of rows


class Worker:
    """On CUDA, a batch's tensors are still being written while the next is solved, so their entries come a step late."""

    def __init__(self, plan: MergePlan, method: MergeMethod, writer: WeightWriter, device: torch.device) -> None:
        self.plan, self.method, self.writer, self.device = plan, method, writer, device
        self._overlap = Overlap(device) if device.type == "cuda" else None
        self._loading: dict[str, Future[Sequence[TaskVectors]]] = {}  # by a batch's first key
        self._stored: deque[dict[str, Any]] = deque()  # entries, whose checksum may be a Future
        self._room: dict[tuple[int, int], tuple[int, int]] = {}  # shape → matrices and rows, since memory ran out

    def prefetch(self, batch: Sequence[Work]) -> None:
        if self._overlap and not self._room and all(map(self._loads_whole, batch)):
            self._loading[batch[0].job.key] = self._overlap.load(partial(self._matrices, batch))
            return
        for work in batch:
            experts = (
                self.plan.experts.values() if work.job.treatment is not Treatment.BASE or work.job.left_out else ()
            )
            for checkpoint in (self.plan.base, *experts):
                checkpoint.prefetch(work.job.spec.name)

    def _loads_whole(self, work: Work) -> bool:
        """A LoRA expert's task vector is a product, which a solver may never need."""
        has_factors = any(type(each).factors is not Checkpoint.factors for each in self.plan.experts.values())
        return work.is_whole and work.job.treatment is not Treatment.BASE and not has_factors

    def _matrices(self, batch: Sequence[Work]) -> Sequence[TaskVectors]:
        return [next(problems(self.plan, work, self.device)) for work in batch]

    def run(self, batch: Sequence[Work], is_last: bool = True) -> Iterator[dict[str, Any]]:
        """Merges the batch, and yields the journal entries of the tensors that are now written."""
        left = list(batch)
        while left:
            count, rows = self._room.get(left[0].job.shape, (len(left), left[0].block_rows))
            part = [
                replace(work, block_rows=min(max(rows, work.fewest_rows), work.block_rows)) for work in left[:count]
            ]
            before = len(self._stored)
            try:
                self._merge(part)
            except torch.OutOfMemoryError:
                self._shrink(part)
            except torch.linalg.LinAlgError as error:
                raise UserError(
                    f"The method cannot solve {part[0].job.key} in float32 ({first_line(error)}). "
                    "Check that no expert diverged, or --exclude that tensor."
                ) from error
            del left[: len(self._stored) - before]
        while len(self._stored) > (0 if is_last or not self._overlap else len(batch)):
            entry = self._stored.popleft()
            yield entry | ({"checksum": entry["checksum"].result()} if isinstance(entry["checksum"], Future) else {})

    def _shrink(self, batch: Sequence[Work]) -> None:
        """After the device ran out of memory: halves the batch, or else stops loading ahead, or else halves the block."""
        work, was_loading = batch[0], bool(self._loading)
        wait(self._loading.values())
        self._loading.clear()
        rows = (work if len(batch) > 1 or was_loading else work.halved(self.device)).block_rows
        self._room[work.job.shape] = max(1, len(batch) // 2), rows
        note(f"{self.device} ran out of memory at {work.job.key}. The merge goes on with less at a time.")

    def close(self) -> None:
        if self._overlap:
            self._overlap.close()

    def _merge(self, batch: Sequence[Work]) -> None:
        start, first = time.perf_counter(), batch[0]
        loading = self._loading.pop(first.job.key, None)
        if first.job.treatment is Treatment.BASE:
            self._stored.append(self._copy(first))
        elif len(batch) == 1:
            matrices = loading.result() if loading else problems(self.plan, first, self.device)
            self._stored.append(self._store(first, self._solve(first.job, matrices), 0.0))
        else:
            together = loading.result() if loading else self._matrices(batch)
            solutions = self.method.merge_batch(together)
            seconds = (time.perf_counter() - start) / len(batch)
            for work, tasks, merged in zip(batch, together, solutions, strict=True):
                self._stored.append(self._store(work, [(tasks, merged)], seconds))

    def _solve(self, job: Job, matrices: Iterable[TaskVectors]) -> Solved:
        for tasks in matrices:
            solve = method_for(job, self.method, self.plan.others_scale).solver(tasks)
            for block in tasks.blocks():
                yield block, solve(block)

    def _copy(self, work: Work) -> dict[str, Any]:
        job, start = work.job, time.perf_counter()
        diagnostics = TensorDiagnostics(job)
        for tasks in problems(self.plan, work, self.device) if job.left_out else ():
            for block in tasks.blocks():
                diagnostics.add_movement(block)
        source = self.plan.experts[job.copied_from] if job.copied_from else self.plan.base
        common = replace(job.spec, shape=(self.plan.layout.merged_rows(job.spec.name), *job.spec.shape[1:]))
        checksum = self._write(job, (source.read_watched(job.spec.name, rows) for rows in common.row_blocks()))
        return diagnostics.entry(checksum=checksum, seconds=time.perf_counter() - start)

    def _store(self, work: Work, solved: Solved, seconds: float) -> dict[str, Any]:
        job, start, diagnostics = work.job, time.perf_counter(), TensorDiagnostics(work.job)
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

        stored = _transposed_blocks(job, blocks()) if job.matrix.transposed else blocks()
        checksum: str | Future[str]
        if self._overlap and work.is_whole:
            checksum = self._overlap.store(partial(self._write, job, [each.cpu() for each in stored]))
        else:
            checksum = self._write(job, stored)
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
