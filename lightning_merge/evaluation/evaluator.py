"""Scores a model's tasks, and each task's expert on the same rows."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import xxhash
from safetensors.torch import load_file, save
from torch import Tensor

from lightning_merge.checkpoints.side_files import settings_hash
from lightning_merge.errors import UserError, require, warn
from lightning_merge.evaluation.bootstrap import add_intervals, resampled_ratios
from lightning_merge.evaluation.report import summarise
from lightning_merge.evaluation.scoring import compute_outputs
from lightning_merge.evaluation.sets import NOTHING_TO_SCORE, EvaluationSet, read_evaluation_sets
from lightning_merge.reporting import note
from lightning_merge.serving.model import MultiTaskModel
from lightning_merge.serving.opening import open_model, serve_expert
from lightning_merge.storage import cache_folder, staged_file
from lightning_merge.store.merged import MergedFolder, is_merged
from lightning_merge.tasks.catalog import data_root
from lightning_merge.tasks.rows import Split
from lightning_merge.training.every_task import task_seed
from lightning_merge.training.launch import build_trainer
from lightning_merge.training.ranks import Ranks
from lightning_merge.version import VERSION


class Evaluator:
    def __init__(
        self, model: str, devices: Any, accelerator: str, router: Mapping[str, Any] | None, trust_remote_code: bool
    ) -> None:
        self.model = open_model(model, trust_remote_code, router)
        self.merged = MergedFolder(model, trust_remote_code) if is_merged(model) else None
        self.trainer = build_trainer(
            None, devices=devices, accelerator=self.model.modality.device(accelerator), barebones=True
        )

    def evaluate(
        self,
        data: str | None,
        split: Split,
        most: int | None,
        bootstrap: int | None,
        experts: Mapping[str, str],
        **chosen: Mapping[str, str],
    ) -> dict[str, Any]:
        """`chosen` has evaluate's tasks, classes and files. Every task's rows are read before any is scored."""
        heads = {name: self.model.definitions.get(name) for name in self.model.tasks}
        sets = read_evaluation_sets(heads, data_root(data), split, most, **chosen)
        require(sets, NOTHING_TO_SCORE)
        scores, ratios = {}, {}
        for name, labelled in sets.items():
            outputs = self._outputs(self.model, name, labelled, report=True)
            expert = outputs if self.merged is None else self._expert_outputs(name, labelled, experts.get(name))
            scores[name] = _scores(name, labelled, outputs, expert)
            if bootstrap and expert is not None:
                ratios[name] = resampled_ratios(labelled, outputs, expert, bootstrap, task_seed(0, name))
        results = summarise(scores)
        add_intervals(results, ratios)
        return results

    def _outputs(self, model: MultiTaskModel, name: str, labelled: EvaluationSet, report: bool = False) -> Tensor:
        """The head's outputs for each row, NaN for one that cannot be encoded."""
        examples = model.encode(name, labelled.rows.inputs)
        if report:
            examples.report(f"The rows of '{name}'")
        outputs = compute_outputs(self.trainer, model, name, examples)
        require(
            outputs[examples.usable()].isfinite().all(),
            f"The model's outputs for '{name}' hold NaN or infinity. Lower the learning rate or the merge's scale.",
        )
        return outputs

    def _expert_outputs(self, name: str, labelled: EvaluationSet, path: str | None) -> Tensor | None:
        """Cached, and used again while the expert's config and tokenizer are the same, or the expert is gone."""
        assert self.merged is not None
        ranks, merged = Ranks.of(self.trainer), self.merged
        inputs = [
            merged.record["experts"][name]["hash"],
            merged.record["base"]["hash"],
            settings_hash(merged.head(name).folder),
        ]
        question = [VERSION, inputs, labelled.rows.fingerprint(), labelled.task.max_length]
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
        expert.definitions[name] = replace(expert.definition(name), max_length=labelled.task.max_length)
        outputs = self._outputs(expert, name, labelled)

        def remember() -> None:
            with staged_file(cache) as staged:
                staged.write_bytes(save({settings: outputs}))

        ranks.on_first(remember)
        return outputs


def _scores(name: str, labelled: EvaluationSet, outputs: Tensor, expert_outputs: Tensor | None) -> dict[str, Any]:
    result = labelled.score(outputs)
    if result.left_out:
        note(
            f"'{name}': left {len(result.left_out)} labels with one class out of the mean: {', '.join(result.left_out[:5])}."
        )
    return {
        "metric": labelled.task.metric,
        "score": _or_none(result.value),
        "expert_score": None if expert_outputs is None else _or_none(labelled.score(expert_outputs).value),
        "examples": int((~outputs[:, 0].isnan()).sum()),
        "labels_left_out": list(result.left_out),
    }


def _or_none(value: float | None) -> float | None:
    return None if value is None or math.isnan(value) else value
