from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lightning_merge.errors import UserError
from lightning_merge.outputs import OutputFolder
from lightning_merge.ownership import OutputKind
from lightning_merge.reporting import note
from lightning_merge.settings import check_task_name, require_positive

if TYPE_CHECKING:
    from torch import Tensor

    from lightning_merge.tasks.examples import Examples
    from lightning_merge.tasks.rows import Rows


def finetune(
    task: str,
    base: str,
    out: str,
    *,
    data: str | None = None,
    train: str | None = None,
    validation: str | None = None,
    test: str | None = None,
    inputs: list[str] | None = None,
    labels: list[str] | None = None,
    objective: Literal["classes", "number"] | None = None,
    max_train_examples: int | None = None,
    max_length: int | None = None,
    batch_size: int = 32,
    lr: float | None = None,
    weight_decay: float | None = None,
    warmup: float | None = None,
    dropout: float | None = None,
    seed: int = 0,
    head_seed: int | None = None,
    checkpoint_every: int = 500,
    trainer: dict[str, Any] | None = None,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> Path:
    """Fine-tune one expert on a built-in task or on your own table.

    Args:
        task: A built-in task, such as cola or bbbp. With --train, a name of your choice.
        base: The pretrained model: a folder, a weight file or a Hub id.
        out: The folder to write. After a kill, the same command continues from its last checkpoint.
        data: The root of the built-in tasks' files. By default $LIGHTNING_MERGE_DATA, or else a download.
        train: Your own table. What --validation and --test do not give is held out of it.
        validation: Rows that choose the best checkpoint.
        test: Rows that evaluate reports on.
        inputs: One or two text columns, or the SMILES column.
        labels: The label column. Molecules may have several.
        objective: Whether the labels are classes or numbers. By default, judged from their values.
        max_train_examples: Train on a random sample of this many rows.
        max_length: Text only: cut longer inputs to this many tokens. By default the model's limit, up to 512.
        batch_size: Examples per step on each device.
        lr: The learning rate. By default 2e-5 for text and 1e-3 for molecules.
        weight_decay: By default 0.01 for text and 0 for molecules.
        warmup: Text only: the share of steps over which the learning rate rises. By default 0.06.
        dropout: Molecules only: the dropout rate. By default 0.5.
        seed: Seeds the order of rows and dropout. The splits do not depend on it.
        head_seed: Seeds the new head. By default --seed and the task's name: heads that start alike merge badly.
        checkpoint_every: Steps between the checkpoints that a killed run continues from.
        trainer: Arguments of Lightning's Trainer.
        overwrite: Replace the model at --out, or an unfinished run with other settings.
        trust_remote_code: Run Python code that the base brings with it.
    """
    import torch

    from lightning_merge.checkpoints.opening import open_checkpoint
    from lightning_merge.checkpoints.pretrained import resolve_pretrained
    from lightning_merge.store.merged import describe_input
    from lightning_merge.tasks.catalog import data_root, find_task, load_splits
    from lightning_merge.training.batches import ExpertDataModule
    from lightning_merge.training.every_task import task_seed
    from lightning_merge.training.run import TrainingRun

    require_positive(
        batch_size=batch_size, lr=lr, max_train_examples=max_train_examples, checkpoint_every=checkpoint_every
    )
    files = {split: path for split, path in {"train": train, "selection": validation, "test": test}.items() if path}
    origin = open_checkpoint(resolve_pretrained(base, data), trust_remote_code=trust_remote_code)
    folder = OutputFolder(out, OutputKind.EXPERT, overwrite, [*origin.files(), *files.values()])
    root = data_root(data)
    definition = find_task(check_task_name(task), origin.modality, root, files, inputs, labels, objective)
    # A mistake in --test should not wait for the end of training.
    splits = load_splits(definition, root, ["train", "selection", "test"] if test else ["train", "selection"])
    rows, selection = splits["train"].sample(max_train_examples, seed), splits["selection"]
    given = {"lr": lr, "weight_decay": weight_decay, "warmup": warmup, "dropout": dropout, "max_length": max_length}
    settings: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    for key in settings.keys() & ({"dropout"} if origin.modality == "text" else {"warmup", "max_length"}):
        raise UserError(f"--{key} does not apply to {origin.modality} models. Leave it out.")
    torch.manual_seed(task_seed(seed, definition.name) if head_seed is None else head_seed)
    definition = replace(definition, max_length=settings.pop("max_length", None))
    module_class, defaults = _training_setup(origin.modality, trainer)
    module = module_class.from_base(origin, definition, rows, **settings)
    run = TrainingRun(folder, trainer, **defaults)
    module.best_file = folder.staging / "best.safetensors"
    examples = ExpertDataModule(
        _encode(module, rows, "training"), _encode(module, selection, "selection"), batch_size, seed
    )
    settings |= {} if head_seed is None else {"head_seed": head_seed}
    record = {
        "base": describe_input(origin, origin.digest()),
        "settings": {**settings, "batch_size": batch_size, "seed": seed, "examples": len(rows)},
    }
    identity = {**record, "task": module.task.to_record(), "rows": [rows.fingerprint(), selection.fingerprint()]}
    run.fit(module, examples, identity, lambda staged: module.write_expert(staged, record), seed, checkpoint_every)
    note(f"Wrote {out}. Next: lightning-merge evaluate --model {out}")
    return Path(out).expanduser()


def _training_setup(modality: str, trainer: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
    """The module's class, and the Trainer's defaults."""
    from lightning_merge.training.run import default_precision, graph_accelerator

    if modality == "molecule":
        from lightning_merge.experts.molecule import MoleculeExpertModule

        return MoleculeExpertModule, {"max_epochs": 100, "accelerator": graph_accelerator()}
    from lightning_merge.experts.text import TextExpertModule

    return TextExpertModule, {"max_epochs": 3, "gradient_clip_val": 1.0, "precision": default_precision(trainer)}


def _encode(module: Any, rows: "Rows", purpose: str) -> tuple["Examples", "Tensor"]:
    examples = module.encode(rows)
    examples.report(f"The {purpose} rows")
    return examples, rows.targets
