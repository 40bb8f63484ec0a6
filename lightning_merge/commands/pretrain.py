from pathlib import Path
from typing import Any, Literal

from lightning_merge.errors import UserError, require, unknown
from lightning_merge.outputs import OutputFolder
from lightning_merge.ownership import OutputKind
from lightning_merge.reporting import note
from lightning_merge.settings import require_positive


def pretrain(
    out: str,
    *,
    tasks: list[str] | None = None,
    train: str | None = None,
    inputs: list[str] | None = None,
    data: str | None = None,
    conv: Literal["gin", "gcn"] = "gin",
    layers: int = 5,
    width: int = 300,
    mask_rate: float = 0.15,
    max_train_examples: int | None = None,
    batch_size: int = 64,
    lr: float = 1e-3,
    seed: int = 0,
    checkpoint_every: int = 500,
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
    import torch

    from lightning_merge.checkpoints.gnn import write_gnn
    from lightning_merge.experts.pretraining import AtomMaskingModule
    from lightning_merge.models.gnn import Encoder
    from lightning_merge.tasks.molecules.examples import Molecules
    from lightning_merge.tasks.rows import Rows
    from lightning_merge.training.run import TrainingRun, graph_accelerator

    require_positive(layers=layers, width=width, batch_size=batch_size, lr=lr, mask_rate=mask_rate)
    require_positive(max_train_examples=max_train_examples, checkpoint_every=checkpoint_every)
    require(mask_rate < 1, f"--mask_rate is a share of the atoms, below 1, not {mask_rate}.")
    require(tasks or train, "Give molecules with --tasks or --train.")
    require(len(inputs or ()) <= 1, "Name one SMILES column with --inputs.")
    folder = OutputFolder(out, OutputKind.ENCODER, overwrite, [train] if train else [])
    smiles = _training_molecules(tasks or [], train, inputs or ["smiles"], data)
    rows = Rows.unlabelled([(each,) for each in smiles]).sample(max_train_examples, seed)
    molecules = Molecules.encode([each for (each,) in rows.inputs], cache=True)
    torch.manual_seed(seed)
    encoder = Encoder(conv, layers, width)
    settings = {"mask_rate": mask_rate, "lr": lr, "batch_size": batch_size, "seed": seed}
    module = AtomMaskingModule(encoder, molecules, **settings)  # type: ignore[arg-type]
    config = {**encoder.describe(), "pretraining": {**settings, "tasks": tasks, "molecules": len(rows)}}
    run = TrainingRun(folder, trainer, max_epochs=10, accelerator=graph_accelerator())
    identity = {"settings": config, "rows": rows.fingerprint()}
    run.fit(
        module, None, identity, lambda staged: write_gnn(staged, config, encoder.state_dict()), seed, checkpoint_every
    )
    note(f"Wrote {out}. Next: lightning-merge finetune --base {out} --task TASK --out DIR")
    return Path(out).expanduser()


def _training_molecules(tasks: list[str], train: str | None, inputs: list[str], data: str | None) -> list[str]:
    """Each molecule once, however it is spelled, and none that a task validates or tests on."""
    from lightning_merge.tables.table import Table
    from lightning_merge.tasks.catalog import MOLECULE_SETS, built_in_name, built_in_task, data_root, load_splits
    from lightning_merge.tasks.molecules.examples import cached
    from lightning_merge.tasks.molecules.featurise import identify
    from lightning_merge.tasks.rows import read_columns

    root = data_root(data)
    candidates = [each for (each,) in read_columns(Table(train, inputs), 1)[0]] if train else []
    held_out: list[str] = []
    for name in tasks:
        known = built_in_name(name)
        if known not in MOLECULE_SETS:
            raise unknown("molecule task", name, MOLECULE_SETS)
        for split, rows in load_splits(built_in_task(known, root), root, ("train", "selection", "test")).items():
            (candidates if split == "train" else held_out).extend(each for (each,) in rows.inputs)
    keys = cached(identify, candidates + held_out)["hashes"][:, 1].tolist()
    barred = {0, *keys[len(candidates) :]}
    chosen = {key: each for key, each in zip(keys, candidates, strict=False) if key not in barred}
    if not chosen:
        raise UserError("None of the molecules can be used. Check --inputs.")
    note(f"Using {len(chosen)} of {len(candidates)} molecules; the rest are repeats, unreadable or held out.")
    return list(chosen.values())
