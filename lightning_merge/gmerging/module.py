"""G-Merging's second stage: adapters that make a merged encoder imitate each expert."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_merge.errors import require
from lightning_merge.methods import MethodChoice, method_settings
from lightning_merge.methods.base import MergeMethod
from lightning_merge.models.adapters import Adapter
from lightning_merge.models.gnn import Encoder
from lightning_merge.models.twd import twd
from lightning_merge.tasks.molecules.examples import Molecules
from lightning_merge.training.batches import Batch
from lightning_merge.training.every_task import EveryTaskModule, task_seed

_CALIBRATION_MOLECULES = 1024
_BATCH_STATISTICS_SHARE = 0.4

# Task arithmetic's scale times the number of experts. The authors use 0.11 (GCN) and 0.2 (GIN) for eight.
_TOTAL_SCALE = {"gcn": 0.88, "gin": 1.6}


def coarse_method(method: MethodChoice, conv: str, experts: int) -> MethodChoice:
    """The merge under the adapters, with its defaults filled in."""
    if isinstance(method, MergeMethod):
        return method
    settings = method_settings(method, default="task_arithmetic")
    if settings["name"] == "task_arithmetic" and "reduce" not in settings:
        settings.setdefault("scale", min(1.0, _TOTAL_SCALE[conv] / experts))
    return settings


class GMergingModule(EveryTaskModule):
    """Trains one adapter per expert on the frozen `merged` encoder, from that expert's unlabelled molecules.

    Each step takes a batch for every task. The tasks share no trained parameter and no random stream, so a task's
    adapter is the same whichever others train beside it.
    """

    def __init__(
        self,
        merged: Encoder,
        experts: Mapping[str, Encoder],
        molecules: Mapping[str, Molecules],
        rank: int = 5,
        steps: int = 250,
        lr: float = 0.01,
        batch_size: int = 32,
        md_weight: float = 1.0,
        twd_weight: float = 1.0,
        seed: int = 0,
    ) -> None:
        super().__init__(molecules, steps, batch_size, seed)
        require(
            min(md_weight, twd_weight) >= 0 < max(md_weight, twd_weight),
            "--md_weight or --twd_weight must be above 0, and neither below.",
        )
        self.tasks = list(experts)
        self.merged = merged.requires_grad_(False).eval()
        self.experts: Any = nn.ModuleList(experts.values()).requires_grad_(False).eval()
        self.adapters: Any = nn.ModuleList()
        for task in self.tasks:
            torch.manual_seed(task_seed(seed, task))
            self.adapters.append(Adapter(len(merged.gnns), merged.width, rank))
        self.lr, self.md_weight, self.twd_weight = lr, md_weight, twd_weight

    def on_train_batch_start(self, batch: Mapping[str, Batch], batch_idx: int) -> None:
        # Batch statistics make the early steps easy. The later ones train under the statistics that will be served.
        switch = int(_BATCH_STATISTICS_SHARE * self.trainer.estimated_stepping_batches)
        if self.global_step == switch:
            self._calibrate()
        self.adapters.train(self.global_step < switch)

    def training_step(self, batch: Mapping[str, Batch], batch_idx: int) -> Tensor:
        total = torch.zeros((), device=self.device)
        for task, adapter, expert in zip(self.tasks, self.adapters, self.experts, strict=True):
            graphs = batch[task].inputs
            with torch.no_grad():
                wanted = expert(graphs)
            states, pooled = adapter(self.merged, graphs)
            losses = {"md": (pooled - graphs.mean_pool(wanted[-1])).abs().mean()}
            if self.twd_weight:
                losses["twd"] = twd(states, wanted, graphs).mean(1).sum()
            self.log_dict({f"{name}/{task}": loss for name, loss in losses.items()}, batch_size=len(graphs.sizes))
            total = total + self.md_weight * losses["md"] + self.twd_weight * losses.get("twd", 0.0)
        return total

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.adapters.parameters(), lr=self.lr, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, int(self.trainer.estimated_stepping_batches))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def _calibrate(self) -> None:
        for task, adapter in zip(self.tasks, self.adapters, strict=True):
            sample = self.examples[task].training_batches(len(self.examples[task]), [task_seed(self.seed, task)])[0]
            adapter.calibrate(self.merged, self.examples[task].batch(sample[:_CALIBRATION_MOLECULES]).to(self.device))
