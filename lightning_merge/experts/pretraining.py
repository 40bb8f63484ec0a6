"""Self-supervised pre-training of a molecular encoder."""

from dataclasses import replace

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.nn import functional

from lightning_merge.models.gnn import ELEMENTS, MASKED_ATOM, Encoder
from lightning_merge.models.graphs import GraphBatch
from lightning_merge.tasks.molecules.examples import Molecules
from lightning_merge.training.batches import Steps, epoch_steps


class AtomMaskingModule(LightningModule):
    """Hides a share of the atoms, and predicts their elements from their surroundings (Hu et al., 2020)."""

    def __init__(
        self, encoder: Encoder, molecules: Molecules, mask_rate: float, lr: float, batch_size: int, seed: int
    ) -> None:
        super().__init__()
        self.model, self.decoder = encoder.train(), nn.Linear(encoder.width, ELEMENTS)
        self.molecules, self.mask_rate, self.lr, self.batch_size, self.seed = molecules, mask_rate, lr, batch_size, seed

    def train_dataloader(self) -> Steps:
        molecules = self.molecules
        return epoch_steps(
            self.trainer, lambda epoch: molecules.training_batches(self.batch_size, [self.seed, epoch]), molecules.batch
        )

    def training_step(self, graphs: GraphBatch, batch_idx: int) -> Tensor:
        count = len(graphs.atoms)
        hidden = torch.randperm(count, device=self.device)[: max(1, round(self.mask_rate * count))]
        atoms = graphs.atoms.clone()
        atoms[hidden] = atoms.new_tensor([MASKED_ATOM, 0])
        logits = self.decoder(self.model(replace(graphs, atoms=atoms))[-1][hidden])
        elements = graphs.atoms[hidden, 0]
        loss = functional.cross_entropy(logits, elements)
        self.log_dict(
            {"train/loss": loss, "train/accuracy": (logits.argmax(1) == elements).float().mean()},
            batch_size=len(hidden),
        )
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.lr, fused=True)
