"""evaluate's results as tables on the terminal."""

from collections.abc import Mapping
from typing import Any

from lightning_merge.reporting import print_table
from lightning_merge.store.merged import MergedFolder

_MOST_CLASSES_SHOWN = 30
_SUMMARIES = {"mean": "mean_normalized", "mean, capped at 100": "mean_capped", "worst": "worst_normalized"}
_GENERAL = {"metric", "examples", "score", "expert_score", "normalized", "agreement", "estimate", "safe", "gain_kept"}


def cell(value: Any) -> str:
    if isinstance(value, list):
        return f"{value[0]:.1f} to {value[1]:.1f}"
    return "" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)


def print_results(model: str, results: Mapping[str, Any], merged: MergedFolder | None, labelled: bool) -> None:
    title = (
        model
        if merged is None
        else f"{model} (needs {merged.record['needs']}; stores {merged.record['stores']} per task)"
    )
    if labelled:
        _print_classes(results["tasks"])
        _print_scores(title, results, "interval" if merged else "score_interval")
    else:
        _print_estimates(title, results["tasks"])


def _print_scores(title: str, results: Mapping[str, Any], interval: str) -> None:
    rows = []
    for name, each in results["tasks"].items():
        figures = (each[key] for key in ("metric", "examples", "score", "expert_score", "normalized"))
        rows.append([name, *figures, each["flag"] or each.get(interval), _others(each, each["metric"])])
        if "forest" in each:
            rows.append(
                ["  a forest", "", "", each["forest"]["score"], "", "", "", _others(each["forest"], each["metric"])]
            )
    for name, key in _SUMMARIES.items():
        score = results["mean_score"] if name == "mean" else None
        rows.append([name, "", "", score, "", results[key], results.get(f"{key}_{interval}"), ""])
    header = ["task", "metric", "examples", "score", "expert", "normalized", "95% interval", "other measures"]
    print_table(title, header, [map(cell, row) for row in rows])


def _others(figures: Mapping[str, Any], metric: str) -> str:
    return ", ".join(
        f"{key} {value:.3g}"
        for key, value in figures.items()
        if isinstance(value, float) and key not in {*_GENERAL, metric}
    )


def _print_classes(tasks: Mapping[str, Any]) -> None:
    for name, each in tasks.items():
        classes = each.get("classes", {})
        if 0 < len(classes) <= _MOST_CLASSES_SHOWN:
            keys = list(dict.fromkeys(key for own in classes.values() for key in own))
            print_table(
                name,
                ["class", *keys],
                [[label, *(cell(own.get(key)) for key in keys)] for label, own in classes.items()],
            )


def _print_estimates(title: str, tasks: Mapping[str, Any]) -> None:
    verdicts = {True: "safe", False: "check it with labels", None: "no estimate"}
    rows = [
        [
            name,
            *(cell(each.get(key)) for key in ("examples", "agreement", "estimate", "estimate_interval", "divergence")),
            verdicts[each.get("safe")],
        ]
        for name, each in tasks.items()
    ]
    print_table(
        title, ["task", "examples", "same answers", "estimated normalized score", "interval", "divergence", ""], rows
    )
