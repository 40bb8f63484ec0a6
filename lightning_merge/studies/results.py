"""Gathers a study's steps into one record, from which every form of the report is made."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, cast

from lightning_merge.studies.record import MEANS, RowRecord, ScoresRecord, VariantRecord
from lightning_merge.studies.runner import Runner
from lightning_merge.studies.schedule import Schedule
from lightning_merge.studies.selection import Candidate, reported
from lightning_merge.studies.step import Step


def gather_rows(schedule: Schedule, folder: Path) -> dict[str, RowRecord]:
    runner, kept, choice = schedule.runner, schedule.kept(), schedule.choice
    rows: dict[str, RowRecord] = {}
    for name, candidates in schedule.rows.items():
        shown = reported(runner, candidates)
        variants: list[VariantRecord] = []
        for each in candidates:
            cost, described = _cost(runner, each)
            errors = [runner.error(step) for step in (*each.selections, *each.tests) if not runner.is_ready(step)]
            models = [model.model for model in each.models if model in kept and runner.is_ready(model)]
            variants.append(
                {
                    "settings": each.point,
                    "test": _scores(runner, each.tests) if each in shown else None,
                    "selection": _scores(runner, each.selections),
                    "cost": cost,
                    "model": described,
                    "recommended": each is choice,
                    "models": [model.relative_to(folder).as_posix() for model in models],
                    "error": next(filter(None, errors), None),
                }
            )
        row = candidates[0].row
        rows[name] = {"select": row.select, "published": row.published, "variants": variants}
    return rows


def gather_experts(schedule: Schedule, experts: Iterable[str]) -> dict[str, dict[str, float | None]]:
    """What training each expert cost. A reused one has no figures."""
    training = {name: schedule.runner.result(step) or {} for name, step in schedule.experts.items()}
    costs = ("seconds", "processor_seconds", "memory")
    return {name: {key: training.get(name, {}).get(key) for key in costs} for name in experts}


def _over_seeds(values: Sequence[float | None], summary: Callable[[list[float]], float] = fmean) -> float | None:
    known = [value for value in values if value is not None]
    return summary(known) if len(known) == len(values) else None


def _scores(runner: Runner, steps: Sequence[Step]) -> ScoresRecord | None:
    """Means over seeds, or None unless every seed has its scores."""
    runs = [result["scores"] for step in steps if (result := runner.result(step))]
    if not runs or len(runs) < len(steps):
        return None
    tasks = {
        name: {key: first[key] for key in ("metric", "expert_score", "examples")}
        | {key: _over_seeds([run["tasks"][name][key] for run in runs]) for key in ("score", "normalized")}
        for name, first in runs[0]["tasks"].items()
    }
    means = {key: _over_seeds([run[key] for run in runs]) for key in MEANS}
    spread = {key: _over_seeds([run[key] for run in runs], stdev) if runs[1:] else None for key in MEANS}
    return cast(ScoresRecord, {"tasks": tasks, **means, "spread": spread, "seeds": runs})


def _cost(runner: Runner, candidate: Candidate) -> tuple[dict[str, Any], dict[str, Any]] | tuple[None, None]:
    """The cost of making one model, with every step that leads to it, and the model's description."""
    chains = [[result for step in model.chain if (result := runner.result(step))] for model in candidate.models]
    chains = [chain for chain, model in zip(chains, candidate.models, strict=True) if len(chain) == len(model.chain)]
    if not chains:
        return None, None
    cost: dict[str, Any] = {
        key: fmean(sum(result[key] for result in chain) for chain in chains) for key in ("seconds", "processor_seconds")
    }
    for key in ("memory", "gpu_memory"):
        cost[key] = max(result[key] or 0 for chain in chains for result in chain) or None
    return cost, chains[0][-1]["model"]
