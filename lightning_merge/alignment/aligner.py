"""An alignment from start to finish."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.tensorboard import SummaryWriter

from lightning_merge.alignment.head_input import Tap, first_head_layer, head_kind
from lightning_merge.alignment.targets import Lesson, probes_for, with_held_out
from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.errors import require
from lightning_merge.reporting import print_table, progress
from lightning_merge.serving.opening import serve_expert
from lightning_merge.serving.text import TextModel
from lightning_merge.specs import Role
from lightning_merge.store.merged import MergedFolder, write_description
from lightning_merge.store.rewriting import copy_with
from lightning_merge.tasks.examples import DEFAULT_MAX_LENGTH, Tokens, length_limit
from lightning_merge.tasks.rows import Rows

_FEWEST_TEXTS = 10
_RIDGE = {"texts": 0.3, "probes": 3.0}  # what fits probes closely carries over less well to real text


class Aligner:
    def __init__(self, merged: MergedFolder) -> None:
        require(
            merged.backbone.modality == "text",
            f"{merged.path} is a molecular model. gmerge does for those what align does for text.",
        )
        require(
            "residuals" not in merged.record,
            f"{merged.path} has other weights for each task, and align fits one backbone.",
        )
        require(
            "alignment" not in merged.record, f"{merged.path} is already aligned. Give the model that it was made from."
        )
        self.merged = merged
        self.model = TextModel.of_merged(merged).float().eval()
        self.taps = {}
        for task in merged.tasks:
            network = self.model[task]
            kind = head_kind(task, network)
            sample = self.model.tokenize(task, [("a",)], self._max_length(task)).batch([0])
            self.taps[task] = Tap(kind, first_head_layer(task, network, self.model.head(task), sample))
        specs = merged.backbone.specs
        self.linear_names = [name for name in self.model.backbone if specs[name].role is Role.LINEAR]
        self.lessons: dict[str, Lesson] = {}
        self._before: dict[str, float] = {}
        self._probing: dict[str, tuple[np.ndarray, int]] = {}  # token chances and seed, for the tasks without texts

    def _max_length(self, task: str) -> int:
        require(
            self.model.tokenizer(task) is not None, f"Task '{task}' has no tokenizer. Save one into the model's folder."
        )
        own = self.model.definitions[task].max_length if task in self.model.definitions else None
        return own or min(DEFAULT_MAX_LENGTH, length_limit(self.model.tokenizer(task), self.model[task]))

    def inputs_for(
        self, task: str, expert: Checkpoint, base: Checkpoint | None, texts: Rows | None, count: int, seed: int
    ) -> Tokens:
        if texts is None:
            assert base is not None
            tokenizer, kind = self.model.tokenizer(task), self.taps[task].kind
            tokens, chances = probes_for(
                base, expert, kind, tokenizer, with_held_out(count), self._max_length(task), seed
            )
            self._probing[task] = chances, seed
            tokens.pad_id = self.model[task].config.pad_token_id or 0
            return tokens
        tokens = self.model.tokenize(task, texts.sample(count, seed).inputs, self._max_length(task))
        tokens.report(f"The texts of '{task}'")
        require(
            len(tokens.usable()) >= _FEWEST_TEXTS,
            f"'{task}' has under {_FEWEST_TEXTS} texts. Give more, or none to use probes.",
        )
        return tokens

    def consult(self, experts: Mapping[str, Checkpoint], inputs: Mapping[str, Tokens], device: torch.device) -> None:
        """Runs each expert once, with only one in memory at a time."""
        self.model.to(device)
        for task, expert in progress("Consulting the experts", experts.items()):
            network = serve_expert(task, expert).float().to(device).requires_grad_(False)[task]
            network.config.pad_token_id = self.model[task].config.pad_token_id
            self.lessons[task] = Lesson.of(self.taps[task], inputs[task], network)
            if task in self._probing:
                self.lessons[task].balance(network, *self._probing[task])
            self._before[task] = self.lessons[task].agreement(self.model[task])

    def write(self, folder: Path, ridge: float | None, facts: Mapping[str, Any], device: torch.device) -> None:
        """Refits the heads, and writes the model with its agreement."""
        self.model.to(device)
        backbone = self.model.backbone
        specs = self.merged.backbone.specs
        for name in self.linear_names:  # the heads must fit the weights as they will be stored
            backbone[name].data = backbone[name].data.to(specs[name].dtype).float()
        agreement = {}
        for task, lesson in progress("Refitting the heads", self.lessons.items()):
            network = self.model[task]
            own_ridge = ridge or _RIDGE[facts["inputs"][task]]
            lesson.readout(network, own_ridge).fold_into(network.get_submodule(lesson.tap.layer))
            agreement[task] = {
                "before": self._before[task],
                "after": lesson.agreement(network),
                "held_out": len(lesson.held_out),
                "ridge": own_ridge,
            }
        copy_with(
            self.merged,
            folder,
            {name: backbone[name] for name in self.linear_names},
            {task: self.model.head(task) for task in self.lessons},
        )
        record = {**self.merged.record, "alignment": {**facts, "ridge": ridge, "agreement": agreement}}
        record["diagnostics"] = {
            **record["diagnostics"],
            "interference": {},
            "interference_by_matrix": {},
        }  # of other weights
        if "texts" in facts["inputs"].values() and record["needs"] == "no data":
            record["needs"] = "unlabelled data"
        write_description(folder, record)
        with SummaryWriter(str(folder / "logs")) as board:
            for task, each in agreement.items():
                for step, stage in enumerate(("before", "after")):
                    board.add_scalar(f"agreement/{task}", each[stage], step)
        print_table(
            "Agreement with each expert on held-out inputs, in percent",
            ["task", "inputs", "held out", "before", "after"],
            [
                (task, facts["inputs"][task], each["held_out"], f"{each['before']:.1f}", f"{each['after']:.1f}")
                for task, each in agreement.items()
            ],
        )
