from pathlib import Path
from typing import Any, Literal, NamedTuple

from lightning_merge import defaults
from lightning_merge.commands.align import align as align_model
from lightning_merge.config_files import read_config
from lightning_merge.errors import UserError, require
from lightning_merge.methods import DEFAULT_METHOD, MethodChoice, build_method, describe_method
from lightning_merge.methods.base import MergeMethod
from lightning_merge.reporting import is_first_process, note
from lightning_merge.tables.objects import TableInput, named_files


class _Request(NamedTuple):
    base: Any
    experts: Any
    method: MergeMethod
    settings: dict[str, Any]  # MergeRun's
    alignment: dict[str, Any] | None  # align's settings, if it is to follow

    @property
    def has_default_method(self) -> bool:
        return describe_method(self.method) == describe_method(build_method(DEFAULT_METHOD))


def merge(
    base: str | None = None,
    experts: list[str] | dict[str, str] | None = None,
    out: str | None = None,
    method: MethodChoice = DEFAULT_METHOD,
    *,
    recipe: str | dict[str, Any] | None = None,
    model: str | None = None,
    drop: list[str] | None = None,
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
    files: list[str] | dict[str, TableInput] | None = None,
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
        recipe: A mergekit recipe, as a YAML file or a dictionary, in place of --base, --experts and --method. --config takes one too.
        model: An earlier merged model, to merge again with its recorded settings and alignment. --experts then adds or
            replaces tasks, and --base is needed only if the base has moved.
        drop: With --model, the tasks to leave out.
        align: After the merge, fit the model to its experts, which recovers most of what the merge lost. It needs no
            data, takes minutes, and implies --own_poolers. For text classifiers, regressors, taggers and question answering,
            or for language models.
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
    from lightning_merge.merging.hardware import Hardware
    from lightning_merge.merging.run import MergeRun

    for name, value in {"base": base, "experts": experts}.items() if recipe is model is None else ():
        require(
            value is not None, f"merge needs --{name}, or a recipe, or --model to change an earlier merge. See --help."
        )
    if out is None:
        raise UserError("merge needs --out. See --help.")
    require(model or not drop, "--drop needs --model, the merged model to drop the tasks from.")
    settings = {"others": others, "exclude": exclude or [], "own_poolers": own_poolers, "dtype": dtype}
    request = _Request(base, experts, build_method(method), settings, {} if align else None)
    hardware = Hardware(devices, accelerator, num_nodes)  # a mistake there should not wait for the models to download
    if recipe is not None:
        require(model is None, "Give a recipe or --model, and not both.")
        request = _from_recipe(request, recipe, trust_remote_code)
    elif model is not None:
        request = _from_model(request, model, drop, bool(data), files, trust_remote_code)
    inputs, method, align = (request.base, request.experts), request.method, request.alignment is not None
    shared: dict[str, Any] = {"max_memory": max_memory, "overwrite": overwrite, "trust_remote_code": trust_remote_code}
    options = {**request.settings, **shared, "max_shard_size": max_shard_size}
    needs_data = method.needs != "no data"
    require(needs_data or align or not files, "--files is for --align, and for the methods that need data.")
    stage = None
    if align:
        from lightning_merge.alignment.first_stage import FirstStage

        options["own_poolers"] |= not request.alignment  # a recorded alignment keeps its own
        stage = FirstStage(*inputs, out, method, data, files, **options)
    if dry_run:
        from lightning_merge.merging.preview import print_plan

        if is_first_process():
            print_plan(
                hardware, stage.run if stage else MergeRun(*inputs, out, method, first_stage=needs_data, **options)
            )
    elif stage:
        with stage.merged(hardware) as unaligned:
            align_model(
                str(unaligned),
                out,
                data=data,
                files=files,
                trainer=hardware.settings,
                **shared,
                **request.alignment or {},
            )
    elif needs_data:
        from lightning_merge.trained_merges.run import merge_with_data

        merge_with_data(*inputs, out, method, options, hardware.settings, data, files)
    else:
        hardware.merge(MergeRun(*inputs, out, method, **options))
    if not (dry_run or align):
        note(f"Wrote {out}.")
    return Path(out).expanduser()


def _from_recipe(asked: _Request, recipe: str | dict[str, Any], trust_remote_code: bool) -> _Request:
    from lightning_merge.recipes.recipe_merge import RecipeMerge

    require(
        asked.has_default_method and not (asked.base or asked.experts),
        "A recipe names its own models and method. Leave out those options.",
    )
    planned = RecipeMerge(recipe if isinstance(recipe, dict) else read_config(recipe), trust_remote_code)
    require(
        asked.alignment is None or planned.has_plain_inputs,
        "--align needs whole models with their own tokenizers. Merge without it.",
    )
    settings = asked.settings | {"dtype": asked.settings["dtype"] or planned.dtype, "add_files": planned.write_files}
    return _Request(planned.base, planned.experts, build_method(planned.method), settings, asked.alignment)


def _from_model(
    asked: _Request, model: str, drop: list[str] | None, has_data: bool, files: Any, trust_remote_code: bool
) -> _Request:
    from lightning_merge.merging.revision import Revision
    from lightning_merge.store.merged import MergedFolder

    require(
        asked.has_default_method and not any(asked.settings.values()),
        "--model merges with the settings that it recorded. To change them, merge afresh with --base and --experts.",
    )
    earlier = MergedFolder(model, trust_remote_code)
    require("gmerging" not in earlier.record, f"{model} has adapters. Change its tasks with gmerge --model.")
    require(asked.experts or drop, "With --model, give --experts to add or replace tasks, or --drop to remove some.")
    revision, alignment = Revision(earlier, asked.base, asked.experts, drop), asked.alignment
    settings, tasks = revision.merge_settings, list(revision.experts)
    if "alignment" in earlier.record:
        alignment = revision.alignment_settings(tasks if has_data else list(named_files(files, tasks)))
    return _Request(revision.base, revision.experts, build_method(settings.pop("method")), settings, alignment)
