"""Writes an aligned model, with how near it is to each expert before and after."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from lightning_merge.reporting import print_table
from lightning_merge.store.merged import MergedFolder, write_description
from lightning_merge.store.record import MergeRecord
from lightning_merge.store.rewriting import copy_with

_TITLES = {
    "agreement": ("Agreement with each expert on held-out inputs, in percent", ".1f"),
    "divergence": ("Divergence from each expert on held-out inputs, in nats a token", ".3f"),
}


def write_aligned(
    merged: MergedFolder,
    folder: Path,
    backbone: Mapping[str, Tensor],
    heads: Mapping[str, Mapping[str, Tensor]],
    facts: Mapping[str, Any],
    measure: str,
    found: Mapping[str, Mapping[str, float]],
    inputs: Mapping[str, str],
) -> None:
    """`found` has each task's `measure` before and after, and `inputs` says in words what it was aligned on."""
    copy_with(merged, folder, backbone, heads)
    record: MergeRecord = {**merged.record, "alignment": {**facts, measure: found}}
    # The merge's interference does not describe the new weights.
    record["diagnostics"] = {**record["diagnostics"], "interference": {}, "interference_by_matrix": {}}
    if "texts" in facts["inputs"].values() and record["needs"] == "no data":
        record["needs"] = "unlabelled data"
    if facts.get("own_biases"):
        record["stores"] = "a head and biases"
    write_description(folder, record)
    with SummaryWriter(str(folder / "logs")) as board:
        for task, each in found.items():
            for step, stage in enumerate(("before", "after")):
                board.add_scalar(f"{measure}/{task}", each[stage], step)
    title, form = _TITLES[measure]
    rows = [
        (task, inputs[task], each["held_out"], format(each["before"], form), format(each["after"], form))
        for task, each in found.items()
    ]
    print_table(title, ["task", "inputs", "held out", "before", "after"], rows)
