"""Follows all ranks' finished tensors into a progress bar, TensorBoard and the final diagnostics."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from lightning_merge.figures import heat_map
from lightning_merge.merging.schedule import Work
from lightning_merge.reporting import progress


class Monitor:
    def __init__(
        self, logs: Path, work: Sequence[Work], tasks: Sequence[str], done: Iterable[Mapping[str, Any]]
    ) -> None:
        self.tasks = tasks
        self.flops = {each.job.key: each.flops for each in work}
        self.entries: dict[str, Mapping[str, Any]] = {}
        self.board = SummaryWriter(str(logs))
        self.interference: dict[str, dict[str, dict[str, float]]] = {}
        for entry in done:
            self._log(entry)
        self.bar = progress(
            "Merging",
            total=sum(self.flops.values()),
            initial=self._flops_done(),
            bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}",
        )

    def _flops_done(self) -> float:
        return sum(flops for key, flops in self.flops.items() if key in self.entries)

    def update(self, entries: Iterable[Mapping[str, Any]]) -> None:
        for entry in entries:
            self._log(entry)
        self.bar.set_postfix_str(f"{len(self.entries)} of {len(self.flops)} tensors", refresh=False)
        self.bar.update((self._flops_done() - self.bar.n) * (1 - 1e-9))  # tqdm warns if rounding passes the total

    def _log(self, entry: Mapping[str, Any]) -> None:
        key = entry["key"]
        self.entries[key] = entry
        for tag, curve in entry["curves"].items():
            for step, value in curve.items():
                self.board.add_scalar(f"{tag}/{key}", value, int(step))
        for task, *sums in zip(self.tasks, *entry["interference"], strict=True) if "interference" in entry else ():
            at_base, before, after = sums
            if at_base > 0:  # an expert that left the matrix alone has no stake in it
                self.interference.setdefault(key, {})[task] = {"before": before / at_base, "after": after / at_base}

    def finish(self) -> dict[str, Any]:
        """Logs each task's interference, matrix by matrix in the model's order, and returns the diagnostics."""
        matrices = {key: self.interference[key] for key in self.flops if key in self.interference}
        means: dict[str, dict[str, float]] = {}
        for task in self.tasks:
            for stage in ("before", "after"):
                values = {step: each[task][stage] for step, each in enumerate(matrices.values()) if task in each}
                for step, value in values.items():
                    self.board.add_scalar(f"interference/{task}/{stage}", value, step)
                if values:
                    means.setdefault(task, {})[stage] = fmean(values.values())
        summary = self._summarise()
        self.close()
        return {
            **summary,
            "interference": means,
            "interference_by_matrix": matrices,
            "solver_seconds": sum(entry["seconds"] for entry in self.entries.values()),
        }

    def _summarise(self) -> dict[str, Any]:
        """The mean over tensors of what the method reports."""
        values: dict[str, list[Any]] = {}
        for entry in self.entries.values():
            for name, value in entry.get("summary", {}).items():
                values.setdefault(name, []).append(value)
        means = {name: np.mean(each, axis=0) for name, each in values.items()}
        for name, mean in means.items():
            if mean.ndim == 2:
                self.board.add_figure(f"summary/{name}", heat_map(name, mean.tolist(), self.tasks, self.tasks))
            elif mean.ndim == 1:
                for task, value in zip(self.tasks, mean, strict=False):
                    self.board.add_scalar(f"summary/{name}/{task}", value)
            else:
                self.board.add_scalar(f"summary/{name}", mean)
        return {name: mean.tolist() for name, mean in means.items()}

    def close(self) -> None:
        self.bar.close()
        self.board.close()
