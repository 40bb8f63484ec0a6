"""Scores a model's tasks, and each task's expert on the same rows."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from safetensors.torch import load_file, save
from torch import Tensor

from lightning_merge.checkpoints.side_files import settings_hash
from lightning_merge.errors import UserError, require, unknown, warn
from lightning_merge.evaluation.comparison import Comparison, interval
from lightning_merge.evaluation.forest import forest_outputs
from lightning_merge.evaluation.language import divergence_figures
from lightning_merge.evaluation.report import summarise
from lightning_merge.evaluation.scoring import compute_outputs
from lightning_merge.evaluation.sets import NOTHING_TO_SCORE, EvaluationSet, RowChoice, read_evaluation_sets
from lightning_merge.ownership import DISAGREEMENT_COLUMNS
from lightning_merge.serving.model import MultiTaskModel
from lightning_merge.serving.opening import StoredModel, serve_expert
from lightning_merge.storage import cache_folder, staged_file
from lightning_merge.tables.writing import csv_writer
from lightning_merge.tasks.catalog import data_root, load_splits
from lightning_merge.tasks.rows import Rows, Split
from lightning_merge.training.launch import build_trainer
from lightning_merge.training.ranks import Ranks
from lightning_merge.version import VERSION


class Evaluator:
    """Reads every task's rows first, so that a mistake in a file does not wait for a model to load."""

    def __init__(
        self,
        stored: StoredModel,
        choice: RowChoice,
        data: str | None,
        split: Split,
        most: int | None,
        labelled: bool = True,
        only: Sequence[str] | None = None,
    ) -> None:
        require(
            labelled or stored.merged, "--unlabelled compares a merged model with its experts, and this is one expert."
        )
        self.stored, self.merged, self.labelled = stored, stored.merged, labelled
        heads, self._most = stored.heads(), most
        chosen = [only] if isinstance(only, str) else only or heads
        for name in (name for name in chosen if name not in heads):
            raise unknown("task in --only:", name, heads)
        heads = {name: head for name, head in heads.items() if name in chosen}
        self._modality = next((head.modality for head in heads.values() if head), None)
        may_sample = stored.merged and not choice.files
        self._sampled = [
            name
            for name, head in heads.items()
            if may_sample and head and head.generates and not (head.is_ours and labelled)
        ]
        with_rows = {name: head for name, head in heads.items() if name not in self._sampled}
        self.sets = read_evaluation_sets(with_rows, choice, data_root(data), split, most, labelled)
        require(self.sets or self._sampled, NOTHING_TO_SCORE)
        self.comparisons: dict[str, Comparison] = {}
        self._root, self._training = data_root(data), dict[str, Rows]()
        for name, own in self.sets.items():
            if labelled and name in choice.files and own.task.files and not own.task.modality.has_tokens:
                with suppress(UserError):  # the training table may be gone
                    own.task.check_split(choice.files[name], own.rows, self._training_rows(name))

    def _training_rows(self, name: str) -> Rows:
        head = self.stored.heads()[name]
        return load_splits(head if head and head.is_ours else self.sets[name].task, self._root, ["train"])["train"]

    def add_forest(self) -> None:
        """Reads the training rows that a baseline needs."""
        for name, own in self.sets.items():
            require(self.labelled and not own.task.modality.has_tokens, "--baseline is for labelled molecules.")
            require(
                own.task.is_ours,
                f"--baseline needs the training rows of '{name}', which has no task.json to name them.",
            )
            self._training[name] = self._training_rows(name)

    def evaluate(
        self, experts: Mapping[str, str], resamples: int | None, devices: Any, accelerator: str
    ) -> dict[str, Any]:
        """`experts` has the paths of those that have moved."""
        assert self._modality is not None
        self.trainer = build_trainer(
            None, devices=devices, accelerator=self._modality.device(accelerator), barebones=True
        )
        model, figures = self.stored.open(), dict[str, dict[str, Any]]()
        for name, own in self.sets.items():
            own = replace(own, task=replace(own.task, max_length=model.definition(name).max_length))
            outputs = self._outputs(model, name, own, report=True)
            expert = outputs if self.merged is None else self._expert_outputs(name, own, experts.get(name))
            compared = self.comparisons[name] = Comparison(name, own, outputs, expert)
            figures[name] = {
                "metric": own.task.metric,
                "score": None,
                "expert_score": None,
                "examples": len(compared.rows),
            }
            figures[name] |= compared.with_labels(resamples) if self.labelled else {}
            figures[name] |= compared.without_labels(resamples)
            if name in self._training:
                figures[name]["forest"] = compared.of_forest(
                    forest_outputs(own.task, self._training[name], compared.rows)
                )
            if own.task.generates and figures[name]["expert_score"] is not None and self._base:
                # On the task's own tokens, since the base may have no chat template.
                origin = compute_outputs(self.trainer, self._base, "base", model.encode(name, own.rows.inputs))
                figures[name] |= compared.against_base(origin, resamples)
        for name in self._sampled:
            assert self.merged is not None
            device = self.trainer.strategy.root_device
            expert_model = serve_expert(name, self.merged.open_expert(name, experts.get(name))).to(device)
            base = self._base
            figures[name] = divergence_figures(
                name, model.to(device), expert_model, base and base.to(device), self._most
            )
        results = summarise(figures, self.labelled)
        self._add_intervals(results)
        return results | ({"model": self.merged.fingerprint()} if self.merged else {})

    @cached_property
    def _base(self) -> MultiTaskModel | None:
        """A merged language model's base, if it is one too, with the same vocabulary."""
        merged: Any = self.merged
        try:
            base = merged and merged.open_base()
        except UserError as error:
            warn(f"The gains over the base cannot be given: {error}")
            return None
        fits = base and all(
            name in base.specs and base.specs[name].shape == spec.shape for name, spec in merged.backbone.specs.items()
        )
        return serve_expert("base", base) if fits and base.architecture.model.can_generate() else None

    def _add_intervals(self, results: dict[str, Any]) -> None:
        """Gives an `interval` to each task that has a normalized score, and to their capped mean."""
        scored = {
            name: each.ratios
            for name, each in self.comparisons.items()
            if results["tasks"][name]["normalized"] is not None
        }
        resampled = {name: ratios for name, ratios in scored.items() if ratios is not None}
        for name, ratios in resampled.items():
            results["tasks"][name]["interval"] = interval(ratios)
        if resampled and len(resampled) == len(scored):
            results["mean_capped_interval"] = interval(np.minimum(list(resampled.values()), 100).mean(0))

    def write_disagreements(self, path: Path) -> int:
        """Returns the number of rows."""

        def cell(answer: Any) -> Any:
            return json.dumps(answer, ensure_ascii=False) if isinstance(answer, list | dict) else answer

        rows = [(name, *row) for name, each in self.comparisons.items() for row in each.disagreements()]
        with csv_writer(path) as write:
            write(DISAGREEMENT_COLUMNS)
            for name, inputs, *answers in rows:
                write([name, *(*inputs, "")[:2], *map(cell, answers)])
        return len(rows)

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
