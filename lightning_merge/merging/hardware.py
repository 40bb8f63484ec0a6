"""Runs a data-free merge on the hardware that the user chose."""

from collections.abc import Mapping
from typing import Any

from lightning_merge.devices import choose_device
from lightning_merge.merging.run import MergeRun


def merge_on(hardware: Mapping[str, Any], run: MergeRun) -> None:
    """`hardware` has the Trainer's devices, accelerator and num_nodes."""
    if choose_device(hardware["accelerator"]) == "cpu" and hardware["devices"] == hardware["num_nodes"] == 1:
        # One process has no ranks to coordinate, and importing Lightning would be a fifth of a quick merge.
        return run.run_alone()

    from lightning_merge.merging.module import MergeRunModule
    from lightning_merge.training.launch import build_trainer

    build_trainer(None, **hardware, barebones=True).predict(MergeRunModule(run))
