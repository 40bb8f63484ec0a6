from pathlib import Path
from typing import Any, Literal

from lightning_merge import defaults
from lightning_merge.errors import require
from lightning_merge.outputs import OutputFolder
from lightning_merge.ownership import OutputKind
from lightning_merge.reporting import note
from lightning_merge.settings import require_positive
from lightning_merge.tables.objects import TableInput, as_file


def pretrain(
    out: str,
    *,
    tasks: list[str] | None = None,
    train: TableInput | None = None,
    inputs: list[str] | None = None,
    data: str | None = None,
    conv: Literal["gin", "gcn"] = "gin",
    layers: int = 5,
    width: int = 300,
    mask_rate: float = 0.15,
    max_train_examples: int | None = None,
    batch_size: int = 64,
    lr: float = defaults.MOLECULE_LR,
    seed: int = 0,
    checkpoint_every: int = defaults.LONG_CHECKPOINT_EVERY,
    trainer: dict[str, Any] | None = None,
    overwrite: bool = False,
) -> Path:
    """Pre-train a molecular encoder without labels, as a base for finetune.

    Args:
        out: The folder to write. After a kill, the same command continues from its last checkpoint.
        tasks: Built-in tasks whose training molecules to use. No molecule that any of them holds out is used.
        train: A table of your own molecules, alone or beside --tasks.
        inputs: Its SMILES column. By default smiles.
        data: The root of the built-in tasks' files. By default $LIGHTNING_MERGE_DATA, or else a download.
        conv: The kind of network.
        layers: How many convolutions.
        width: The size of an atom's state.
        mask_rate: The share of atoms whose element is hidden and predicted.
        max_train_examples: Train on a random sample of this many molecules.
        batch_size: Molecules per step on each device.
        lr: Adam's learning rate.
        seed: Seeds the weights, the order of molecules and the masks.
        checkpoint_every: Steps between the checkpoints that a killed run continues from.
        trainer: Arguments of Lightning's Trainer.
        overwrite: Replace the model at --out, or an unfinished run with other settings.
    """
    from lightning_merge.experts.pretraining import train_encoder, training_molecules

    require_positive(layers=layers, width=width, batch_size=batch_size, lr=lr, mask_rate=mask_rate)
    require_positive(max_train_examples=max_train_examples, checkpoint_every=checkpoint_every)
    require(mask_rate < 1, f"--mask_rate is a share of the atoms, below 1, not {mask_rate}.")
    require(tasks or train, "Give molecules with --tasks or --train.")
    require(len(inputs or ()) <= 1, "Name one SMILES column with --inputs.")
    train = as_file(train)
    folder = OutputFolder(out, OutputKind.ENCODER, overwrite, [train] if train else [])
    rows = training_molecules(tasks or [], train, inputs, data).sample(max_train_examples, seed)
    settings = {"mask_rate": mask_rate, "lr": lr, "batch_size": batch_size, "seed": seed}
    train_encoder(folder, (conv, layers, width), rows, tasks, settings, trainer, checkpoint_every)
    note(f"Wrote {out}. Next: lightning-merge finetune --base {out} --task TASK --out DIR")
    return Path(out).expanduser()
