"""A study's rows as steps, and the choices that are made on the selection split."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from lightning_merge.errors import UserError
from lightning_merge.studies.design import Row, Variant, describe_point
from lightning_merge.studies.planner import Planner
from lightning_merge.studies.runner import Runner
from lightning_merge.studies.step import Step


@dataclass(eq=False)
class Candidate:
    """A variant's steps, one of each kind for every seed."""

    row: Row
    point: dict[str, Any]
    models: list[Step]
    tests: list[Step]
    selections: list[Step]  # empty where it takes part in no choice


def plan_row(planner: Planner, row: Row, is_compared: bool, selection_examples: int | None) -> list[Candidate]:
    def plan(variant: Variant) -> Candidate:
        candidate = Candidate(row, variant.point, [], [], [])
        label = f"{row.name}, {describe_point(variant.point)}" if variant.point else row.name
        for index, stages in enumerate(variant.trials):
            name = f"{label} ({index + 1} of {len(variant.trials)})" if variant.trials[1:] else label
            model = planner.model_for(name, stages)
            candidate.models.append(model)
            candidate.tests.append(planner.evaluation(name, model, stages["evaluate"], "test"))
            if is_compared or row.select:
                size = {"max_examples": selection_examples} if selection_examples else {}
                candidate.selections.append(planner.evaluation(name, model, stages["evaluate"] | size, "selection"))
        return candidate

    try:
        return [plan(variant) for variant in row.variants]
    except UserError as error:
        raise UserError(f"Row '{row.name}': {error}") from error


def best_on_selection(runner: Runner, candidates: Sequence[Candidate]) -> Candidate | None:
    """The highest mean normalized score on the selection split so far. The first wins a tie."""
    scores = {}
    for candidate in candidates:
        results = [runner.result(step) for step in candidate.selections]
        means = [result["scores"]["mean_normalized"] if result else None for result in results]
        if means and None not in means:
            scores[candidate] = fmean(mean for mean in means if mean is not None)
    return max(scores, key=scores.__getitem__, default=None)


def reported(runner: Runner, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Those of one row's candidates that get a test score."""
    if not candidates[0].row.select:
        return list(candidates)
    best = best_on_selection(runner, candidates)
    return [best] if best else []
