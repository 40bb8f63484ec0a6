"""What G-Merging starts from: the experts, their molecules, and the coarse merge under the adapters."""

import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from lightning_merge import defaults
from lightning_merge.checkpoints.checkpoint import files_of
from lightning_merge.checkpoints.gnn import GnnCheckpoint
from lightning_merge.checkpoints.opening import Experts, layout_of, open_checkpoint, open_experts
from lightning_merge.config_files import overlay
from lightning_merge.errors import require
from lightning_merge.merging.run import MergeRun
from lightning_merge.methods import MethodChoice, build_method, method_settings
from lightning_merge.methods.base import MergeMethod
from lightning_merge.models.adapters import Router
from lightning_merge.serving.opening import unlabelled_rows
from lightning_merge.settings import build
from lightning_merge.store.merged import MergedFolder
from lightning_merge.tables.objects import named_files
from lightning_merge.tasks.catalog import data_root
from lightning_merge.tasks.registry import MODALITIES
from lightning_merge.tasks.rows import Rows

# Task arithmetic's scale times the number of experts. The authors use 0.11 (GCN) and 0.2 (GIN) for eight.
_TOTAL_SCALE = {"gcn": 0.88, "gin": 1.6}


def coarse_method(method: MethodChoice, conv: str, experts: int) -> MethodChoice:
    """The merge under the adapters, with its defaults filled in."""
    if isinstance(method, MergeMethod):
        return method
    settings = method_settings(method, default=defaults.COARSE_METHOD)
    if settings["name"] == "task_arithmetic" and "reduce" not in settings:
        settings.setdefault("scale", min(1.0, _TOTAL_SCALE[conv] / experts))
    return settings


class GMergingInputs:
    """Opens and checks the inputs. The arguments are those of `gmerge`."""

    def __init__(
        self,
        experts: Experts,
        base: str | Path | None = None,
        method: MethodChoice = defaults.COARSE_METHOD,
        model: str | None = None,
        data: str | None = None,
        files: Sequence[str] | Mapping[str, str] | None = None,
        others: str = defaults.COARSE_OTHERS,
        router: Mapping[str, Any] | None = None,
    ) -> None:
        require((base is None) != (model is None), "Give --base for a new model, or --model to add experts to one.")
        self._earlier = earlier = MergedFolder(model) if model else None
        require(earlier is None or "gmerging" in earlier.record, f"--model {model} has no adapters. Start from --base.")
        self._base = cast(GnnCheckpoint, earlier.backbone if earlier else open_checkpoint(str(base), data=data))
        MODALITIES[self._base.modality].require_command("gmerge", self._base)
        self.experts: dict[str, Any] = open_experts(experts, self._base)
        layout_of(self._base, self.experts)
        taken = [task.casefold() for task in earlier.tasks] if earlier else []
        for name, expert in self.experts.items():
            require(
                "head.weight" in expert.specs, f"Expert '{name}' ({expert}) has no head. Give the fine-tuned model."
            )
            require(
                name.casefold() not in taken,
                f"{model} already has a task '{name}'. Name the new one apart, as in new={expert}.",
            )
        self.router = build(
            Router, overlay(earlier.record["gmerging"]["router"] if earlier else {}, router or {}), "router"
        )
        self._tables, self._root = named_files(files, list(self.experts)), data_root(data)
        self._method, self._others = coarse_method(method, self._base.network["conv"], len(self.experts)), others
        self.files: list[Any] = [
            *(earlier.files() if earlier else ()),
            *files_of([self._base, *self.experts.values()]),
            *self._tables.values(),
        ]

    @cached_property
    def rows(self) -> dict[str, Rows]:
        return {
            name: unlabelled_rows(name, each, self._tables.get(name), self._root) for name, each in self.experts.items()
        }

    @cached_property
    def coarse(self) -> MergedFolder:
        """It takes a moment, so each rank makes its own, in a folder that lasts as long as this object."""
        if self._earlier:
            return self._earlier
        require(
            build_method(self._method).stores == MergeMethod.stores,
            "Adapters need one merged encoder, and this method keeps one per task.",
        )
        scratch = Path(tempfile.mkdtemp())
        weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        experts = {name: each.source.pinned for name, each in self.experts.items()}
        MergeRun(self._base.source.pinned, experts, scratch / "coarse", self._method, others=self._others).run_alone()
        return MergedFolder(scratch / "coarse")
