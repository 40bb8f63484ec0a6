from pathlib import Path
from typing import Any

from lightning_merge import defaults
from lightning_merge.outputs import OutputFolder
from lightning_merge.ownership import OutputKind
from lightning_merge.reporting import note
from lightning_merge.settings import require_positive
from lightning_merge.tables.objects import TableInput, as_file


def finetune(
    task: str,
    base: str,
    out: str,
    *,
    data: str | None = None,
    train: TableInput | None = None,
    validation: TableInput | None = None,
    test: TableInput | None = None,
    inputs: list[str] | None = None,
    labels: list[str] | None = None,
    objective: str | None = None,
    log: list[str] | None = None,
    split_by: str | None = None,
    folds: int | None = None,
    standardise: bool | None = None,
    fingerprints: bool | None = None,
    max_train_examples: int | None = None,
    max_length: int | None = None,
    batch_size: int = defaults.TRAINING_BATCH,
    lr: float | None = None,
    weight_decay: float | None = None,
    warmup: float | None = None,
    lora_rank: int | None = None,
    dropout: float | None = None,
    seed: int = 0,
    head_seed: int | None = None,
    checkpoint_every: int = defaults.LONG_CHECKPOINT_EVERY,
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
        train: Your own table. Without --validation or --test, those rows are held out of it.
        validation: A table on which the best checkpoint is chosen.
        test: A table for evaluate to report on.
        inputs: One or two text columns, a column of words, a question and its passage, or the SMILES column.
        labels: The label columns. With neither these nor --inputs, a language model learns text, prompt and completion, or messages.
        objective: The kind of task: classes, binary (yes or no, for any number of labels), number, tokens, span or next_token. By
            default, judged from the labels.
        log: Molecules only: label columns to learn as logarithms, such as IC50s. Predictions stay in their units.
        split_by: For your table of molecules: scaffold (the default), random, cluster, or a column of dates, of numbers
            or of train, validation and test.
        folds: For your table of molecules: first cross-validate over this many folds.
        standardise: For your table of molecules: keep each one's neutral parent, without its salt. By default true.
        fingerprints: Molecules only: blend the network with a kernel on the training molecules' fingerprints, which the
            expert then holds. predict --domain needs them. By default true for your own table.
        max_train_examples: Train on a random sample of this many rows.
        max_length: Text only: cut longer inputs to this many tokens. By default the model's limit, up to 512.
        batch_size: Examples per step on each device.
        lr: The learning rate. By default 2e-5 for text and 1e-3 for molecules.
        weight_decay: By default 0.01 for text and 0 for molecules.
        warmup: Text only: the share of steps over which the learning rate rises. By default 0.06.
        lora_rank: Language models only: train a PEFT LoRA adapter of this rank, by default at a rate of 2e-4.
        dropout: Molecules only: the dropout rate. By default 0.5.
        seed: Seeds the order of rows and dropout. The splits do not depend on it.
        head_seed: Seeds the new head. By default --seed and the task's name: heads that start alike merge badly.
        checkpoint_every: Steps between the checkpoints that a killed run continues from.
        trainer: Arguments of Lightning's Trainer.
        overwrite: Replace the model at --out, or an unfinished run with other settings.
        trust_remote_code: Run Python code that the base brings with it.
    """
    from lightning_merge.checkpoints.opening import open_checkpoint
    from lightning_merge.experts.finetuning import train_expert

    require_positive(checkpoint_every=checkpoint_every)
    train, validation, test = map(as_file, (train, validation, test))
    origin = open_checkpoint(base, None, trust_remote_code, data)
    folder = OutputFolder(
        out, OutputKind.EXPERT, overwrite, [*origin.files(), *filter(None, (train, validation, test))]
    )
    options: dict[str, Any] = {"data": data, "train": train, "validation": validation, "test": test}
    options |= {"inputs": inputs, "labels": labels, "objective": objective, "max_train_examples": max_train_examples}
    options |= {"lr": lr, "weight_decay": weight_decay, "warmup": warmup, "dropout": dropout, "max_length": max_length}
    options |= {"batch_size": batch_size, "seed": seed, "head_seed": head_seed}
    options |= {
        "log": log,
        "split_by": split_by,
        "standardise": standardise,
        "fingerprints": fingerprints,
        "lora_rank": lora_rank,
    }
    train_expert(task, origin, folder, trainer or {}, checkpoint_every, folds, **options)
    note(f"Wrote {out}. Next: lightning-merge evaluate --model {out}")
    return Path(out).expanduser()
