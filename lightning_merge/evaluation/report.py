"""Normalized scores, as a dictionary and as TensorBoard scalars."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from lightning_merge.errors import UserError, warn
from lightning_merge.ownership import kind_of
from lightning_merge.storage import FORMAT_VERSION, writing
from lightning_merge.tasks.metrics import LOWER_IS_BETTER

# Below this, in percent, a ratio to the expert's score is mostly noise.
SMALLEST_DIVISOR = 5.0


def normalize(metric: str, score: float, expert: float) -> float:
    """A score in percent of the expert's, or for an error the inverse. NaN if the expert's is not above zero."""
    if metric in LOWER_IS_BETTER:
        return 100 * expert / score if score else 100.0
    return 100 * score / expert if expert > 0 else math.nan


def _normalize(name: str, result: Mapping[str, Any]) -> tuple[float | None, str | None]:
    """The normalized score, or why there is none."""
    score, expert = result["score"], result["expert_score"]
    if score is None:
        warn(f"'{name}' has no score: its rows hold only one class or value. Score more rows.")
        return None, "one class only"
    if expert is None:
        return None, "expert not at hand"
    if "gain_kept" in result:  # a ratio of two losses would call the untouched base nearly as good as the expert
        return result["gain_kept"], None if result["gain_kept"] is not None else "expert no better than the base"
    if result["metric"] == "divergence":
        return None, "base not at hand"
    if expert < SMALLEST_DIVISOR and result["metric"] not in LOWER_IS_BETTER:
        warn(
            f"The expert of '{name}' scores {expert:.1f}, too near zero to divide by. Its normalized score is left out."
        )
        return None, "expert near or below zero"
    return normalize(result["metric"], score, expert), None


def summarise(results: Mapping[str, Mapping[str, Any]], labelled: bool = True) -> dict[str, Any]:
    tasks = {}
    for name, result in results.items():
        normalized, flag = _normalize(name, result) if labelled else (None, "no labels")
        tasks[name] = {**result, "normalized": normalized, "flag": flag}
    scores = [
        each["score"] for each in tasks.values() if each["score"] is not None and each["metric"] not in LOWER_IS_BETTER
    ]
    ratios = [each["normalized"] for each in tasks.values() if each["normalized"] is not None]
    return {
        "format_version": FORMAT_VERSION,
        "tasks": tasks,
        "mean_score": fmean(scores) if scores else None,
        "mean_normalized": fmean(ratios) if ratios else None,
        "mean_capped": fmean(min(100.0, each) for each in ratios) if ratios else None,
        "worst_normalized": min(ratios, default=None),
    }


class ScoreTooLow(UserError):
    exit_status = 1


def require_scores(results: Mapping[str, Any], least: float, is_merged: bool) -> None:
    """--fail_under. A task with no figure fails, so that a missing expert or file cannot pass for a good model."""
    failures = []
    for name, each in results["tasks"].items():
        if each["flag"] == "no labels":
            value, what = (each.get("estimate_interval") or [each.get("agreement")])[0], "may keep only"
        else:
            value, what = (each["normalized"], "keeps") if is_merged else (each["score"], "scores")
        if not is_merged and each["metric"] in LOWER_IS_BETTER:
            raise UserError(f"--fail_under cannot test one expert's {each['metric']}, of which less is better.")
        if value is None or value < least:
            failures.append(
                f"'{name}' has no figure ({each['flag']})" if value is None else f"'{name}' {what} {value:.2f}"
            )
    if failures:
        raise ScoreTooLow(f"Under --fail_under {least:g}: {', '.join(failures)}.")


def log_results(model: str, split: str, results: Mapping[str, Any]) -> None:
    """Beside the model's other logs. A folder that we did not write is left alone."""
    logs = Path(model).expanduser() / "logs"
    if not os.access(logs, os.W_OK) or kind_of(logs.parent) is None:
        return
    values = {
        f"{name}/{key}": each[key]
        for name, each in results["tasks"].items()
        for key in ("score", "expert_score", "normalized")
    }
    values |= {key: value for key, value in results.items() if key.endswith(("score", "normalized"))}
    with writing(logs), SummaryWriter(str(logs)) as board:
        for tag, value in values.items():
            if value is not None:
                board.add_scalar(f"evaluate/{split}/{tag}", value)
