"""An exported graph with 8-bit weights, and what that costs each task."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_merge.deployment.runtime import Graph
from lightning_merge.evaluation.comparison import Comparison, interval
from lightning_merge.evaluation.report import normalize
from lightning_merge.evaluation.sets import EvaluationSet
from lightning_merge.evaluation.tables import cell
from lightning_merge.reporting import print_table
from lightning_merge.serving.text import TextModel


def quantize(source: Path, target: Path) -> None:
    """Weights in 7 bits of 8, with a scale for each channel. The spare bit keeps CPUs without VNNI from overflowing."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    graph = onnx.load(source)
    del graph.graph.value_info[:]  # the quantizer transposes some weights, and would trip over their recorded shapes
    is_large = source.with_name(f"{source.name}.data").exists()
    logging.disable(logging.WARNING)  # it advises on the root logger
    try:
        quantize_dynamic(
            graph, target, ["MatMul", "Gather"], per_channel=True, reduce_range=True, use_external_data_format=is_large
        )
    finally:
        logging.disable(logging.NOTSET)


def costs(
    model: TextModel, sets: Mapping[str, EvaluationSet], exact: Graph, rounded: Graph
) -> dict[str, dict[str, Any]]:
    """Each task's score under both graphs."""
    found = {}
    for name, own in sets.items():
        task, examples = replace(own.task, mean=(), spread=()), model.encode(name, own.rows.inputs)
        compared = Comparison(
            name, replace(own, task=task), *(graph.outputs(name, task, examples) for graph in (rounded, exact))
        )
        figures = compared.with_labels(None)
        scores = figures["score"], figures["expert_score"]
        kept = None if None in scores or scores[1] <= 0 else normalize(task.metric, *scores)
        found[name] = {
            "metric": task.metric,
            "examples": len(compared.rows),
            "float32": scores[1],
            "int8": scores[0],
            "kept": kept,
            "interval": None if kept is None or compared.ratios is None else interval(compared.ratios),
            "agreement": compared.without_labels(0)["agreement"],
        }
    header = ["task", "metric", "examples", "float32", "int8", "kept", "95% interval", "same answers"]
    print_table("What int8 costs", header, [map(cell, (name, *each.values())) for name, each in found.items()])
    return found
