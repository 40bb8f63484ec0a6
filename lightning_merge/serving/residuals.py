"""Serves the models whose backbone differs from task to task, or from input to input."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from lightning_merge.errors import require
from lightning_merge.models.task_router import TaskRouter
from lightning_merge.serving.model import MultiTaskModel
from lightning_merge.store.merged import MergedFolder
from lightning_merge.store.residuals import ROUTER_FILE, read_residual, task_weight


def attach_residuals(model: MultiTaskModel, merged: MergedFolder) -> None:
    residuals = {name: read_residual(merged.path, name) for name in merged.record.get("residuals", ())}
    if not residuals:
        return
    require(
        residuals.keys() <= model.backbone.keys(),
        f"{merged.path} has fused layers, which cannot be served. Export a task.",
    )
    if not merged.is_routed:
        model.before_task = _TaskSwitcher(model, merged, residuals)
    elif (merged.path / ROUTER_FILE).exists():
        model.before_task = _ResidualMixer(
            model, residuals, TaskRouter.from_state(load_file(merged.path / ROUTER_FILE))
        )
    else:
        require(merged.record.get("unfinished"), f"{merged.path / ROUTER_FILE} is missing. Copy the model again.")


class _TaskSwitcher:
    """EMR: rewrites the one backbone in place when the task changes."""

    def __init__(
        self, model: MultiTaskModel, merged: MergedFolder, residuals: Mapping[str, Mapping[str, Tensor]]
    ) -> None:
        self.model, self.residuals, self.specs = model, residuals, merged.backbone.specs
        self.shared = {name: model.backbone[name].detach().clone() for name in residuals}
        self.current: str | None = None

    @torch.no_grad()
    def __call__(self, task: str, batch: Any) -> None:
        if task != self.current:
            backbone, self.current = self.model.backbone, None
            for name, residual in self.residuals.items():
                backbone[name].data.copy_(
                    task_weight(self.shared[name], residual, self.model.index(task), self.specs[name])
                )
            self.current = task


class _ResidualMixer:
    """Twin-Merging: adds Σ wᵢ·upᵢ·downᵢ·x to each linear layer, with w from the router for each input."""

    def __init__(
        self, model: MultiTaskModel, residuals: Mapping[str, Mapping[str, Tensor]], router: TaskRouter
    ) -> None:
        self.model, self.router = model, router.eval()
        self.weights: Tensor | None = None
        model.run_layers_per_item()
        for name, layer in model.layers_of(residuals):
            layer.register_forward_hook(partial(self._add, residuals[name]))

    def __call__(self, task: str, batch: Any) -> None:
        self.weights = None
        with torch.no_grad():
            features = self.model.features(task, batch).float()
            self.weights = self.model.per_item(self.router.to(features.device)(features).softmax(1), batch)

    def _add(self, residual: Mapping[str, Tensor], module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if self.weights is None:
            return output
        up, down = residual["up"].to(output), residual["down"].to(output)
        codes = torch.einsum("bli,tri->bltr", inputs[0].reshape(len(self.weights), -1, down.shape[2]), down)
        return output + torch.einsum("bltr,tor->blo", codes * self.weights.to(output)[:, None, :, None], up).view(
            output.shape
        )
