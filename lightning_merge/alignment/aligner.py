"""An alignment from start to finish: inputs, the experts' targets, distillation, and the refit of the heads."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from lightning_merge.alignment.distil import DistilModule
from lightning_merge.alignment.head_input import HeadInput
from lightning_merge.alignment.memory import must_be_lean
from lightning_merge.alignment.probes import LONGEST_PROBE, ProbeMaker, Probes
from lightning_merge.alignment.report import write_aligned
from lightning_merge.alignment.targets import ExpertTargets, with_held_out
from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.devices import training_precision
from lightning_merge.errors import require
from lightning_merge.outputs import OutputFolder
from lightning_merge.reporting import note, progress
from lightning_merge.serving.opening import serve_expert
from lightning_merge.serving.text import TextModel
from lightning_merge.specs import Role
from lightning_merge.store.merged import MergedFolder
from lightning_merge.tasks.registry import MODALITIES
from lightning_merge.tasks.rows import Rows
from lightning_merge.tasks.text.tokens import Tokens
from lightning_merge.training.every_task import task_seed
from lightning_merge.training.run import TrainingRun

_FEWEST_TEXTS = 10
_STEPS = {"texts": 150, "probes": 40}
_RIDGE = {"texts": 0.3, "written probes": 1.0, "probes": 3.0}  # a close fit to odd inputs carries over less well


def require_alignable(merged: MergedFolder) -> None:
    MODALITIES[merged.backbone.modality].require_command("align", merged.path)
    require(
        "residuals" not in merged.record, f"{merged.path} has other weights for each task, and align fits one backbone."
    )
    require(
        "alignment" not in merged.record, f"{merged.path} is already aligned. Give the model that it was made from."
    )


class Aligner:
    def __init__(self, merged: MergedFolder) -> None:
        require_alignable(merged)
        self.merged = merged
        self.model = TextModel.of_merged(merged).float().eval()
        self.head_inputs = {task: HeadInput.find(self.model, task) for task in merged.tasks}
        specs = merged.backbone.specs
        self.linear_names = [name for name in self.model.backbone if specs[name].role is Role.LINEAR]
        self.targets: dict[str, ExpertTargets] = {}
        self._before: dict[str, float] = {}  # each task's agreement with its expert

    def run(
        self,
        folder: OutputFolder,
        base: Checkpoint | None,
        experts: Mapping[str, Checkpoint],
        texts: Mapping[str, Rows],
        examples: int,
        writer: str | None,
        ridge: float | None,
        max_memory: int | str | None,
        trainer: Mapping[str, Any] | None,
        own_biases: bool,
        **settings: Any,
    ) -> None:
        """The tasks without `texts` get probes, which need the `base`. `settings` are DistilModule's."""
        # None where the inputs decide, as they must again in a revision.
        asked = {"steps": settings["steps"], "writer": writer}
        bias_names = self._bias_names() if own_biases else []
        if settings["steps"] is None:
            settings["steps"] = _STEPS["texts" if texts else "probes"]
        seed = settings["seed"]
        tokens = {
            task: self._tokenize(task, rows.sample(examples, task_seed(seed, task))) for task, rows in texts.items()
        }
        longest = max([LONGEST_PROBE, *(int(each.sizes.max()) for each in tokens.values())])
        specs = self.merged.backbone.specs.values()
        if must_be_lean(max_memory, specs, len(experts), settings["batch_size"], longest):
            note("Adam's state does not fit in --max_memory, so align uses Adafactor and recomputes activations.")
            settings["lean"] = True
        precision = training_precision((trainer or {}).get("accelerator", "auto"))  # of distillation alone
        run = TrainingRun(folder, trainer, max_epochs=min(1, settings["steps"]), precision=precision)
        device = run.trainer.strategy.root_device
        self.model.to(device)
        without_texts = {task: expert for task, expert in experts.items() if task not in texts}
        probes = self.make_probes(base, without_texts, examples, writer, seed) if base else {}
        for task, expert in progress("Running the experts", experts.items()):  # with one in memory at a time
            if task in tokens:
                self.targets[task] = ExpertTargets.of(self.head_inputs[task], tokens[task], self._open(task, expert))
            else:
                self.targets[task] = self.probe(task, expert, probes[task], seed)
            self._before[task] = self.targets[task].agreement(self.model[task])
        facts = {
            **settings,
            **({"own_biases": True} if own_biases else {}),
            "examples": examples,
            "inputs": {task: "texts" if task in texts else "probes" for task in experts},
            "writers": {task: each.writer for task, each in probes.items() if each.writer},
        }
        identity = {
            "inputs": [self.merged.backbone.digest(), [each.fingerprint() for each in texts.values()]],
            "settings": facts,
        }
        module = DistilModule(self.model, self.linear_names, self.model.unshare(bias_names), self.targets, **settings)
        run.fit(
            module, None, identity, lambda staged: self._write(staged, ridge, facts | {"asked": asked}, device), seed
        )

    def _bias_names(self) -> list[str]:
        shared = self.model.backbone
        names = [bias for name in self.linear_names if (bias := name.removesuffix("weight") + "bias") in shared]
        require(names, "This model's linear layers have no biases. Leave out --own_biases.")
        return names

    def _tokenize(self, task: str, texts: Rows) -> Tokens:
        tokens = self.model.tokens(task, texts.inputs)
        tokens.report(f"The texts of '{task}'")
        require(
            len(tokens.usable()) >= _FEWEST_TEXTS,
            f"'{task}' has under {_FEWEST_TEXTS} texts. Give more, or none to use probes.",
        )
        return tokens

    def _open(self, task: str, expert: Checkpoint) -> Any:
        """An expert's network, on the merged model's device."""
        network = serve_expert(task, expert).float().to(self.model[task].device).requires_grad_(False)[task]
        network.config.pad_token_id = self.model[task].config.pad_token_id
        return network

    def make_probes(
        self, base: Checkpoint, experts: Mapping[str, Checkpoint], count: int, writer: str | None, seed: int
    ) -> dict[str, Probes]:
        """For each expert, `count` probes and some to hold out. The writer is in memory only until they are made."""
        maker = ProbeMaker(self.model, base, writer)
        return {
            task: maker.make(task, expert, with_held_out(count), task_seed(seed, task))
            for task, expert in progress("Writing probes", experts.items())
        }

    def probe(self, task: str, expert: Checkpoint, probes: Probes, seed: int) -> ExpertTargets:
        """The expert's activations on the probes, which are first edited until its classes are equally common."""
        network = self._open(task, expert)
        targets = ExpertTargets.of(self.head_inputs[task], probes.tokens, network)
        if self.head_inputs[task].kind.has_exclusive_classes:
            targets.balance(network, probes.chances, task_seed(seed, task))
        return targets

    def _write(self, folder: Path, ridge: float | None, facts: Mapping[str, Any], device: torch.device) -> None:
        """Refits the heads, and writes the model with its agreement."""
        self.model.to(device)
        backbone, specs = self.model.backbone, self.merged.backbone.specs
        for name in self.linear_names:  # the heads must fit the weights as they will be stored
            backbone[name].data = backbone[name].data.to(specs[name].dtype).float()
        inputs, agreement = facts["inputs"] | dict.fromkeys(facts["writers"], "written probes"), {}
        for task, targets in progress("Refitting the heads", self.targets.items()):
            network, own_ridge = self.model[task], ridge or _RIDGE[inputs[task]]
            targets.fit_map(network, own_ridge).fold_into(network.get_submodule(targets.head_input.layer))
            agreement[task] = {
                "before": self._before[task],
                "after": targets.agreement(network),
                "held_out": len(targets.held_out),
                "ridge": own_ridge,
            }
        heads = {task: self.model.head(task) for task in self.targets}
        weights = {name: backbone[name] for name in self.linear_names}
        write_aligned(self.merged, folder, weights, heads, {**facts, "ridge": ridge}, "agreement", agreement, inputs)
