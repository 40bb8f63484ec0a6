"""The work of `export --format onnx`: the graph, its check against PyTorch, and the files that a server needs beside it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from lightning_merge.deployment import int8
from lightning_merge.deployment.graph import served_output, write_graph
from lightning_merge.deployment.runtime import Graph
from lightning_merge.errors import UserError, first_line, require, unknown
from lightning_merge.evaluation.sets import EvaluationSet, RowChoice, read_evaluation_sets
from lightning_merge.reporting import format_bytes, note
from lightning_merge.serving.model import NO_ANSWERS
from lightning_merge.serving.opening import StoredModel
from lightning_merge.serving.text import TextModel
from lightning_merge.storage import write_record
from lightning_merge.tasks.catalog import data_root

GRAPH_FILE, INT8_FILE, TASKS_FILE = "model.onnx", "model.int8.onnx", "tasks.json"
TOLERANCE = 1e-4  # of the largest output, or of 1 if that is less

_SENTENCE = "The old bridge over the river was closed in May, and nobody in town knew why."
_TRACED_WORDS = (9, 4)
_CHECKED_WORDS = ((1,), (2, 15, 7), (400, 3))  # the texts of each batch, in sizes that the trace did not see


class OnnxExport:
    """Checks its inputs when it is made, before any weights are read."""

    def __init__(self, stored: StoredModel, task: str | None) -> None:
        heads = stored.heads()
        if task and task not in heads:
            raise unknown("task", task, heads)
        self.stored, self.heads = (
            stored,
            {name: head for name, head in heads.items() if head and not head.generates and task in (None, name)},
        )
        require(self.heads, f"Task '{task or stored.tasks[0]}' {NO_ANSWERS} Export it with --format transformers.")
        next(iter(self.heads.values())).modality.require_command("export --format onnx", stored.reference)
        require(
            not stored.merged or "residuals" not in stored.merged.record,
            f"{stored.reference} has other weights for each task. Export a task with --format transformers, and then that folder.",
        )
        for name in heads.keys() - self.heads.keys() if task is None else ():
            note(f"Leaving out '{name}', which {NO_ANSWERS}")
        self._sets: dict[str, EvaluationSet] | None = None

    def add_int8(self, choice: RowChoice, data: str | None, most: int | None) -> None:
        self._sets = read_evaluation_sets(self.heads, choice, data_root(data), "test", most)
        require(self._sets, "--int8 can cost a task much, so it is scored. Give labelled rows with --files NAME=FILE.")

    def write(self, folder: Path) -> None:
        model, tasks = cast(TextModel, self.stored.open().float()), list(self.heads)
        example = _batch(model, tasks[0], _TRACED_WORDS)
        for task in tasks:
            require(
                task not in example,
                f"A task cannot be called '{task}' in ONNX, where that is an input. Merge it under another name.",
            )
            own = _batch(model, task, _TRACED_WORDS)
            require(
                model.tokenizer(task).get_vocab() == model.tokenizer(tasks[0]).get_vocab()
                and torch.equal(own["input_ids"], example["input_ids"]),
                f"'{tasks[0]}' and '{task}' tokenize differently, so one pass cannot serve both. Export each with --task.",
            )
        note(f"Tracing {', '.join(tasks)}.")
        write_graph(model, tasks, example, folder / GRAPH_FILE)
        graph = Graph(folder / GRAPH_FILE)
        difference = _check(model, tasks, graph)
        note(f"The graph agrees with PyTorch to {difference:.0e}.")
        record: dict[str, Any] = {"inputs": list(example), "tasks": {task: _describe(model, task) for task in tasks}}
        if self._sets is not None:
            int8.quantize(folder / GRAPH_FILE, folder / INT8_FILE)
            record["int8"] = int8.costs(model, self._sets, graph, Graph(folder / INT8_FILE))
            for name in (GRAPH_FILE, INT8_FILE):
                note(f"{name} takes {format_bytes(sum(path.stat().st_size for path in folder.glob(f'{name}*')))}.")
        _write_tokenizer(model, tasks, folder)
        write_record(folder / TASKS_FILE, record | {"difference_from_pytorch": difference})


def _batch(model: TextModel, task: str, words: Sequence[int], pairs: bool = False) -> dict[str, Tensor]:
    texts = [" ".join((_SENTENCE.split() * count)[:count]) for count in words]
    return model.tokens(task, [(text,) * (1 + pairs) for text in texts]).batch(range(len(texts)))


@torch.inference_mode()
def _check(model: TextModel, tasks: Sequence[str], graph: Graph) -> float:
    """The largest difference from each task's own network, at real tokens."""
    largest, shortest = 0.0, min(tasks, key=model.max_length)
    for number, words in enumerate(_CHECKED_WORDS):
        batch = _batch(model, shortest, words, pairs=number == 1)
        shape = "{} texts of {} tokens".format(*batch["input_ids"].shape)
        try:
            found = graph.run(batch)
        except Exception as error:  # onnxruntime's errors share no base class
            raise UserError(
                f"The ONNX graph fails on {shape} ({first_line(error)}), so nothing was written."
            ) from error
        for task in tasks:
            wanted, real = served_output(model, task, batch), batch["attention_mask"].bool()
            ours, theirs = (each[real] if model.definition(task).per_token else each for each in (found[task], wanted))
            difference = float((ours - theirs).abs().max() / theirs.abs().max().clamp(min=1))
            require(
                difference <= TOLERANCE,
                f"The ONNX graph differs from PyTorch by {difference:.0e} for '{task}' on {shape}, so nothing was written. "
                "Export that task alone with --task, or with --format transformers.",
            )
            largest = max(largest, difference)
    return largest


def _describe(model: TextModel, name: str) -> Mapping[str, Any]:
    task = model.definition(name)
    return {
        "kind": task.objective,
        "labels": list(task.output_names) if task.head else [],
        "max_length": task.max_length,
    }


def _write_tokenizer(model: TextModel, tasks: Sequence[str], folder: Path) -> None:
    """tokenizer.json is set to pad and cut, so that the tokenizers library alone can serve the graph."""
    tokenizer, longest = model.tokenizer(tasks[0]), max(map(model.max_length, tasks))
    pad_id = model.pad_id(tasks[0])
    tokenizer.pad_token, tokenizer.model_max_length = tokenizer.convert_ids_to_tokens(pad_id), longest
    tokenizer.save_pretrained(folder)
    if tokenizer.is_fast:
        tokenizer.backend_tokenizer.enable_truncation(longest)
        tokenizer.backend_tokenizer.enable_padding(
            direction=tokenizer.padding_side, pad_id=pad_id, pad_token=tokenizer.pad_token
        )
        tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
