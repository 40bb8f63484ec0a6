"""Prints and draws what `inspect` found."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_merge.figures import heat_map, lines
from lightning_merge.reporting import print_table
from lightning_merge.storage import write_record

_MATRICES = {
    "cosine": "Cosine between task vectors",
    "sar": "Subspace alignment: the row's task within the column's subspace",
    "sign_conflict": "Share of entries with opposite signs",
    "graph": "Task graph: each task's nearest, by cosine",
}


def print_inspection(found: Mapping[str, Any]) -> None:
    tasks = found["tasks"]
    tables = {"Task-vector norm": {**found["norm_by_layer"], "whole model": found["norm"]}}
    tables |= {title: dict(zip(tasks, found[key], strict=True)) for key, title in _MATRICES.items() if found[key]}
    for title, rows in tables.items():
        print_table(
            title, ["", *tasks], [[name, *(f"{value:.3f}" for value in values)] for name, values in rows.items()]
        )


def write_inspection(folder: Path, found: Mapping[str, Any]) -> None:
    tasks, layers = found["tasks"], found["norm_by_layer"]
    write_record(folder / "inspect.json", found)
    by_task = {task: [values[index] for values in layers.values()] for index, task in enumerate(tasks)}
    lines("Task-vector norm by layer", list(layers), by_task).savefig(folder / "norm_by_layer.png", dpi=120)
    for key, title in _MATRICES.items():
        if found[key]:
            heat_map(title, found[key], tasks, tasks).savefig(folder / f"{key}.png", dpi=120)
