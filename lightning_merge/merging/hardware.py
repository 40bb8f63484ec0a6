"""Runs a data-free merge on the hardware that the user chose."""

from collections.abc import Mapping
from typing import Any

from lightning_merge.devices import choose_device
from lightning_merge.merging.run import MergeRun


def trainer_for(hardware: Mapping[str, Any]) -> Any:
    """A Trainer with these devices, accelerator and num_nodes, or None for one CPU process. Refuses bad settings."""
    if choose_device(hardware["accelerator"]) == "cpu" and hardware["devices"] == hardware["num_nodes"] == 1:
        return None  # it has no ranks to coordinate, and importing Lightning would be a fifth of a quick merge

    from lightning_merge.training.launch import build_trainer

    return build_trainer(None, **hardware, barebones=True)


def merge_on(hardware: Mapping[str, Any], run: MergeRun) -> None:
    trainer = trainer_for(hardware)
    if trainer is None:
        return run.run_alone()

    from lightning_merge.merging.module import MergeRunModule

    trainer.predict(MergeRunModule(run))
