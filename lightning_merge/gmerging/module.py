"""G-Merging's second stage: adapters that make a merged encoder imitate each expert."""

import inspect
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from lightning_merge import defaults
from lightning_merge.checkpoints.gnn import GnnCheckpoint
from lightning_merge.checkpoints.opening import Experts
from lightning_merge.errors import UserError, require
from lightning_merge.gmerging.inputs import GMergingInputs
from lightning_merge.gmerging.output import write_gmerged
from lightning_merge.models.adapters import Adapter
from lightning_merge.models.gnn import Encoder
from lightning_merge.models.twd import twd
from lightning_merge.outputs import OutputFolder
from lightning_merge.ownership import OutputKind
from lightning_merge.serving.molecule import load_encoder
from lightning_merge.settings import require_positive
from lightning_merge.tasks.molecules.examples import Molecules
from lightning_merge.tasks.molecules.modality import MOLECULES
from lightning_merge.tasks.molecules.structures import AS_WRITTEN
from lightning_merge.training.batches import Batch
from lightning_merge.training.every_task import EveryTaskModule, task_seed
from lightning_merge.training.run import TrainingRun

SETTINGS = ("rank", "steps", "lr", "batch_size", "seed", "md_weight", "twd_weight", "refit")
_CALIBRATION_MOLECULES = 1024
_BATCH_STATISTICS_SHARE = {"gcn": 0.4, "gin": 0.9}  # of the steps. Under fixed statistics, a GIN's adapters learn badly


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
        rank: int = defaults.ADAPTER_RANK,
        steps: int = defaults.ADAPTER_STEPS,
        lr: float = defaults.ADAPTER_LR,
        batch_size: int = defaults.TRAINING_BATCH,
        md_weight: float = defaults.LOSS_WEIGHT,
        twd_weight: float = defaults.LOSS_WEIGHT,
        seed: int = 0,
        refit: bool = True,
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
        self.rank, self.lr, self.md_weight, self.twd_weight = rank, lr, md_weight, twd_weight
        self.refit = refit  # of the heads, when the model is saved
        self._inputs: GMergingInputs | None = None

    @classmethod
    def for_experts(cls, experts: Experts | GMergingInputs, base: str | Path | None = None, **options: Any) -> Self:
        """The module for one epoch of `Trainer.fit`. The arguments are those of `gmerge`, without the Trainer's and `out`."""
        settings = {name: options.pop(name, inspect.signature(cls).parameters[name].default) for name in SETTINGS}
        require_positive(**{name: settings[name] for name in ("rank", "steps", "lr", "batch_size")})
        inputs = experts if isinstance(experts, GMergingInputs) else GMergingInputs(experts, base, **options)
        molecules = {}
        for name, rows in inputs.rows.items():
            sample = rows.sample(settings["steps"] * settings["batch_size"], settings["seed"])
            molecules[name] = MOLECULES.encode(
                sample.inputs, cache=True, form=(inputs.experts[name].task or {}).get("form", AS_WRITTEN)
            )
            molecules[name].report(f"The molecules of '{name}'")
        encoders = {name: load_encoder(expert) for name, expert in inputs.experts.items()}
        module = cls(load_encoder(cast(GnnCheckpoint, inputs.coarse.backbone)), encoders, molecules, **settings)
        module._inputs = inputs
        return module

    def save(self, out: str | Path, overwrite: bool = False) -> Path:
        """Writes the model, as `gmerge` does. On several ranks, only the first writes."""
        if self._inputs is None:
            raise UserError("Only a module from GMergingModule.for_experts knows the experts' heads, and can be saved.")
        if self.global_rank == 0:
            with OutputFolder(out, OutputKind.MERGED, overwrite, self._inputs.files).build() as folder:
                settings = {name: getattr(self, name) for name in SETTINGS}
                write_gmerged(folder, self._inputs, self.adapters, self.examples, settings)
        return Path(out).expanduser()

    def on_train_batch_start(self, batch: Mapping[str, Batch], batch_idx: int) -> None:
        # Batch statistics make the early steps easy. The later ones train under the statistics that will be served.
        switch = int(_BATCH_STATISTICS_SHARE[self.merged.conv] * self.trainer.estimated_stepping_batches)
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


def train_adapters(
    inputs: GMergingInputs,
    folder: OutputFolder,
    settings: Mapping[str, Any],
    trainer: Mapping[str, Any] | None,
    checkpoint_every: int,
) -> None:
    """The work of `gmerge`. `settings` are GMergingModule's."""
    run = TrainingRun(folder, trainer, max_epochs=1, accelerator=MOLECULES.device())
    module = GMergingModule.for_experts(inputs, **settings)
    identity = {
        "inputs": [inputs.coarse.backbone.digest(), {name: each.digest() for name, each in inputs.experts.items()}],
        "molecules": [each.fingerprint() for each in inputs.rows.values()],
        "settings": settings,
    }
    write = partial(
        write_gmerged, inputs=inputs, adapters=module.adapters, molecules=module.examples, settings=settings
    )
    run.fit(module, None, identity, write, module.seed, checkpoint_every)
