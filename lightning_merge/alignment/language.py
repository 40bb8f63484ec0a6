"""Alignment of language models: low-rank corrections are distilled toward each expert on its own samples, and folded in."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_merge.alignment.aligner import require_alignable
from lightning_merge.alignment.memory import tokens_that_fit
from lightning_merge.alignment.report import write_aligned
from lightning_merge.alignment.shifting import shift_from_nearest
from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.checkpoints.hf.transformer import TransformerCheckpoint
from lightning_merge.errors import require
from lightning_merge.outputs import OutputFolder
from lightning_merge.reporting import progress
from lightning_merge.serving.opening import serve_expert
from lightning_merge.serving.samples import LONGEST_SAMPLE, TokenChances, write_samples
from lightning_merge.serving.text import TextModel
from lightning_merge.specs import Role, TensorSpec
from lightning_merge.store.merged import MergedFolder
from lightning_merge.tasks.examples import Examples
from lightning_merge.tasks.rows import Rows
from lightning_merge.training.batches import Batch
from lightning_merge.training.every_task import EveryTaskModule, task_seed
from lightning_merge.training.run import TrainingRun

RANK, STEPS = 16, 24

_HELD_OUT = 16
_ROW_TOKENS = 48  # --batch_size counts inputs of this length
_LONGEST_TEXT = 256  # in tokens
# Times --lr, which is set for whole weights. `down` starts at random, and must move far to find the inputs that matter.
_RATES = {"up": 40, "down": 1600}


class Correction(nn.Module):
    """Adds size·up·down to a linear weight, where size is that weight's root mean square."""

    def __init__(self, weight: Tensor, spec: TensorSpec) -> None:
        super().__init__()
        self.is_transposed, self.size = spec.transposed, float(weight.detach().float().square().mean().sqrt())
        outputs, inputs = weight.shape[::-1] if spec.transposed else weight.shape
        self.down, self.up = (
            nn.Parameter(torch.randn(RANK, inputs) / RANK**0.5),
            nn.Parameter(torch.zeros(outputs, RANK)),
        )

    def hook(self, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + (inputs[0].float() @ self.down.T @ (self.size * self.up.T)).to(output.dtype)

    @torch.no_grad()
    def fold_into(self, weight: Tensor) -> None:
        change = (self.size * self.up @ self.down).to(weight.device)
        weight.copy_(weight.float() + (change.T if self.is_transposed else change))


class CorrectionModule(EveryTaskModule):
    """A task's divergence is divided by the root of its first value, so that a light fine-tune is not given up for a heavy one."""

    model: TextModel

    def __init__(
        self,
        model: TextModel,
        specs: Sequence[TensorSpec],
        targets: Mapping[str, tuple[Examples, TokenChances]],
        before: Mapping[str, float],
        lr: float,
        tokens_at_once: int | None,
        **settings: int,
    ) -> None:
        super().__init__({task: tokens for task, (tokens, _) in targets.items()}, **settings)  # type: ignore[arg-type]
        self.__dict__["model"] = model.requires_grad_(False)  # not a submodule: a checkpoint needs only what trains
        torch.manual_seed(self.seed)
        backbone = model.backbone
        self.names, self.chances, self.lr = (
            [spec.name for spec in specs],
            {task: each for task, (_, each) in targets.items()},
            lr,
        )
        corrections = {spec.name: Correction(backbone[spec.name], spec) for spec in specs}
        self.corrections: Any = nn.ModuleList(corrections.values())
        self.weights = {task: (value + 0.01) ** -0.5 for task, value in before.items()}
        layers = model.layers_of(self.names)
        self._hooks = [layer.register_forward_hook(corrections[name].hook) for name, layer in layers]
        self.tokens_at_once, self.automatic_optimization = tokens_at_once, False

    def rows_of(self, task: str) -> int:
        """Every task gets about as many tokens."""
        return max(1, round(self.batch_size * _ROW_TOKENS / self.examples[task].sizes.mean()))

    def on_train_start(self) -> None:
        self.model.to(self.device)

    def _divergences(self, task: str, batch: Batch) -> Tensor:
        """A batch that does not fit goes in pieces, whose activations are computed again in the backward pass."""
        rows, of = batch.indices, partial(self.chances[task].divergences, self.model[task])
        size = max(1, self.tokens_at_once // batch.inputs["input_ids"].shape[1]) if self.tokens_at_once else len(rows)
        if size >= len(rows):
            return of(batch.inputs, rows)
        pieces = (rows[start : start + size] for start in range(0, len(rows), size))
        return torch.cat([checkpoint(of, self.examples[task].batch(own), own, use_reentrant=False) for own in pieces])

    def training_step(self, batch: Mapping[str, Batch], batch_idx: int) -> None:
        optimizer: Any = self.optimizers()
        for task, own in batch.items():  # one task's activations at a time
            divergence = self._divergences(task, own).mean()
            # A layer that no token reached, as in a mixture of experts, still owes DDP a gradient.
            self.manual_backward(
                self.weights[task] * divergence + 0 * sum(each.flatten()[0] for each in self.parameters())
            )
            self.log(f"distil/{task}", divergence, batch_size=self.batch_size)
        for group in optimizer.param_groups:
            group["lr"] = group["rate"] * self.lr * min((batch_idx + 1) / 2, 1 - batch_idx / self.steps)
        optimizer.step()
        optimizer.zero_grad()

    def configure_optimizers(self) -> Any:
        groups = [
            {"params": [getattr(each, factor) for each in self.corrections], "rate": rate}
            for factor, rate in _RATES.items()
        ]
        return torch.optim.Adam(groups, betas=(0.8, 0.99))

    def fold(self) -> dict[str, Tensor]:
        """Returns the changed weights."""
        backbone = self.model.backbone
        for hook in self._hooks:
            hook.remove()
        for name, correction in zip(self.names, self.corrections, strict=True):
            correction.fold_into(backbone[name])
        return {name: backbone[name] for name in self.names}


class LanguageAligner:
    def __init__(self, merged: MergedFolder) -> None:
        require_alignable(merged)
        self.merged = merged

    def run(
        self,
        folder: OutputFolder,
        experts: Mapping[str, Checkpoint],
        texts: Mapping[str, Rows],
        examples: int,
        max_memory: int | str | None,
        trainer: Mapping[str, Any] | None,
        **settings: Any,
    ) -> None:
        """`settings` are steps, lr, batch_size and seed. No more inputs are made than training will read."""
        asked, seed = {"steps": settings["steps"]}, settings["seed"]
        settings["steps"] = STEPS if settings["steps"] is None else settings["steps"]
        specs, longest = self.merged.backbone.specs, _LONGEST_TEXT if texts else LONGEST_SAMPLE
        config = cast(TransformerCheckpoint, self.merged.backbone).config
        tokens_at_once = tokens_that_fit(max_memory, specs.values(), config, RANK, longest)
        run = TrainingRun(folder, trainer, max_epochs=min(1, settings["steps"]))
        device = run.trainer.strategy.root_device
        rows = max(1, settings["steps"]) * settings["batch_size"] * run.trainer.world_size
        amount = _HELD_OUT + examples, (_HELD_OUT + rows) * _ROW_TOKENS
        targets = {
            task: _targets(task, expert, texts.get(task), *amount, task_seed(seed, task), device)
            for task, expert in progress("Running the experts", experts.items())  # one in memory at a time
        }
        model = _for(device, TextModel.of_merged(self.merged).eval())
        held_out = {task: tokens.usable()[::5][:_HELD_OUT] for task, (tokens, _) in targets.items()}

        def divergences(rows: Mapping[str, Sequence[int]] = held_out) -> dict[str, float]:
            return {
                task: chances.divergence(model[task], tokens, rows[task]) for task, (tokens, chances) in targets.items()
            }

        before = divergences()
        for task, (tokens, _) in targets.items():
            tokens.errors |= dict.fromkeys(held_out[task], "held out")
        linear = {
            name: weight
            for name, weight in model.backbone.items()
            if specs[name].role is Role.LINEAR and not specs[name].per_token
        }
        trial = {task: tokens.usable()[:_HELD_OUT] for task, (tokens, _) in targets.items()}
        shift = shift_from_nearest(linear, self.merged.backbone, experts, partial(divergences, trial))
        module = CorrectionModule(
            model, [specs[name] for name in linear], targets, before, tokens_at_once=tokens_at_once, **settings
        )
        facts = {
            **settings,
            "examples": examples,
            "rank": RANK,
            "shift": shift,
            "inputs": {task: "texts" if task in texts else "samples" for task in experts},
        }

        def write(staged: Path) -> None:
            weights = module.fold()
            model.to(device)
            found = {
                task: {"before": before[task], "after": after, "held_out": len(held_out[task])}
                for task, after in divergences().items()
            }
            write_aligned(
                self.merged, staged, weights, {}, facts | {"asked": asked}, "divergence", found, facts["inputs"]
            )

        identity = {
            "inputs": [self.merged.backbone.digest(), [each.fingerprint() for each in texts.values()]],
            "settings": facts,
        }
        run.fit(module, None, identity, write, seed)


def _for(device: torch.device, model: Any) -> Any:
    """A GPU keeps the stored precision, to save memory. Most CPUs are far slower in it."""
    return (model.float() if device.type == "cpu" else model).to(device)


def _targets(
    task: str, expert: Checkpoint, texts: Rows | None, count: int, enough_tokens: int, seed: int, device: torch.device
) -> tuple[Examples, TokenChances]:
    served = _for(device, serve_expert(task, expert))
    tokenizer, network = served.tokenizer(task), served[task]
    if texts is None:
        tokens: Examples = write_samples(network, tokenizer, count, seed, enough_tokens)
    else:
        longest = min(_LONGEST_TEXT, served.max_length(task))
        encode = partial(served.definition(task).encode, tokenizer=tokenizer, max_length=longest, training=True)
        fitting = int((encode(texts.sample(count, seed).inputs).sizes.cumsum() <= enough_tokens).sum())
        tokens = encode(texts.sample(min(count, max(2 * _HELD_OUT, fitting)), seed).inputs)
        tokens.report(f"The texts of '{task}'")
    require(len(tokens.usable()) >= 10, f"'{task}' has under 10 texts. Give more, or none to use its own samples.")
    return tokens, TokenChances.of(network, tokens)
