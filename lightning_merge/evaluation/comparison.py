"""One task's figures: a model's outputs against the labels, and against its expert's outputs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_merge.evaluation.language import with_base
from lightning_merge.evaluation.report import normalize
from lightning_merge.evaluation.sets import EvaluationSet
from lightning_merge.reporting import note, progress
from lightning_merge.tasks.catalog import score
from lightning_merge.training.every_task import task_seed

DEFAULT_RESAMPLES = 200

_MOST_LABELS_TO_RESAMPLE = 8  # by default: each resample scores every label
_ENDS = (2.5, 97.5)
_SAFE_FROM = 90


def interval(values: Any) -> list[float] | None:
    """The middle 95% of the values that are not NaN."""
    known = np.asarray(values)[~np.isnan(values)]
    return np.percentile(known, _ENDS).tolist() if len(known) else None


def _or_none(value: float) -> float | None:
    return None if math.isnan(value) else value


class Comparison:
    """`outputs` and `experts` have a row for each of the set's rows, NaN where it could not be encoded."""

    def __init__(self, name: str, evaluated: EvaluationSet, outputs: Tensor, experts: Tensor | None) -> None:
        self.name, self.task, self._is_expert = name, evaluated.task, experts is outputs
        usable = ~outputs[:, 0].isnan() if experts is None else ~(outputs[:, 0] + experts[:, 0]).isnan()
        self.rows = evaluated.rows.take(usable.nonzero()[:, 0].tolist())
        self.outputs = evaluated.in_order(outputs[usable])
        self.experts = None if experts is None else evaluated.in_order(experts[usable])
        self.forest: Tensor | None = None  # a baseline's outputs
        self.ratios: np.ndarray | None = None  # the normalized score of each resample

    def sides(self) -> dict[str, Tensor]:
        sides = {"model": self.outputs, "expert": None if self._is_expert else self.experts, "forest": self.forest}
        return {name: outputs for name, outputs in sides.items() if outputs is not None}

    def of_forest(self, outputs: Tensor) -> dict[str, Any]:
        """The figures of a baseline that has these outputs for `rows`."""
        self.forest, task, targets = outputs, replace(self.task, mean=(), spread=()), self.rows.targets
        return {
            "score": _or_none(score(task, outputs, targets).value),
            **task.measures(outputs.double(), targets.double()),
        }

    def against_base(self, outputs: Tensor, resamples: int | None) -> dict[str, Any]:
        """For a loss. The normalized score and its interval become those of the gain over the base."""
        sides: Any = self.outputs, self.experts, outputs[~outputs[:, 0].isnan()]

        def figures(rows: Tensor) -> dict[str, Any]:
            return with_base(*(self._score(each, self.rows.targets, rows) for each in sides))

        if resamples != 0:
            self.ratios = self._resample(
                resamples or DEFAULT_RESAMPLES, lambda rows, _: figures(rows)["gain_kept"]
            ).astype(float)
        return figures(torch.arange(len(self.rows)))

    def _score(self, outcomes: Tensor, targets: Tensor, rows: Tensor) -> float:
        return score(self.task, outcomes[rows], targets[rows]).value

    def _resample(self, count: int, measure: Callable[[Tensor, torch.Generator], Any]) -> np.ndarray:
        generator = torch.Generator().manual_seed(task_seed(0, self.name))
        draws = (torch.randint(len(self.rows), (len(self.rows),), generator=generator) for _ in range(count))
        return np.array([measure(rows, generator) for rows in progress("Resampling", draws, total=count, leave=False)])

    def with_labels(self, resamples: int | None) -> dict[str, Any]:
        task, targets = self.task, self.rows.targets
        sides = [task.outcomes(each, self.rows) for each in (self.outputs, self.experts) if each is not None]
        ours, *theirs = (score(task, each, targets) for each in sides)
        if ours.left_out:
            note(
                f"'{self.name}': left {len(ours.left_out)} labels with one class out of the mean: {', '.join(ours.left_out[:5])}."
            )
        figures: dict[str, Any] = {
            "score": _or_none(ours.value),
            "expert_score": _or_none(theirs[0].value) if theirs else None,
            "labels_left_out": list(ours.left_out),
        }
        if figures["score"] is None:
            return figures
        if resamples is None:
            resamples = (
                DEFAULT_RESAMPLES if len(task.by_label(self.outputs, targets)) <= _MOST_LABELS_TO_RESAMPLE else 0
            )
        if resamples:  # each resample is the same for the model and its expert
            scores = self._resample(resamples, lambda rows, _: [self._score(each, targets, rows) for each in sides])
            figures["score_interval"] = interval(scores[:, 0])
            self.ratios = np.array([normalize(task.metric, *pair) for pair in scores]) if theirs else None
        return figures | task.measures(sides[0].double(), targets.double())

    def without_labels(self, resamples: int | None) -> dict[str, Any]:
        """The share of equal answers, and an estimate of the normalized score: its median under labels that might be true."""
        task, outputs, experts = self.task, self.outputs, self.experts
        if experts is None or self._is_expert:
            return {}
        figures: dict[str, Any] = {
            "agreement": 100 * (1 - float(task.differs(outputs, experts, self.rows.inputs).double().mean()))
        }

        def ratio(rows: Tensor, generator: torch.Generator) -> float:
            targets: Any = task.plausible_targets(outputs, experts, generator)
            return normalize(task.metric, *(self._score(each, targets, rows) for each in (outputs, experts)))

        if resamples != 0 and task.plausible_targets(outputs, experts, torch.Generator()) is not None:
            ratios = self._resample(resamples or DEFAULT_RESAMPLES, ratio)
            if (ends := interval(ratios)) is not None:
                figures |= {
                    "estimate": float(np.nanmedian(ratios)),
                    "estimate_interval": ends,
                    "safe": ends[0] >= _SAFE_FROM,
                }
        return figures

    def disagreements(self) -> Iterator[tuple[Any, ...]]:
        """(inputs, label, answer, the expert's answer) of each row on which the two differ."""
        if self.experts is None:
            return
        task, rows = self.task, self.rows
        for index in task.differs(self.outputs, self.experts, rows.inputs).nonzero()[:, 0].tolist():
            inputs = rows.inputs[index]
            label = task.describe_targets(rows.targets[index], inputs) if rows.targets.shape[1] else None
            yield (
                inputs,
                label,
                *(task.answers(each[index, None], [inputs])[0] for each in (self.outputs, self.experts)),
            )
