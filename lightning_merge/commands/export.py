from pathlib import Path

from lightning_merge import defaults
from lightning_merge.errors import require
from lightning_merge.outputs import OutputFolder
from lightning_merge.ownership import OutputKind
from lightning_merge.reporting import note
from lightning_merge.settings import parse_bytes


def export(
    model: str,
    out: str,
    task: str | None = None,
    *,
    max_shard_size: int | str = defaults.SHARD_SIZE,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> Path:
    """Write one task of a merged model as a plain single-task folder.

    Args:
        model: The merged model's folder.
        out: The folder to write. transformers.pipeline opens it.
        task: Which task. Needed if the model has several.
        max_shard_size: The size at which the output is split into several files.
        overwrite: Replace the model at --out.
        trust_remote_code: Run Python code that the model brings with it.
    """
    from lightning_merge.store.merged import MergedFolder

    merged = MergedFolder(model, trust_remote_code)
    require(task or len(merged.tasks) == 1, f"{model} has the tasks {', '.join(merged.tasks)}. Choose one with --task.")
    head = merged.head(task or merged.tasks[0])
    require(
        "gmerging" not in merged.record,
        f"{model} routes between adapters, so it has no plain form. Use predict or load.",
    )
    shard_bytes = parse_bytes(max_shard_size, "--max_shard_size")
    with OutputFolder(out, OutputKind.EXPORT, overwrite, merged.files()).build() as folder:
        head.export(folder, shard_bytes)
    note(f"Wrote {out}." + " It has this task's own remainder, and no router." * merged.is_routed)
    return Path(out).expanduser()
