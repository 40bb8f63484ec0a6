from pathlib import Path
from typing import Any

from lightning_merge import defaults
from lightning_merge.errors import UserError, require
from lightning_merge.outputs import OutputFolder
from lightning_merge.ownership import OutputKind
from lightning_merge.reporting import note
from lightning_merge.settings import named_values, require_positive
from lightning_merge.tables.objects import TableInput, named_files


def align(
    model: str,
    out: str,
    *,
    data: str | None = None,
    texts: bool = False,
    files: list[str] | dict[str, TableInput] | None = None,
    examples: int = 512,
    writer: str | None = None,
    steps: int | None = None,
    lr: float = 5e-5,
    batch_size: int = defaults.ALIGNING_BATCH,
    logit_weight: float = 1.0,
    ridge: float | None = None,
    own_biases: bool = False,
    max_memory: int | str | None = None,
    base: str | None = None,
    experts: list[str] | dict[str, str] | None = None,
    seed: int = 0,
    trainer: dict[str, Any] | None = None,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> Path:
    """Fit a merged text model to its experts, with no data or with unlabelled text.

    Args:
        model: The merged model's folder.
        out: The folder to write. After a kill, the same command continues from its last checkpoint.
        data: The root of the built-in tasks' files, to align on texts from each task's training split. Without it,
            align generates synthetic inputs (probes) from the words that each expert's weights show it trained on.
        texts: Align on the training splits' texts without --data. They then come from $LIGHTNING_MERGE_DATA, a download,
            or an expert's own table.
        files: NAME=FILE gives a task's unlabelled texts.
        examples: How many probes, or at most how many texts, each task gets. A fifth of the texts is held out.
        writer: The causal language model that writes the probes, by default distilbert/distilgpt2 from the Hub. With
            'none', probes are random tokens.
        steps: Distillation steps: by default 150 with texts, 40 without, and 24 for language models. 0 only refits the heads.
        lr: Distillation's peak learning rate.
        batch_size: Inputs per task and step on each device.
        logit_weight: The weight of the logits' error in the loss, beside that of the activations that each head reads.
        ridge: The ridge penalty of the regression that refits each head. By default 0.3 on texts, 1 on written probes,
            and 3 on random ones.
        own_biases: Train each task's own copy of the linear layers' biases too. That keeps more of tasks that conflict,
            but each task then needs its own pass of the backbone.
        max_memory: A budget for each rank, such as 8GB. If training does not fit, it runs in a leaner, slower way.
        base: Where the base is now, if it has moved since the merge.
        experts: NAME=PATH says where an expert is now, if it has moved since the merge.
        seed: Seeds the probes and their order.
        trainer: Arguments of Lightning's Trainer.
        overwrite: Replace the model at --out, or an unfinished run with other settings.
        trust_remote_code: Run Python code that the model brings with it.
    """
    from lightning_merge.alignment.aligner import Aligner
    from lightning_merge.alignment.language import LanguageAligner
    from lightning_merge.checkpoints.checkpoint import files_of
    from lightning_merge.serving.opening import StoredModel, unlabelled_rows
    from lightning_merge.store.merged import MergedFolder
    from lightning_merge.tasks.catalog import data_root

    require_positive(lr=lr, batch_size=batch_size, ridge=ridge)
    require(
        examples >= 10 and min(steps or 0, logit_weight) >= 0,
        "--examples must be at least 10, and --steps and --logit_weight at least 0.",
    )
    merged = MergedFolder(model, trust_remote_code)
    writes_text = all(head and head.generates for head in StoredModel(merged.path, trust_remote_code).heads().values())
    aligner = LanguageAligner(merged) if writes_text else Aligner(merged)
    given, moved = named_files(files, merged.tasks), named_values(experts, "experts", merged.tasks)
    with_texts = merged.tasks if data or texts else list(given)
    try:
        opened = {task: merged.open_expert(task, moved.get(task), base) for task in merged.tasks}
        origin = merged.open_base(base) if len(with_texts) < len(merged.tasks) and not writes_text else None
    except UserError as error:
        raise UserError(
            f"align needs the merge's inputs: {error} Point to one that moved with --base or --experts NAME=PATH."
        ) from error
    sources: list[str | Path] = [*merged.files(), *files_of([origin, *opened.values()]), *given.values()]
    folder = OutputFolder(out, OutputKind.MERGED, overwrite, sources)
    root = data_root(data) if data or texts else None
    rows = {task: unlabelled_rows(task, opened[task], given.get(task), root) for task in with_texts}
    settings = {"steps": steps, "lr": lr, "batch_size": batch_size, "seed": seed}
    if isinstance(aligner, LanguageAligner):
        require(
            writer is ridge is None and logit_weight == 1 and not own_biases,
            "--writer, --ridge, --logit_weight and --own_biases are not for language models.",
        )
        aligner.run(folder, opened, rows, examples, max_memory, trainer, **settings)
    else:
        aligner.run(
            folder,
            origin,
            opened,
            rows,
            examples,
            writer,
            ridge,
            max_memory,
            trainer,
            own_biases,
            **settings,
            logit_weight=logit_weight,
        )
    note(f"Wrote {out}.")
    return Path(out).expanduser()
