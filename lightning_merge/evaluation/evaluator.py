"""Scores a model's tasks, and each task's expert on the same rows."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash
from safetensors.torch import load_file, save
from torch import Tensor

from lightning_merge.checkpoints.side_files import settings_hash
from lightning_merge.errors import UserError, require, warn
from lightning_merge.evaluation.mapping import map_head
from lightning_merge.evaluation.scoring import compute_outputs
from lightning_merge.reporting import note
from lightning_merge.serving.model import MultiTaskModel
from lightning_merge.serving.opening import open_model, serve_expert
from lightning_merge.storage import cache_folder, staged_file
from lightning_merge.store.merged import MergedFolder, is_merged
from lightning_merge.tasks.catalog import load_splits, only_labelled, read_file
from lightning_merge.tasks.metrics import Score, score
from lightning_merge.tasks.rows import Rows
from lightning_merge.tasks.task import Split, Task
from lightning_merge.training.launch import build_trainer
from lightning_merge.training.ranks import Ranks
from lightning_merge.training.run import graph_accelerator
from lightning_merge.version import VERSION

NOTHING_TO_SCORE = "No task can be scored. Say which built-in task a head is, as in --tasks NAME=stsb."


@dataclass(frozen=True)
class Exam:
    task: Task
    order: list[int]  # for each of the task's outputs, the head's
    rows: Rows

    def score(self, outputs: Tensor) -> Score:
        usable = ~outputs[:, 0].isnan()
        return score(self.task, outputs[usable][:, self.order], self.rows.targets[usable])


class Evaluator:
    def __init__(
        self, model: str, devices: Any, accelerator: str, router: Mapping[str, Any] | None, trust_remote_code: bool
    ) -> None:
        self.model = open_model(model, trust_remote_code, router)
        self.merged = MergedFolder(model, trust_remote_code) if is_merged(model) else None
        if accelerator == "auto" and any(each.modality == "molecule" for each in self.model.definitions.values()):
            accelerator = graph_accelerator()
        self.trainer = build_trainer(None, devices=devices, accelerator=accelerator, barebones=True)

    def prepare(
        self,
        root: Path | None,
        split: Split,
        most: int | None,
        targets: Mapping[str, str],
        classes: Mapping[str, str],
        files: Mapping[str, str],
    ) -> dict[str, Exam]:
        heads = {name: self.model.definitions.get(name) for name in self.model.tasks}
        exams = prepare_exams(heads, root, split, most, targets, classes, files)
        require(exams, NOTHING_TO_SCORE)
        return exams

    def examine(self, name: str, exam: Exam, expert_path: str | None) -> dict[str, Any]:
        outputs = self._outputs(self.model, name, exam, report=True)
        result = exam.score(outputs)
        if result.left_out:
            note(
                f"'{name}': left {len(result.left_out)} labels with one class out of the mean: {', '.join(result.left_out[:5])}."
            )
        expert_outputs = outputs if self.merged is None else self._expert_outputs(name, exam, expert_path)
        return {
            "metric": exam.task.metric,
            "score": _or_none(result.value),
            "expert_score": None if expert_outputs is None else _or_none(exam.score(expert_outputs).value),
            "examples": int((~outputs[:, 0].isnan()).sum()),
            "labels_left_out": list(result.left_out),
        }

    def _outputs(self, model: MultiTaskModel, name: str, exam: Exam, report: bool = False) -> Tensor:
        """The head's outputs for each row, NaN for one that cannot be encoded."""
        examples = model.encode(name, exam.rows.inputs)
        if report:
            examples.report(f"The rows of '{name}'")
        outputs = compute_outputs(self.trainer, model, name, examples)
        require(
            outputs[examples.usable()].isfinite().all(),
            f"The model's outputs for '{name}' hold NaN or infinity. Lower the learning rate or the merge's scale.",
        )
        return outputs

    def _expert_outputs(self, name: str, exam: Exam, path: str | None) -> Tensor | None:
        """Cached, and used again while the expert's config and tokenizer are the same, or the expert is gone."""
        assert self.merged is not None
        ranks, merged = Ranks.of(self.trainer), self.merged
        inputs = [
            merged.record["experts"][name]["hash"],
            merged.record["base"]["hash"],
            settings_hash(merged.head(name).folder),
        ]
        question = [VERSION, inputs, exam.rows.fingerprint(), exam.task.max_length]
        cache = cache_folder("outputs", f"{xxhash.xxh3_128_hexdigest(json.dumps(question).encode())}.safetensors")
        known = ranks.on_first(lambda: load_file(cache) if cache.exists() else {})
        try:
            settings = settings_hash(merged.find_expert(name, path).folder)
            if settings in known:
                return known[settings]
            expert = serve_expert(name, merged.open_expert(name, path))
        except UserError as error:
            if path is not None:
                raise
            if not known:
                warn(f"No normalized score for '{name}': {error} If its expert has moved, pass --experts {name}=PATH.")
            return next(iter(known.values()), None)
        # The expert reads the rows exactly as the merged model did.
        expert.definitions[name] = replace(expert.definition(name), max_length=exam.task.max_length)
        outputs = self._outputs(expert, name, exam)

        def remember() -> None:
            with staged_file(cache) as staged:
                staged.write_bytes(save({settings: outputs}))

        ranks.on_first(remember)
        return outputs


def prepare_exams(
    heads: Mapping[str, Task | None],
    root: Path | None,
    split: Split,
    most: int | None,
    targets: Mapping[str, str],
    classes: Mapping[str, str],
    files: Mapping[str, str],
) -> dict[str, Exam]:
    """Reads every task's rows before any is scored. A head that is no classifier or regressor is None."""
    exams = {}
    for name, head in heads.items():
        require(
            head or name not in (*targets, *files), f"Task '{name}' is not a classifier or regressor of whole texts."
        )
        mapped = head and map_head(
            name, head, targets.get(name), classes[name].split(",") if name in classes else None, root
        )
        if not mapped:
            require(
                name not in files, f"'{name}' does not say which columns it reads. Map it with --tasks {name}=TASK."
            )
            note(
                f"Skipping '{name}': "
                + (f"say which task it is with --tasks {name}=TASK." if head else "it is no classifier.")
            )
            continue
        task, order = mapped
        rows = (
            only_labelled(read_file(task, files[name]), files[name])
            if name in files
            else load_splits(task, root, [split])[split]
        )
        exams[name] = Exam(task, order, rows.first(most))
    return exams


def _or_none(value: float | None) -> float | None:
    return None if value is None or math.isnan(value) else value
