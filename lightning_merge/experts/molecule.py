"""Fine-tuning a GNN on molecules."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_merge.checkpoints.gnn import GnnCheckpoint, write_gnn
from lightning_merge.errors import require
from lightning_merge.experts.module import ExpertModule
from lightning_merge.models.gnn import Predictor
from lightning_merge.models.graphs import GraphBatch
from lightning_merge.serving.molecule import load_encoder
from lightning_merge.tasks.molecules.examples import Molecules
from lightning_merge.tasks.rows import Rows
from lightning_merge.tasks.task import Task


class MoleculeExpertModule(ExpertModule):
    """Hu et al.'s protocol: Adam at a constant rate, on the labels that were measured."""

    model: Predictor

    def __init__(self, model: Predictor, task: Task, lr: float = 1e-3, weight_decay: float = 0.0) -> None:
        super().__init__(model, task)
        self.lr, self.weight_decay = lr, weight_decay

    @classmethod
    def from_base(
        cls, base: GnnCheckpoint, task: Task, rows: Rows, dropout: float = 0.5, **settings: float
    ) -> "MoleculeExpertModule":
        """The base's encoder under a new head, for training on `rows`."""
        require(0 <= dropout < 1, f"--dropout must be from 0 to below 1, not {dropout}.")
        model = Predictor(task.outputs, **base.network, dropout=dropout)
        model.load_state_dict({**model.state_dict(), **load_encoder(base).state_dict()})
        return cls(model, task.scaled_to(rows.targets), **settings)

    def encode(self, rows: Rows) -> Molecules:
        return Molecules.encode([smiles for (smiles,) in rows.inputs], cache=True)

    def forward(self, graphs: GraphBatch) -> Tensor:
        return self.model.head(self.model.pooled(graphs))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.lr, weight_decay=self.weight_decay, fused=True)

    def describe_network(self) -> dict[str, Any]:
        return dict(self.model.describe())

    def write_network(self, folder: Path) -> None:
        write_gnn(folder, self.describe_network(), self.model.state_dict())
