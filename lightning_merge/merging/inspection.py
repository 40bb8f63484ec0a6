"""Statistics of the task vectors, from one streaming pass."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.checkpoints.opening import layout_of
from lightning_merge.devices import choose_device, full_precision
from lightning_merge.merging.plan import MergePlan, Treatment
from lightning_merge.merging.schedule import estimate_work
from lightning_merge.merging.worker import problems
from lightning_merge.methods.average import Average
from lightning_merge.methods.iso_c import IsoC
from lightning_merge.methods.linalg import reciprocal
from lightning_merge.methods.similarity import cosines, subspace_alignment, task_gram, task_graph
from lightning_merge.methods.task_arithmetic import TaskArithmetic
from lightning_merge.methods.task_vectors import TaskVectors
from lightning_merge.reporting import progress
from lightning_merge.specs import Role


def layer_of(key: str) -> str:
    """encoder.layer.3.output.dense.weight is in encoder.layer.3; a tensor with no number is in its top module."""
    numbered = re.match(r"(.*?\.\d+)\.", key)
    return numbered[1] if numbered else key.rpartition(".")[0].removeprefix("model.").partition(".")[0] or key


def _sign_counts(tasks: TaskVectors) -> Tensor:
    """For each pair of tasks: agreeing minus opposed entries, and the entries that both moved."""
    total = torch.zeros(2, tasks.experts, tasks.experts, dtype=torch.float64)
    for block in tasks.blocks():
        signs = block.stacked.flatten(1).sign()
        total += torch.stack([signs @ signs.T, signs.abs_() @ signs.T]).cpu()
    return total


def inspect_experts(
    base: Checkpoint,
    experts: Mapping[str, Checkpoint],
    exclude: Sequence[str],
    sar_energy: float | None,
    neighbours: int,
) -> dict[str, Any]:
    """Without `sar_energy`, subspace alignment is left out."""
    device = torch.device(choose_device(allow_mps=False))
    with torch.no_grad(), full_precision(device):
        return _measure(MergePlan(layout_of(base, experts), Average(), exclude=exclude), sar_energy, neighbours, device)


def _measure(plan: MergePlan, sar_energy: float | None, neighbours: int, device: torch.device) -> dict[str, Any]:
    count = len(plan.experts)
    gram, alignment = torch.zeros(2, count, count, dtype=torch.float64)
    signs, matrices = torch.zeros(2, count, count, dtype=torch.float64), 0
    squares: dict[str, Any] = {}
    jobs = [job for job in plan.jobs if job.treatment is Treatment.METHOD and job.spec.is_parameter]
    for job in progress("Inspecting", jobs):
        for name, expert in plan.experts.items():
            expert.scanner(f"Expert '{name}'").hash_of(job.spec.name)
        whole = sar_energy is not None and job.spec.role is Role.LINEAR
        [tasks] = problems(plan, estimate_work(job, IsoC() if whole else TaskArithmetic(), count, None), device)
        own = task_gram(tasks).cpu().double()
        gram += own
        signs += _sign_counts(tasks)
        squares[layer_of(job.key)] = squares.get(layer_of(job.key), 0) + own.diagonal()
        if whole and sar_energy is not None:
            alignment += subspace_alignment(tasks, sar_energy).cpu()
            matrices += 1
    return {
        "tasks": list(plan.experts),
        "norm": gram.diagonal().sqrt().tolist(),
        "distance": list(plan.distances.values()),
        "norm_by_layer": {layer: values.sqrt().tolist() for layer, values in squares.items()},
        "cosine": cosines(gram).tolist(),
        "sar": (alignment / matrices).tolist() if matrices else None,
        "sign_conflict": ((signs[1] - signs[0]) / 2 * reciprocal(signs[1])).tolist(),
        "graph": task_graph(cosines(gram), neighbours).tolist(),
    }
