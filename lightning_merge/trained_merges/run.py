"""`merge` for the methods that go on to train: a coarse merge, and then a Lightning loop over it."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_merge.checkpoints.checkpoint import files_of
from lightning_merge.checkpoints.opening import Experts
from lightning_merge.errors import require
from lightning_merge.merging.plan import Treatment
from lightning_merge.merging.run import MergeRun
from lightning_merge.methods.with_data import AdaMerging, Twin
from lightning_merge.outputs import OutputFolder
from lightning_merge.ownership import OutputKind
from lightning_merge.serving.opening import serve_merged
from lightning_merge.settings import named_values
from lightning_merge.store.merged import MergedFolder, write_description
from lightning_merge.tasks.catalog import (
    data_root,
    labelled_rows,
    unlabelled_inputs,
)
from lightning_merge.tasks.rows import Rows
from lightning_merge.trained_merges.modules import (
    AdaMergingModule,
    MultiTaskModule,
    TrainedMergeModule,
    TwinRouterModule,
)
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
    # Each rank makes its own coarse merge: it is quick beside the training, and they then share only --out.
    with tempfile.TemporaryDirectory() as scratch:
        first = MergeRun(base, experts, Path(scratch) / "coarse", method, first_stage=True, **options)
        plan = first.plan
        given, root = named_values(files, "files", list(plan.experts)), data_root(data)
        inputs: list[str | Path] = [*files_of([plan.base, *plan.experts.values()]), *given.values()]
        folder = OutputFolder(out, OutputKind.MERGED, options["overwrite"], inputs)
        first.run_alone()
        coarse = MergedFolder(first.folder.path, options["trust_remote_code"])
        model = serve_merged(coarse)
        rows: dict[str, Rows] = {}
        for task, expert in plan.experts.items():
            definition = model.definition(task)
            if method.needs == "labels":
                require(
                    expert.task, f"Expert '{task}' has no task.json to say what its labels are. Train it with finetune."
                )
                rows[task] = labelled_rows(definition, given.get(task), root, "train")
            else:
                rows[task] = unlabelled_inputs(task, expert, given.get(task), root)
            most = _ROUTER_EXAMPLES if isinstance(method, Twin) else method.steps * method.batch_size
            rows[task] = rows[task].sample(most, 0)
        examples = {task: model.encode(task, each.inputs) for task, each in rows.items()}
        for task, each in examples.items():
            each.report(f"The inputs of '{task}'")
        module: TrainedMergeModule
        if isinstance(method, AdaMerging):
            names = [job.spec.name for job in plan.jobs if job.treatment is Treatment.METHOD]
            module = AdaMergingModule(model, examples, method, plan.base, plan.experts, names)
        elif isinstance(method, Twin):
            module = TwinRouterModule(model, examples, method)
        else:
            module = MultiTaskModule(model, examples, method, {task: each.targets for task, each in rows.items()})
        hardware = {**hardware, "accelerator": model.modality.device(hardware["accelerator"])}

        def write(staged: Path) -> None:
            found = module.write(coarse, staged)
            record = coarse.record.copy()
            del record["unfinished"]
            # The coarse merge's interference does not describe the trained weights.
            write_description(staged, {**record, "diagnostics": {"interference": {}, **found}})

        identity = {key: value for key, value in coarse.record.items() if key in ("base", "experts", "config")}
        identity["rows"] = [each.fingerprint() for each in rows.values()]
        TrainingRun(folder, None, max_epochs=1, **hardware).fit(module, None, identity, write, seed=0)
