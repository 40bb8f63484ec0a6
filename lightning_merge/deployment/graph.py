"""Traces a text model's tasks into one ONNX graph, in which the backbone runs once."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_merge.errors import UserError, first_line
from lightning_merge.serving.text import TextModel

OPSET = 18


class AllTasks(nn.Module):
    def __init__(self, model: TextModel, tasks: Sequence[str], inputs: Sequence[str]) -> None:
        super().__init__()
        self.model, self.tasks, self.inputs = model, tasks, inputs
        self._one_pass = model.one_pass(tasks)

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        inputs, networks = dict(zip(self.inputs, tensors, strict=True)), self._one_pass.networks(compare=False)
        return tuple(served_output(self.model, task, inputs, networks[task]) for task in self.tasks)


def served_output(model: TextModel, task: str, inputs: Mapping[str, Tensor], network: Any = None) -> Tensor:
    """A task's output in the graph: its logits or vector, or a number in its labels' units."""
    definition, logits = model.definition(task), model.logits(task, inputs, network)
    return definition.values(logits) if definition.mean else logits


def write_graph(model: TextModel, tasks: Sequence[str], example: Mapping[str, Tensor], path: Path) -> None:
    free = torch.export.Dim.DYNAMIC
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program: Any = torch.onnx.export(
                AllTasks(model, tasks, list(example)).eval(),
                (list(example.values()),),
                dynamic_shapes=([{0: free, 1: free}] * len(example),),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise UserError(
            f"torch cannot trace this model into ONNX: {cause}. Export it with --format transformers."
        ) from error
    _name(program.model.graph, list(example), tasks)
    program.save(path)


def _name(graph: Any, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Names the graph's ends and their free axes. A task may be called what torch called a value inside, such as 'embedding'."""
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
        for value in (value for value in node.outputs if value.name in (*inputs, *outputs)):
            value.name = f"inner/{value.name}"
    for value, name in zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True):
        value.name = name
        value.shape = type(value.shape)(
            [
                size if isinstance(size, int) else ("batch", "length")[min(axis, 1)]
                for axis, size in enumerate(value.shape)
            ]
        )
