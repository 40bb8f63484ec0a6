"""Turns a coarse merge's folder into a G-Merging model."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch.utils.tensorboard import SummaryWriter

from lightning_merge.checkpoints.gnn import ADAPTER_FILE
from lightning_merge.checkpoints.layout import HEAD_FILE, HEADS
from lightning_merge.checkpoints.side_files import copy_files
from lightning_merge.checkpoints.task_record import TASK_FILE
from lightning_merge.defaults import INFERENCE_BATCH
from lightning_merge.figures import heat_map
from lightning_merge.gmerging.inputs import GMergingInputs
from lightning_merge.gmerging.refit import refit_head
from lightning_merge.models.adapters import Adapter
from lightning_merge.reporting import progress
from lightning_merge.serving.molecule import MoleculeModel, load_encoder
from lightning_merge.serving.opening import serve_expert
from lightning_merge.storage import write_record
from lightning_merge.store.head import write_head
from lightning_merge.store.merged import MergedFolder, write_description
from lightning_merge.store.record import describe_input, read_merge_record
from lightning_merge.tasks.examples import Examples

_HEAT_MAP_MOLECULES, _INTERVAL_MOLECULES, _REFIT_BATCHES = 128, 512, 32


def write_gmerged(
    folder: Path,
    inputs: GMergingInputs,
    adapters: Iterable[Adapter],
    molecules: Mapping[str, Examples],
    settings: Mapping[str, Any],
) -> None:
    copy_files(inputs.coarse.own_files(), folder)
    record = read_merge_record(folder)
    section = record.setdefault("gmerging", {"adapters": {}, "router": {}})
    section["router"] = asdict(inputs.router)
    for (task, expert), adapter in zip(inputs.experts.items(), adapters, strict=True):
        if task not in record["experts"]:
            record["experts"][task] = {**describe_input(expert, expert.digest()), "distance": None}
        state = {name: value.cpu() for name, value in adapter.state_dict().items()}
        write_head(folder, task, expert, [name for name, spec in expert.specs.items() if spec.head])
        (folder / HEADS / task / ADAPTER_FILE).write_bytes(save(state))
        section["adapters"][task] = {
            **settings,
            "parameters": sum(each.numel() for each in adapter.parameters()),
            "statistics": sum(each.numel() for each in adapter.buffers()),
        }
    record["needs"] = "unlabelled data"
    record["stores"] = "a head, an adapter and batch-norm statistics"
    write_description(folder, record)
    if settings["refit"]:
        _refit_heads(folder, inputs.experts, molecules)
    _widen_intervals(folder, inputs.experts, molecules)
    if inputs.router.enabled and len(record["experts"]) > 1:
        record["diagnostics"]["router_weights"] = _log_router(folder, molecules)
        write_description(folder, record)


@torch.no_grad()
def _refit_heads(folder: Path, experts: Mapping[str, Any], molecules: Mapping[str, Examples]) -> None:
    """For the router both on and off, since a user can switch it."""
    model: Any = MoleculeModel.of_merged(MergedFolder(folder), {"enabled": True}).eval()
    for task, expert in progress("Refitting the heads", experts.items()):
        index, own, encoder = model.index(task), molecules[task], load_encoder(expert).eval()
        batches = [own.batch(rows) for rows in own.training_batches(INFERENCE_BATCH, [0])[:_REFIT_BATCHES]]
        alone = torch.cat([model.adapters.adapters[index](model.encoder, batch)[1] for batch in batches])
        routed = torch.cat([model.adapters(model.encoder, batch, index) for batch in batches])
        refit_head(model.heads[index], [alone, routed], torch.cat([encoder.pooled(batch) for batch in batches]))
        (folder / HEADS / task / HEAD_FILE).write_bytes(save(model.heads[index].state_dict(prefix="head.")))


@torch.no_grad()
def _widen_intervals(folder: Path, experts: Mapping[str, Any], molecules: Mapping[str, Examples]) -> None:
    """Gives each task its expert's intervals, with the adapter's error added as an independent one. That needs no labels."""
    widths = {
        task: ((each.task or {}).get("calibration") or {}).get("half_width", ()) for task, each in experts.items()
    }
    tasks = [task for task, own in widths.items() if any(width is not None for width in own)]
    model: Any = tasks and MoleculeModel.of_merged(MergedFolder(folder)).eval()
    for task in tasks:
        batch = molecules[task].batch(molecules[task].training_batches(_INTERVAL_MOLECULES, [0])[0])
        record = experts[task].task
        errors = (model[task](batch) - serve_expert(task, experts[task])[task](batch)) * torch.tensor(
            record["calibration"]["scale"]
        )
        added = errors.abs().quantile(0.9, dim=0).tolist()
        wider = [None if own is None else math.hypot(own, more) for own, more in zip(widths[task], added, strict=True)]
        write_record(
            folder / HEADS / task / TASK_FILE, record | {"calibration": record["calibration"] | {"half_width": wider}}
        )


@torch.no_grad()
def _log_router(folder: Path, molecules: Mapping[str, Examples]) -> dict[str, dict[str, float]]:
    """Returns each task's mean weight on each adapter."""
    model = MoleculeModel.of_merged(MergedFolder(folder)).eval()
    assert model.adapters is not None
    means = []
    for task, own in molecules.items():
        weights: list[torch.Tensor] = []
        model.adapters(
            model.encoder,
            own.batch(own.training_batches(_HEAT_MAP_MOLECULES, [0])[0]),
            model.index(task),
            weights,
        )
        means.append(torch.stack(weights).mean(1))
    by_site = torch.stack(means, dim=1)
    sites = [*(f"layer {layer}" for layer in range(len(by_site) - 1)), "pooled"]
    with SummaryWriter(str(folder / "logs")) as board:
        for name, values in (("all sites", by_site.mean(0)), *zip(sites, by_site, strict=True)):
            title = f"Mean router weight, {name}\nrows: the task; columns: the adapter"
            board.add_figure(f"router/{name}", heat_map(title, values.tolist(), list(molecules), model.tasks))
    weights_by_task = zip(list(molecules), by_site.mean(0).tolist(), strict=True)
    return {task: dict(zip(model.tasks, weights, strict=True)) for task, weights in weights_by_task}
