"""Runs a data-free merge on the hardware that the user chose."""

from typing import Any

from lightning_merge.devices import choose_device
from lightning_merge.merging.run import MergeRun


class Hardware:
    """Refuses bad settings when it is made. One CPU process gets no Trainer: importing Lightning would be a fifth of a quick merge."""

    def __init__(self, devices: int | str | list[int], accelerator: str, num_nodes: int) -> None:
        self.settings: dict[str, Any] = {"devices": devices, "accelerator": accelerator, "num_nodes": num_nodes}
        self.trainer: Any = None
        if choose_device(accelerator) != "cpu" or not devices == num_nodes == 1:
            from lightning_merge.training.launch import build_trainer

            self.trainer = build_trainer(None, **self.settings, barebones=True)

    def merge(self, run: MergeRun) -> None:
        if self.trainer is None:
            return run.run_alone()

        from lightning_merge.merging.module import MergeRunModule

        self.trainer.predict(MergeRunModule(run))
