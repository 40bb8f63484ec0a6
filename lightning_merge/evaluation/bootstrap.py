"""Intervals on normalized scores, by resampling the rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_merge.evaluation.report import normalize
from lightning_merge.evaluation.sets import EvaluationSet
from lightning_merge.reporting import progress

_ENDS = (2.5, 97.5)


def resampled_ratios(
    labelled: EvaluationSet, outputs: Tensor, expert_outputs: Tensor, count: int, seed: int
) -> np.ndarray:
    """The normalized score on `count` resamples, each the same for the model and its expert. NaN where there is none."""
    generator, ratios = torch.Generator().manual_seed(seed), []
    for _ in progress("Resampling", range(count), leave=False):
        rows = torch.randint(len(outputs), (len(outputs),), generator=generator)
        scores = (labelled.score(each, rows).value for each in (outputs, expert_outputs))
        ratios.append(normalize(labelled.task.metric, *scores))
    return np.array(ratios)


def add_intervals(results: dict[str, Any], ratios: Mapping[str, np.ndarray]) -> None:
    """Gives an `interval` to each task that has a normalized score, and to their capped mean."""
    known = {name: each for name, each in ratios.items() if results["tasks"][name]["normalized"] is not None}
    for name, each in known.items():
        results["tasks"][name]["interval"] = np.nanpercentile(each, _ENDS).tolist()
    if known:
        results["mean_capped_interval"] = np.nanpercentile(
            np.minimum(list(known.values()), 100).mean(0), _ENDS
        ).tolist()
