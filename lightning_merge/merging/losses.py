"""Reports what a merge dropped, and updates that are far larger than any expert's."""

from collections.abc import Mapping
from typing import Any

from lightning_merge.errors import warn
from lightning_merge.merging.plan import MergePlan
from lightning_merge.reporting import note

_LARGE_SHARE = 1 / 3
_LARGE_GROWTH = 10


def left_out_shares(plan: MergePlan, entries: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    """For each expert, the share of its task vector's squared norm that lies in tensors left at the base."""
    moved = [
        (job, entries[job.key]["moved"]) for job in plan.jobs if job.spec.is_parameter and "moved" in entries[job.key]
    ]
    shares = {}
    for index, task in enumerate(plan.experts):
        total = sum(squares[index] for _, squares in moved) or 1.0
        shares[task] = sum(squares[index] for job, squares in moved if job.left_out) / total
    return shares


def report_losses(plan: MergePlan, entries: Mapping[str, Mapping[str, Any]]) -> None:
    shares = left_out_shares(plan, entries)
    note(
        f"Share of each expert's change that was left out: {', '.join(f'{task} {share:.1%}' for task, share in shares.items())}."
    )
    for index, (task, share) in enumerate(shares.items()):
        lost = {job: entries[job.key]["moved"][index] for job in plan.jobs if job.left_out}
        unasked = {job: square for job, square in lost.items() if not job.excluded}
        if share * sum(unasked.values()) > _LARGE_SHARE * sum(lost.values()):
            warn(
                f"{share:.0%} of what expert '{task}' changed was left at the base, most of all in "
                f"{max(unasked, key=unasked.__getitem__).key}. Pass --others rows to merge those tensors too."
            )
    growth = {job.key: _growth(entries[job.key]) for job in plan.jobs}
    if large := [key for key, factor in growth.items() if factor > _LARGE_GROWTH]:
        worst = max(large, key=growth.__getitem__)
        warn(
            f"The update of {worst} is {growth[worst]:,.0f} times as large as the experts' together, and {len(large)} tensors are "
            f"over {_LARGE_GROWTH} times. The model may be broken: check the method's settings, and evaluate it."
        )


def _growth(entry: Mapping[str, Any]) -> float:
    inputs = sum(square**0.5 for square in entry.get("moved", ()))
    return entry.get("update", 0.0) ** 0.5 / inputs if inputs else 0.0
