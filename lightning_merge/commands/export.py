from pathlib import Path
from typing import Literal

from lightning_merge import defaults
from lightning_merge.errors import require
from lightning_merge.extras import require_extra
from lightning_merge.outputs import OutputFolder
from lightning_merge.ownership import OutputKind
from lightning_merge.reporting import note
from lightning_merge.settings import parse_bytes, require_positive
from lightning_merge.tables.objects import TableInput

_LORA_RANK = 64


def export(
    model: str,
    out: str,
    task: str | None = None,
    *,
    format: Literal["transformers", "onnx", "lora"] = "transformers",
    rank: int | None = None,
    base: str | None = None,
    int8: bool = False,
    files: list[str] | dict[str, TableInput] | None = None,
    inputs: list[str] | None = None,
    labels: list[str] | None = None,
    data: str | None = None,
    max_examples: int | None = None,
    max_shard_size: int | str = defaults.SHARD_SIZE,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> Path:
    """Write one task of a merged model as a plain folder, or all of them as an ONNX graph or a LoRA adapter.

    Args:
        model: The merged model's folder or Hub id. For ONNX, one expert will do too.
        out: The folder to write.
        task: Which task. The transformers format needs it if the model has several. ONNX takes all by default.
        format: transformers gives a folder that transformers.pipeline opens. onnx gives model.onnx, with an output for each task.
            lora gives one PEFT adapter over the base, for a model whose tasks have no heads of their own.
        rank: The LoRA adapter's rank. By default 64.
        base: For lora, where the base is now, if it has moved since the merge.
        int8: With ONNX, write model.int8.onnx too, and report what it costs each task on the rows that evaluate would use.
        files: For --int8, NAME=FILE gives a task's labelled rows.
        inputs: The input columns of those files, as for evaluate.
        labels: Their label columns.
        data: For --int8, the root of the built-in tasks' files.
        max_examples: For --int8, score only the first rows of each task.
        max_shard_size: The size at which a transformers folder is split into several files.
        overwrite: Replace the model at --out.
        trust_remote_code: Run Python code that the model brings with it.
    """
    require(format in ("transformers", "onnx", "lora"), f"--format must be transformers, onnx or lora, not '{format}'.")
    require(
        task is None if format == "lora" else rank is base is None,
        "--rank and --base are for --format lora, and --task is not.",
    )
    require(format == "onnx" or not int8, "--int8 needs --format onnx.")
    require(
        int8 or all(each is None for each in (files, inputs, labels, data, max_examples)),
        "The options that choose rows are for --int8.",
    )
    require_positive(max_examples=max_examples, rank=rank)
    if format == "transformers":
        _export_task(model, out, task, parse_bytes(max_shard_size, "--max_shard_size"), overwrite, trust_remote_code)
        return Path(out).expanduser()
    if format == "lora":
        _export_adapter(model, out, rank or _LORA_RANK, base, overwrite, trust_remote_code)
        return Path(out).expanduser()
    require_extra("onnx", "--format onnx")

    from lightning_merge.deployment.onnx_export import OnnxExport
    from lightning_merge.evaluation.sets import RowChoice
    from lightning_merge.serving.opening import StoredModel

    stored = StoredModel(model, trust_remote_code)
    graph, choice = (
        OnnxExport(stored, task),
        RowChoice.parse(stored.tasks, {"files": files, "inputs": inputs, "labels": labels}),
    )
    folder = OutputFolder(out, OutputKind.EXPORT, overwrite, [*stored.files(), *choice.files.values()])
    if int8:
        graph.add_int8(choice, data, max_examples)
    with folder.build() as staged:
        graph.write(staged)
    note(f"Wrote {out}.")
    return Path(out).expanduser()


def _export_task(
    model: str, out: str, task: str | None, shard_bytes: int, overwrite: bool, trust_remote_code: bool
) -> None:
    from lightning_merge.store.merged import MergedFolder

    merged = MergedFolder(model, trust_remote_code)
    require(task or len(merged.tasks) == 1, f"{model} has the tasks {', '.join(merged.tasks)}. Choose one with --task.")
    head = merged.head(task or merged.tasks[0])
    require(
        "gmerging" not in merged.record,
        f"{model} routes between adapters, so it has no plain form. Use predict or load.",
    )
    with OutputFolder(out, OutputKind.EXPORT, overwrite, merged.files()).build() as folder:
        head.export(folder, shard_bytes)
    note(f"Wrote {out}." + " It has this task's own remainder, and no router." * merged.is_routed)


def _export_adapter(
    model: str, out: str, rank: int, base: str | None, overwrite: bool, trust_remote_code: bool
) -> None:
    from lightning_merge.deployment.lora_export import LoraExport
    from lightning_merge.store.merged import MergedFolder

    merged = MergedFolder(model, trust_remote_code)
    adapter = LoraExport(merged, base)
    with OutputFolder(out, OutputKind.EXPORT, overwrite, [*merged.files(), *adapter.base.files()]).build() as folder:
        adapter.write(folder, rank)
    note(f"Wrote {out}.")
