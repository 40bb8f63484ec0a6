from pathlib import Path
from typing import Any, Literal

from lightning_merge import defaults
from lightning_merge.commands.align import align as align_model
from lightning_merge.errors import require
from lightning_merge.methods import DEFAULT_METHOD, MethodChoice, build_method
from lightning_merge.reporting import is_first_process, note


def merge(
    base: str,
    experts: list[str] | dict[str, str],
    out: str,
    method: MethodChoice = DEFAULT_METHOD,
    *,
    align: bool = False,
    others: Literal["base", "mean", "sum", "rows"] | None = None,
    exclude: list[str] | None = None,
    own_poolers: bool = False,
    dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    devices: int | str | list[int] = 1,
    accelerator: str = "auto",
    num_nodes: int = 1,
    max_memory: int | str | None = None,
    max_shard_size: int | str = defaults.SHARD_SIZE,
    data: str | None = None,
    files: list[str] | dict[str, str] | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> Path:
    """Merge fine-tuned experts into one multi-task model, without training data.

    Args:
        base: The model that the experts were fine-tuned from: a folder, a weight file, or a Hub id[@revision].
        experts: One NAME=PATH or NAME=HUB_ID per expert. Without NAME, its task, folder or repository names it.
        out: The folder to write.
        method: A method's name, {"name": ..., setting: value}, or a MergeMethod.
        align: After the merge, fit the model to its experts, which recovers most of what the merge lost. It needs no
            data, takes minutes, and implies --own_poolers. For text classifiers, regressors, taggers and question answering.
        others: How to merge the tensors that the method does not take, such as embeddings and norms. base keeps the
            base's, mean and sum combine the experts' changes, and rows lets each row follow the experts that changed it.
            By default, the method decides.
        exclude: Regular expressions for more tensors to leave out. They stay at the base unless --others is given.
        own_poolers: Keep each expert's pooler with its head, in models that have one, such as BERT.
        dtype: The output's dtype. By default, the base's.
        devices: How many devices, or which, share the tensors on each node.
        accelerator: cpu, cuda, mps or auto.
        num_nodes: How many nodes torchrun or SLURM starts. They must share the file system that holds --out.
        max_memory: A budget for each rank, such as 3GB, met by merging fewer rows at a time. It bounds --align too.
        max_shard_size: The size at which the output is split into several files.
        data: The root of the built-in tasks' files, for a method that needs data or to align on their texts.
        files: NAME=FILE gives a task's own inputs, to align on or for a method that needs data.
        dry_run: Print the plan, with estimated time and memory, and write nothing.
        overwrite: Replace the model at --out, or an unfinished merge with other inputs or settings.
        trust_remote_code: Run Python code that a model brings with it.
    """
    from lightning_merge.merging.hardware import merge_on, trainer_for
    from lightning_merge.merging.run import MergeRun

    options: dict[str, Any] = {
        "others": others,
        "exclude": exclude or (),
        "own_poolers": own_poolers,
        "dtype": dtype,
        "max_memory": max_memory,
        "max_shard_size": max_shard_size,
        "overwrite": overwrite,
        "trust_remote_code": trust_remote_code,
    }
    hardware: dict[str, Any] = {"devices": devices, "accelerator": accelerator, "num_nodes": num_nodes}
    method = build_method(method)
    needs_data = method.needs != "no data"
    require(needs_data or align or not files, "--files is for --align, and for the methods that need data.")
    trainer_for(hardware)  # a mistake there should not wait for the models to download
    stage = None
    if align:
        from lightning_merge.alignment.first_stage import FirstStage

        stage = FirstStage(base, experts, out, method, data, files, **options)
    if dry_run:
        from lightning_merge.merging.preview import print_plan

        if is_first_process():
            print_plan(
                hardware, stage.run if stage else MergeRun(base, experts, out, method, first_stage=True, **options)
            )
    elif stage:
        with stage.merged(hardware) as unaligned:
            shared = {key: options[key] for key in ("max_memory", "overwrite", "trust_remote_code")}
            align_model(str(unaligned), out, data=data, files=files, trainer=hardware, **shared)
    elif needs_data:
        from lightning_merge.trained_merges.run import merge_with_data

        merge_with_data(base, experts, out, method, options, hardware, data, files)
    else:
        merge_on(hardware, MergeRun(base, experts, out, method, **options))
    if not (dry_run or align):
        note(f"Wrote {out}.")
    return Path(out).expanduser()
