"""Distillation: trains the merged linear weights so that each task's activations match its expert's."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import Adafactor

from lightning_merge.alignment.head_input import join
from lightning_merge.alignment.refit import StateMap
from lightning_merge.alignment.targets import ExpertTargets
from lightning_merge.devices import send
from lightning_merge.serving.model import MultiTaskModel
from lightning_merge.training.batches import Batch
from lightning_merge.training.every_task import EveryTaskModule

_MAP_RIDGE, _MAP_INPUTS = 1.0, 160
_BIAS_RATE = 40  # times the weights': a bias moves its output far less than a row of weights does


class DistilModule(EveryTaskModule):
    """Matches what each head reads, and its logits, to its expert's. Each error is relative to the expert's variance.

    The states pass through a fixed affine map first. Without one, the backbone could give each expert's state only by
    guessing the task from the input, and it would learn to do that from what is odd about the probes.

    `lean` saves memory: Adafactor keeps no copy of the weights, and only one task's activations exist at a time.
    """

    def __init__(
        self,
        model: MultiTaskModel,
        names: Sequence[str],
        biases: Sequence[Tensor],
        expert_targets: Mapping[str, ExpertTargets],
        steps: int,
        lr: float,
        batch_size: int,
        logit_weight: float,
        seed: int,
        lean: bool = False,
    ) -> None:
        super().__init__({task: targets.tokens for task, targets in expert_targets.items()}, steps, batch_size, seed)
        self.__dict__["model"] = model.requires_grad_(False)  # not a submodule: a checkpoint needs only what trains
        backbone = model.backbone
        self.weights = nn.ParameterList(backbone[name].requires_grad_() for name in names)
        self.biases = nn.ParameterList(each.requires_grad_() for each in biases)  # each of one task
        self.expert_targets, self.lr, self.logit_weight = expert_targets, lr, logit_weight
        self.lean = lean
        self.state_maps = {
            task: targets.fit_map(model[task], _MAP_RIDGE, _MAP_INPUTS)
            for task, targets in expert_targets.items()
            if steps
        }
        self.variances = {
            task: [
                float(each.var(0, correction=0).mean()) + 1e-8
                for each in join([targets.expert[index] for index in targets.training])
            ]
            for task, targets in expert_targets.items()
        }

    model: MultiTaskModel

    def on_train_start(self) -> None:
        self.model.to(self.device)
        self.state_maps = {
            task: StateMap(*(part.to(self.device) for part in each)) for task, each in self.state_maps.items()
        }

    def _loss(self, task: str, batch: Batch) -> Tensor:
        targets = self.expert_targets[task]
        ours = join(targets.head_input.capture(self.model[task], batch.inputs, self.state_maps[task]))
        wanted = join([targets.expert[index] for index in batch.indices])
        states, logits = (
            (own - send(target, self.device)).square().mean() / variance
            for own, target, variance in zip(ours, wanted, self.variances[task], strict=True)
        )
        return states + self.logit_weight * logits

    def training_step(self, batch: Mapping[str, Batch], batch_idx: int) -> Tensor:
        loss = partial(checkpoint, self._loss, use_reentrant=False) if self.lean else self._loss
        losses = {f"distil/{task}": loss(task, each) for task, each in batch.items()}
        self.log_dict(losses, batch_size=self.batch_size)
        # A weight that no task uses, such as a pooler under token heads, still owes DDP a gradient.
        return torch.stack(list(losses.values())).sum() + 0 * sum(weight.flatten()[0] for weight in self.parameters())

    def configure_optimizers(self) -> Any:
        groups: Any = [{"params": self.weights}]
        groups += [{"params": self.biases, "lr": _BIAS_RATE * self.lr}] if self.biases else []
        if self.lean:
            optimizer = Adafactor(groups, lr=self.lr, relative_step=False, scale_parameter=False)
        else:
            optimizer = torch.optim.Adam(groups, lr=self.lr, betas=(0.8, 0.999), fused=True)
        warmup = max(1, self.steps // 10)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / warmup, 1 - step / max(1, self.steps))
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
