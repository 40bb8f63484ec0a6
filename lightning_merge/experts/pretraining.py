"""Self-supervised pre-training of a molecular encoder."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.nn import functional

from lightning_merge.checkpoints.gnn import write_gnn
from lightning_merge.errors import require, unknown
from lightning_merge.models.gnn import ELEMENTS, MASKED_ATOM, Encoder
from lightning_merge.models.graphs import GraphBatch
from lightning_merge.outputs import OutputFolder
from lightning_merge.reporting import note
from lightning_merge.tables.columns import Inputs, read_columns
from lightning_merge.tables.table import Table
from lightning_merge.tasks.catalog import data_root, find_built_in, load_splits
from lightning_merge.tasks.molecules.examples import Molecules, cached
from lightning_merge.tasks.molecules.featurise import identify
from lightning_merge.tasks.molecules.modality import MOLECULES
from lightning_merge.tasks.public.moleculenet import MOLECULENET, OGB, MoleculeNet
from lightning_merge.tasks.rows import Rows, Split
from lightning_merge.training.batches import Steps, epoch_steps
from lightning_merge.training.run import TrainingRun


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


def training_molecules(tasks: Sequence[str], train: str | None, inputs: Sequence[str] | None, data: str | None) -> Rows:
    """Each molecule once, however it is spelled, and none that a task validates or tests on."""
    root = data_root(data)
    candidates = read_columns(Table(train, inputs or MOLECULES.default_inputs), 1)[0] if train else []
    held_out: list[Inputs] = []
    for name in tasks:
        known = find_built_in(name)
        if not isinstance(known, MoleculeNet):
            raise unknown("molecule task", name, [*MOLECULENET, *OGB])
        for split, rows in load_splits(known.task(root), root, get_args(Split)).items():
            (candidates if split == "train" else held_out).extend(rows.inputs)
    keys = cached(identify, [smiles for (smiles,) in candidates + held_out])["hashes"][:, 1].tolist()
    barred = {0, *keys[len(candidates) :]}
    chosen = {key: each for key, each in zip(keys, candidates, strict=False) if key not in barred}
    require(chosen, "None of the molecules can be used. Check --inputs.")
    note(f"Using {len(chosen)} of {len(candidates)} molecules; the rest are repeats, unreadable or held out.")
    return Rows.unlabelled(list(chosen.values()))


def train_encoder(
    folder: OutputFolder,
    network: tuple[Any, int, int],
    rows: Rows,
    tasks: list[str] | None,
    settings: Mapping[str, Any],
    trainer: Mapping[str, Any] | None,
    checkpoint_every: int,
) -> None:
    """`network` is the convolution's name, the number of layers and the width. `settings` are AtomMaskingModule's."""
    molecules = MOLECULES.encode(rows.inputs, cache=True)
    torch.manual_seed(settings["seed"])
    encoder = Encoder(*network)
    module = AtomMaskingModule(encoder, molecules, **settings)
    config = {**encoder.describe(), "pretraining": {**settings, "tasks": tasks, "molecules": len(rows)}}
    run = TrainingRun(folder, trainer, max_epochs=10, accelerator=MOLECULES.device())
    identity = {"settings": config, "rows": rows.fingerprint()}
    run.fit(
        module,
        None,
        identity,
        lambda staged: write_gnn(staged, config, encoder.state_dict()),
        settings["seed"],
        checkpoint_every,
    )
