"""Fine-tuning a GNN on molecules."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from lightning_merge.checkpoints.gnn import GnnCheckpoint, write_gnn
from lightning_merge.errors import require
from lightning_merge.experts.module import ExpertModule
from lightning_merge.models.gnn import Predictor
from lightning_merge.models.graphs import GraphBatch
from lightning_merge.serving.molecule import load_encoder
from lightning_merge.tasks.molecules.modality import MOLECULES
from lightning_merge.tasks.rows import Rows
from lightning_merge.tasks.task import Task


class MoleculeExpertModule(ExpertModule):
    """Hu et al.'s protocol: Adam at a constant rate, on the labels that were measured."""

    model: Predictor
    modality = MOLECULES
    _settings: ClassVar[set[str]] = {"lr", "weight_decay", "dropout"}

    def __init__(self, model: Predictor, task: Task, lr: float = MOLECULES.lr, weight_decay: float = 0.0) -> None:
        super().__init__(model, task)
        self.lr, self.weight_decay = lr, weight_decay

    @classmethod
    def from_base(cls, base: GnnCheckpoint, task: Task, rows: Rows, dropout: float = 0.5, **settings: float) -> Self:
        require(0 <= dropout < 1, f"--dropout must be from 0 to below 1, not {dropout}.")
        model = Predictor(task.outputs, **base.network, dropout=dropout)
        model.load_state_dict({**model.state_dict(), **load_encoder(base).state_dict()})
        return cls(model, task.scaled_to(rows.targets), **settings)

    def trainer_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"max_epochs": 100, "accelerator": MOLECULES.device()}

    def forward(self, graphs: GraphBatch) -> Tensor:
        return self.model.head(self.model.pooled(graphs))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.lr, weight_decay=self.weight_decay, fused=True)

    def describe_network(self) -> dict[str, Any]:
        return dict(self.model.describe())

    def write_network(self, folder: Path) -> None:
        write_gnn(folder, self.describe_network(), self.model.state_dict())
