"""`merge` for the methods that need data: a coarse merge, and then a second stage that runs the networks."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_merge.alignment.aligner import Aligner
from lightning_merge.checkpoints.checkpoint import Checkpoint, files_of
from lightning_merge.checkpoints.opening import Experts
from lightning_merge.devices import full_precision
from lightning_merge.errors import UserError, require
from lightning_merge.merging.plan import MergePlan, Treatment
from lightning_merge.merging.run import MergeRun
from lightning_merge.methods.with_data import AdaMerging, RegMean, StatisticsMethod, TrainedMethod, Twin
from lightning_merge.outputs import OutputFolder
from lightning_merge.ownership import OutputKind
from lightning_merge.serving.model import MultiTaskModel
from lightning_merge.serving.opening import serve_merged, unlabelled_rows
from lightning_merge.store.merged import MergedFolder, write_description
from lightning_merge.store.rewriting import copy_with
from lightning_merge.tables.objects import named_files
from lightning_merge.tasks.catalog import (
    data_root,
    labelled_rows,
)
from lightning_merge.tasks.examples import Examples
from lightning_merge.tasks.registry import MODALITIES, task_from_record
from lightning_merge.tasks.rows import Rows
from lightning_merge.trained_merges.modules import (
    AdaMergingModule,
    MultiTaskModule,
    TrainedMergeModule,
    TwinRouterModule,
)
from lightning_merge.trained_merges.statistics import ExpertStatistics
from lightning_merge.training.every_task import task_seed
from lightning_merge.training.launch import build_trainer
from lightning_merge.training.run import TrainingRun

_ROUTER_EXAMPLES = 512


def merge_with_data(
    base: str,
    experts: Experts,
    out: str,
    method: Any,
    options: Mapping[str, Any],
    hardware: Mapping[str, Any],
    data: str | None,
    files: Any,
) -> None:
    is_closed_form = isinstance(method, StatisticsMethod)
    require(
        not is_closed_form or hardware["devices"] == hardware["num_nodes"] == 1, "regmean and fisher run on one device."
    )
    # Each rank makes its own coarse merge: it is quick beside the training, and they then share only --out.
    with tempfile.TemporaryDirectory() as scratch:
        first = MergeRun(base, experts, Path(scratch) / "coarse", method, first_stage=True, **options)
        plan = first.plan
        given, root = named_files(files, list(plan.experts)), data_root(data)
        inputs: list[str | Path] = [*files_of([plan.base, *plan.experts.values()]), *given.values()]
        folder = OutputFolder(out, OutputKind.MERGED, options["overwrite"], inputs)
        with_rows = given if is_closed_form and method.probes else plan.experts
        rows = {task: _read_rows(task, plan.experts[task], method, given.get(task), root) for task in with_rows}
        first.run_alone()
        coarse = MergedFolder(first.folder.path, options["trust_remote_code"])
        hardware = {**hardware, "accelerator": MODALITIES[plan.base.modality].device(hardware["accelerator"])}
        (_solve if is_closed_form else _train)(coarse, plan, method, rows, folder, hardware)


def _read_rows(task: str, expert: Checkpoint, method: Any, file: str | None, root: Path | None) -> Rows:
    if method.needs != "labels":
        rows = unlabelled_rows(task, expert, file, root)
    elif expert.task:
        rows = labelled_rows(task_from_record(expert.task, expert), file, root, "train")
    else:
        raise UserError(f"Expert '{task}' has no task.json to say what its labels are. Train it with finetune.")
    if isinstance(method, StatisticsMethod):
        return rows.sample(method.examples, task_seed(0, task))  # the texts that align takes
    return rows.sample(_ROUTER_EXAMPLES if isinstance(method, Twin) else method.steps * method.batch_size, 0)


def _encode(model: MultiTaskModel, rows: Mapping[str, Rows]) -> dict[str, Examples]:
    for task in model.tasks:
        definition = model.definition(task)
        require(
            definition.head and not definition.per_token,
            f"Task '{task}' is not a classifier or regressor of whole inputs, which this method needs. Use --align.",
        )
    examples = {task: model.encode(task, each.inputs) for task, each in rows.items()}
    for task, each in examples.items():
        each.report(f"The inputs of '{task}'")
    return examples


def _describe(folder: Path, coarse: MergedFolder, diagnostics: Mapping[str, Any], needs: str) -> None:
    record = coarse.record.copy()
    del record["unfinished"]
    # The coarse merge's interference does not describe the final weights.
    write_description(folder, {**record, "needs": needs, "diagnostics": {"interference": {}, **diagnostics}})


def _solve(
    coarse: MergedFolder,
    plan: MergePlan,
    method: StatisticsMethod,
    rows: Mapping[str, Rows],
    folder: OutputFolder,
    hardware: Mapping[str, Any],
) -> None:
    device = build_trainer(None, **hardware, barebones=True).strategy.root_device
    aligner = Aligner(coarse) if method.probes else None
    model = (aligner.model if aligner else serve_merged(coarse)).float().to(device)
    examples = _encode(model, rows)
    with folder.build() as staged, full_precision(device):
        if aligner:
            without_rows = {task: expert for task, expert in plan.experts.items() if task not in rows}
            for task, probes in aligner.make_probes(plan.base, without_rows, method.examples, None, 0).items():
                examples[task] = aligner.probe(task, plan.experts[task], probes, 0).tokens
        statistics = ExpertStatistics(model, plan, examples)
        weights = statistics.regmean(method.off_diagonal) if isinstance(method, RegMean) else statistics.fisher()
        copy_with(coarse, staged, weights, {})
        _describe(staged, coarse, {}, method.needs if rows else "no data")


def _train(
    coarse: MergedFolder,
    plan: MergePlan,
    method: TrainedMethod,
    rows: Mapping[str, Rows],
    folder: OutputFolder,
    hardware: Mapping[str, Any],
) -> None:
    model = serve_merged(coarse)
    examples = _encode(model, rows)
    module: TrainedMergeModule
    if isinstance(method, AdaMerging):
        names = [job.spec.name for job in plan.jobs if job.treatment is Treatment.METHOD]
        module = AdaMergingModule(model, examples, method, plan.base, plan.experts, names)
    elif isinstance(method, Twin):
        module = TwinRouterModule(model, examples, method)
    else:
        module = MultiTaskModule(model, examples, method, {task: each.targets for task, each in rows.items()})
    identity = {key: value for key, value in coarse.record.items() if key in ("base", "experts", "config")}
    identity["rows"] = [each.fingerprint() for each in rows.values()]
    run = TrainingRun(folder, None, max_epochs=1, **hardware)
    run.fit(
        module,
        None,
        identity,
        lambda staged: _describe(staged, coarse, module.write(coarse, staged), method.needs),
        seed=0,
    )
