"""The second stage of the methods that need data: AdaMerging, Twin-Merging's router, and multi-task training."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn import functional

from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.defaults import INFERENCE_BATCH
from lightning_merge.errors import require, warn
from lightning_merge.methods.with_data import TrainedMethod
from lightning_merge.models.task_router import TaskRouter
from lightning_merge.serving.model import MultiTaskModel
from lightning_merge.store.merged import MergedFolder
from lightning_merge.store.residuals import ROUTER_FILE
from lightning_merge.store.rewriting import copy_with
from lightning_merge.tasks.examples import Examples
from lightning_merge.training.batches import Batch
from lightning_merge.training.every_task import EveryTaskModule


class TrainedMergeModule(EveryTaskModule):
    def __init__(
        self,
        model: MultiTaskModel,
        examples: Mapping[str, Examples],
        method: TrainedMethod,
        targets: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__(examples, method.steps, method.batch_size, 0, targets)
        self.lr = method.lr
        self.__dict__["model"] = model.float()  # not a submodule: it is not what DDP averages or a checkpoint saves

    model: MultiTaskModel

    def on_train_start(self) -> None:
        self.model.to(self.device)

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), lr=self.lr)

    def write(self, coarse: MergedFolder, folder: Path) -> dict[str, Any]:
        """Writes the finished model, and returns what training found."""
        raise NotImplementedError


class AdaMergingModule(TrainedMergeModule):
    def __init__(
        self,
        model: MultiTaskModel,
        examples: Mapping[str, Examples],
        method: TrainedMethod,
        base: Checkpoint,
        experts: Mapping[str, Checkpoint],
        names: list[str],
    ) -> None:
        tasks = {task: model.definition(task) for task in examples}
        classifiers = {
            name: examples[name] for name, task in tasks.items() if task.entropy(torch.zeros(1, task.outputs))
        }
        require(classifiers, "adamerging minimises the entropy of class predictions, and no expert is a classifier.")
        for task in examples.keys() - classifiers.keys():
            warn(
                f"adamerging: '{task}' predicts numbers, which have no entropy. It is merged, but nothing protects it."
            )
        super().__init__(model, classifiers, method)
        self.names = [name for name in names if isinstance(model.backbone.get(name), nn.Parameter)]
        self.origins, self.vectors = [], []
        for name in self.names:
            rows = slice(min(each.specs[name].rows for each in (base, *experts.values())))
            self.origins.append(base.read(name, rows).float())
            self.vectors.append(
                torch.stack([each.read(name, rows).float() - self.origins[-1] for each in experts.values()])
            )
        self.coefficients = nn.Parameter(torch.full((len(self.names), len(experts)), method.scale))

    def on_train_start(self) -> None:
        super().on_train_start()
        self.origins, self.vectors = (
            [each.to(self.device) for each in group] for group in (self.origins, self.vectors)
        )

    @torch.no_grad()
    def _set_weights(self) -> list[Tensor]:
        self.coefficients.clamp_(0, 1)
        backbone = self.model.backbone
        weights = [backbone[name] for name in self.names]
        for weight, origin, vectors, coefficients in zip(
            weights, self.origins, self.vectors, self.coefficients, strict=True
        ):
            weight[: len(origin)] = origin + torch.tensordot(coefficients.to(origin.device), vectors, 1)
        return weights

    def training_step(self, batch: Mapping[str, Batch], batch_idx: int) -> Tensor:
        weights = self._set_weights()
        entropies: Any = [
            self.model.definition(task).entropy(self.model.outputs(task, each.inputs)) for task, each in batch.items()
        ]
        entropy = torch.stack(entropies).sum()
        self.log("train/entropy", entropy, batch_size=self.batch_size)
        # A coefficient's gradient is its tensor's gradient along that task vector.
        gradients = torch.autograd.grad(entropy, weights, materialize_grads=True)
        slopes = [
            vectors.flatten(1) @ gradient[: vectors.shape[1]].flatten()
            for vectors, gradient in zip(self.vectors, gradients, strict=True)
        ]
        return (self.coefficients * torch.stack(slopes)).sum()

    def write(self, coarse: MergedFolder, folder: Path) -> dict[str, Any]:
        copy_with(coarse, folder, dict(zip(self.names, self._set_weights(), strict=True)), {})
        return {"coefficients": dict(zip(self.names, self.coefficients.tolist(), strict=True))}


class MultiTaskModule(TrainedMergeModule):
    def __init__(
        self,
        model: MultiTaskModel,
        examples: Mapping[str, Examples],
        method: TrainedMethod,
        targets: Mapping[str, Tensor],
    ) -> None:
        super().__init__(model, examples, method, targets)
        self.trained = model.train()
        self.lr = method.lr or model.modality.lr

    def training_step(self, batch: Mapping[str, Batch], batch_idx: int) -> Tensor:
        losses = {}
        for task, (outputs, targets) in zip(batch, self.model.joint_outputs(batch), strict=True):
            losses[f"train/{task}"] = self.model.definition(task).loss(outputs, targets)
        self.log_dict(losses, batch_size=self.batch_size)
        return torch.stack(list(losses.values())).sum()

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), lr=self.lr, fused=True)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, self.steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def write(self, coarse: MergedFolder, folder: Path) -> dict[str, Any]:
        copy_with(coarse, folder, self.model.backbone, {task: self.model.head(task) for task in self.model.tasks})
        return {}


class TwinRouterModule(TrainedMergeModule):
    @torch.no_grad()
    def __init__(self, model: MultiTaskModel, examples: Mapping[str, Examples], method: TrainedMethod) -> None:
        super().__init__(model, examples, method)
        self.features = {}
        for task, each in examples.items():
            batches = each.inference_batches(INFERENCE_BATCH)
            found = torch.cat([model.features(task, each.batch(indices)).cpu() for indices in batches])
            self.features[task] = found.new_zeros(len(each), found.shape[1])
            self.features[task][[index for indices in batches for index in indices]] = found
        everything = torch.cat([self.features[task][each.usable()] for task, each in examples.items()])
        torch.manual_seed(0)
        self.router = TaskRouter(everything.shape[1], len(model.tasks))
        self.router.mean, self.router.spread = everything.mean(0), everything.std(0, correction=0) + 1e-6

    def _batch(self, task: str, indices: list[int]) -> Batch:
        return Batch(self.features[task][indices], torch.full((len(indices),), self.model.index(task)), tuple(indices))

    def training_step(self, batch: Mapping[str, Any], batch_idx: int) -> Tensor:
        loss = torch.stack(
            [functional.cross_entropy(self.router(each.inputs), each.targets) for each in batch.values()]
        ).mean()
        self.log("train/router_loss", loss, batch_size=self.batch_size)
        return loss

    def write(self, coarse: MergedFolder, folder: Path) -> dict[str, Any]:
        copy_with(coarse, folder, {}, {})
        (folder / ROUTER_FILE).write_bytes(
            save({name: value.cpu() for name, value in self.router.state_dict().items()})
        )
        return {}
