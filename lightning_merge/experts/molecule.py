"""Fine-tuning a GNN on molecules."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from safetensors.torch import save
from torch import Tensor

from lightning_merge.checkpoints.gnn import GnnCheckpoint, write_gnn
from lightning_merge.checkpoints.task_record import FINGERPRINT_FILE
from lightning_merge.defaults import INFERENCE_BATCH
from lightning_merge.errors import require
from lightning_merge.experts.calibration import blend, fit_kernel
from lightning_merge.experts.module import ExpertModule
from lightning_merge.models.gnn import Predictor
from lightning_merge.models.graphs import GraphBatch
from lightning_merge.serving.molecule import load_encoder
from lightning_merge.storage import FORMAT_VERSION
from lightning_merge.tasks.molecules.examples import Molecules
from lightning_merge.tasks.molecules.modality import MOLECULES
from lightning_merge.tasks.rows import Rows
from lightning_merge.tasks.task import Task


class MoleculeExpertModule(ExpertModule):
    """Hu et al.'s protocol: Adam at a constant rate, on the labels that were measured."""

    model: Predictor
    modality = MOLECULES
    _settings: ClassVar[set[str]] = {"lr", "weight_decay", "dropout", "fingerprints"}

    def __init__(
        self,
        model: Predictor,
        task: Task,
        lr: float = MOLECULES.lr,
        weight_decay: float = 0.0,
        fingerprints: bool | None = None,
    ) -> None:
        super().__init__(model, task)
        self.lr, self.weight_decay = lr, weight_decay
        self.fingerprints = (
            bool(task.files) if fingerprints is None else fingerprints
        )  # a public benchmark scores the network alone

    @classmethod
    def from_base(cls, base: GnnCheckpoint, task: Task, rows: Rows, dropout: float = 0.5, **settings: Any) -> Self:
        require(0 <= dropout < 1, f"--dropout must be from 0 to below 1, not {dropout}.")
        model = Predictor(task.outputs, **base.network, dropout=dropout)
        model.load_state_dict({**model.state_dict(), **load_encoder(base).state_dict()})
        return cls(model, task.scaled_to(rows.targets), **settings)

    def trainer_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"max_epochs": 100, "accelerator": MOLECULES.device()}

    def encode(self, rows: Rows) -> Molecules:
        return MOLECULES.encode(rows.inputs, cache=True, form=self.task.form, fingerprints=self.fingerprints)

    def forward(self, graphs: GraphBatch) -> Tensor:
        return self.model.head(self.model.pooled(graphs))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.lr, weight_decay=self.weight_decay, fused=True)

    def describe_network(self) -> dict[str, Any]:
        return dict(self.model.describe())

    def write_network(self, folder: Path) -> None:
        write_gnn(folder, self.describe_network(), self.model.state_dict())
        if self.data is not None and (self.task.files or self.fingerprints):
            self._calibrate(folder)

    @torch.no_grad()
    def _calibrate(self, folder: Path) -> None:
        (training, labels), (selection, targets) = self.data
        was_training, batches = self.model.training, selection.inference_batches(INFERENCE_BATCH)
        self.model.eval()
        outputs = torch.cat([self(selection.batch(rows).to(self.device)).cpu() for rows in batches])
        self.model.train(was_training)
        chosen = [index for rows in batches for index in rows]
        columns = self.task.by_label(outputs, targets[chosen])
        if not self.fingerprints:
            self.task = replace(self.task, calibration=blend(columns, None)[0])
            return
        labels = labels[training.usable()]
        kernel, means = fit_kernel(
            *_fingerprints(training, training.usable()), self.task.by_label(labels[:, : self.task.outputs], labels)
        )
        calibration, weights = blend(columns, (kernel(*_fingerprints(selection, chosen)), means))
        kernel.coefficients *= weights
        self.task = replace(self.task, calibration=calibration)
        (folder / FINGERPRINT_FILE).write_bytes(save(kernel.state_dict(), {"format_version": str(FORMAT_VERSION)}))


def _fingerprints(molecules: Any, rows: list[int]) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(molecules.morgan[rows]), torch.from_numpy(molecules.descriptors[rows])
