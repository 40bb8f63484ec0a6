"""Runs an exported graph under onnxruntime, to check it and to score it."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from lightning_merge.defaults import INFERENCE_BATCH
from lightning_merge.reporting import progress
from lightning_merge.tasks.examples import Examples, stack_outputs
from lightning_merge.tasks.task import Task


class Graph:
    def __init__(self, path: Path) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        inputs = {each.name: batch[each.name].numpy() for each in self._session.get_inputs()}
        names = [each.name for each in self._session.get_outputs()]
        return dict(zip(names, map(torch.from_numpy, self._session.run(names, inputs)), strict=True))

    def outputs(self, name: str, task: Task, examples: Examples) -> Tensor:
        """A row for each example, as the PyTorch model gives them."""
        pieces = []
        for rows in progress(f"Scoring {name}", examples.inference_batches(INFERENCE_BATCH), leave=False):
            batch = examples.batch(rows)
            pieces.append((rows, task.per_row(self.run(batch)[name], batch)))
        return stack_outputs(pieces, len(examples))
