"""Estimates a merge's time by running its method on a sample of each kind of tensor, on this machine."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.checkpoints.scanning import magnitude
from lightning_merge.devices import full_precision
from lightning_merge.merging.diagnostics import TensorDiagnostics
from lightning_merge.merging.plan import Treatment
from lightning_merge.merging.run import MergeRun
from lightning_merge.merging.schedule import Work, method_for
from lightning_merge.merging.worker import problems
from lightning_merge.methods.base import MergeMethod, Size
from lightning_merge.methods.task_vectors import TaskVectors

_CPU_SAMPLE_FLOPS, _GPU_SAMPLE_FLOPS = 2e11, 1e13  # about two seconds' worth
# A smaller matrix is slower for each operation, so a long merge gets a larger sample: this share of it, up to a limit.
_SAMPLE_SHARE, _LONGEST_SAMPLE = 0.05, 6
_SAMPLE_BLOCKS = 2
_WRITTEN_BYTES_PER_SECOND = 5e8  # a dry run writes nothing, so this one is not measured


def estimate_seconds(run: MergeRun, shard: Sequence[Work], device: torch.device) -> float:
    """For one rank's tensors, without start-up."""
    kinds: dict[object, list[Work]] = {}
    for work in shard:
        job = work.job
        kinds.setdefault((job.treatment, job.spec.role, job.shape, job.slices, job.left_out), []).append(work)
    with torch.no_grad(), full_precision(device):
        merging = sum(_tensors_seconds(run, same, device) for same in kinds.values())
    return (
        merging + sum(each.job.spec.size * each.job.spec.dtype.itemsize for each in shard) / _WRITTEN_BYTES_PER_SECOND
    )


def _timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _tensors_seconds(run: MergeRun, same: Sequence[Work], device: torch.device) -> float:
    """Small tensors are sampled three times, since the first pays for what a process does once."""
    samples = same[:3] if same[0].flops < _CPU_SAMPLE_FLOPS / 10 else same[:1]
    least = _CPU_SAMPLE_FLOPS if device.type == "cpu" else _GPU_SAMPLE_FLOPS
    flops = min(_LONGEST_SAMPLE * least, max(least, _SAMPLE_SHARE * sum(each.flops for each in same)))
    return len(same) * min(_tensor_seconds(run, each, device, flops) for each in samples)


def _tensor_seconds(run: MergeRun, work: Work, device: torch.device, sample_flops: float) -> float:
    plan, job = run.plan, work.job
    if not job.spec.size:
        return 0.0
    inputs = [each for each in (plan.base, *plan.experts.values()) if job.spec.name in each.specs]
    block = next(job.spec.row_blocks())
    checking = job.spec.rows / block.stop * sum(_timed(partial(_check, each, job.spec.name, block)) for each in inputs)
    if job.treatment is Treatment.BASE:
        return checking * (1 + job.left_out)
    method, tasks = copy.deepcopy(method_for(job, run.method, plan.others_scale)), next(problems(plan, work, device))
    size = Size(tasks.experts, *tasks.shape)
    if not method.matrices_only and work.fewest_rows < size.rows:  # its cost is in proportion to the rows
        rows = min(size.rows, _SAMPLE_BLOCKS * work.block_rows)
        sample, times = _corner(tasks, rows, size.columns), size.rows / rows
    else:
        small = _affordable(method, size, sample_flops)
        sample, times = _corner(tasks, *small[1:]), max(1.0, method.flops(size)) / max(1.0, method.flops(small))
    return checking + times * (job.slices or 1) * _timed(partial(_merge, method, sample, work))


def _check(checkpoint: Checkpoint, name: str, rows: slice) -> None:
    checkpoint.scanner("An input").see(name, rows, checkpoint.read(name, rows))


def _affordable(method: MergeMethod, size: Size, flops: float) -> Size:
    while method.flops(size) > flops and min(size[1:]) > 8:
        size = Size(size.experts, size.rows * 7 // 8, size.columns * 7 // 8)
    return size


def _corner(tasks: TaskVectors, rows: int, columns: int) -> TaskVectors:
    read, read_origin = tasks.read, tasks.read_origin
    return replace(
        tasks,
        shape=(rows, columns),
        read=lambda at: read(at)[..., :columns].contiguous(),
        read_origin=read_origin and (lambda at: read_origin(at)[:, :columns]),
        factors=[pair and (pair[0][:rows], pair[1][:, :columns]) for pair in tasks.factors],
    )


def _merge(method: MergeMethod, tasks: TaskVectors, work: Work) -> None:
    """As a run does, short of writing."""
    method.survey(lambda statistic: statistic(replace(tasks)).cpu())
    solve, diagnostics = method.solver(tasks), TensorDiagnostics(work.job)
    for block in tasks.blocks():
        merged = solve(block)
        diagnostics.add_block(block, merged)
        magnitude((block.origin + merged.vector).cpu().to(work.job.spec.dtype))
