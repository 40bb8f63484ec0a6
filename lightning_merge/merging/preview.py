"""What --dry_run prints."""

from collections import defaultdict
from datetime import timedelta

import psutil
import torch

from lightning_merge.checkpoints.writer import stored_bytes
from lightning_merge.merging.estimate import estimate_seconds
from lightning_merge.merging.hardware import Hardware
from lightning_merge.merging.plan import Treatment
from lightning_merge.merging.run import MergeRun
from lightning_merge.merging.schedule import Work, assign, imbalance
from lightning_merge.reporting import format_bytes, print_table


def print_plan(hardware: Hardware, run: MergeRun) -> None:
    resident, trainer = psutil.Process().memory_info().rss, hardware.trainer
    device = trainer.strategy.root_device if trainer else torch.device("cpu")
    plan, work = run.plan, run.work_on(device)
    groups: dict[tuple[str, str, tuple[int, ...]], list[Work]] = defaultdict(list)
    for each in work:
        job = each.job
        treatment = run.config["method"]["name"] if job.treatment is Treatment.METHOD else job.treatment
        groups[treatment, job.spec.role, job.spec.shape].append(each)
    print_table(
        f"Plan over {plan.base}",
        ["treatment", "role", "shape", "tensors", "such as"],
        [
            (how, role, " × ".join(map(str, shape)), len(same), same[0].job.key)
            for (how, role, shape), same in groups.items()
        ],
    )
    print_table(
        "Experts",
        ["task", "source", "distance from the base", "values kept as its head"],
        [
            (
                task,
                expert,
                f"{plan.distances[task]:.3f}",
                f"{sum(expert.specs[n].size for n in plan.heads[task]):,}",
            )
            for task, expert in plan.experts.items()
        ],
    )
    ranks = trainer.num_devices * trainer.num_nodes if trainer else 1
    shards = assign(work, ranks)
    seconds = estimate_seconds(run, shards[0], device)
    if trainer and device.type == "cpu":
        seconds *= trainer.num_devices  # the ranks share the cores
    print(f"Ranks: {ranks}, load imbalance {imbalance(shards):.1%}")
    print(f"Estimated time: {timedelta(seconds=max(1, round(seconds)))}, after start-up")
    print(f"Estimated memory per rank: {format_bytes(resident + max(each.bytes_held for each in work))}")
    print(f"Output: {format_bytes(sum(stored_bytes(job.spec) for job in plan.jobs))} in {run.folder.path}")
