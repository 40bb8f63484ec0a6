"""Opens a merged model or a single expert for inference."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lightning_merge.checkpoints.checkpoint import Checkpoint, files_of
from lightning_merge.checkpoints.opening import open_experts
from lightning_merge.devices import choose_device
from lightning_merge.errors import UserError, first_line, require
from lightning_merge.serving.model import MultiTaskModel
from lightning_merge.serving.residuals import attach_residuals
from lightning_merge.store.merged import MergedFolder, find_merged
from lightning_merge.tasks.catalog import unlabelled_inputs
from lightning_merge.tasks.molecules.modality import MOLECULES
from lightning_merge.tasks.rows import Rows
from lightning_merge.tasks.task import Task
from lightning_merge.tasks.text.modality import TEXT


def _text_model() -> type[MultiTaskModel]:
    from lightning_merge.serving.text import TextModel

    return TextModel


def _molecule_model() -> type[MultiTaskModel]:
    from lightning_merge.serving.molecule import MoleculeModel

    return MoleculeModel


# Functions, so that neither modality waits for the other's libraries to import.
_MODEL_CLASSES = {TEXT.name: _text_model, MOLECULES.name: _molecule_model}


def model_class_of(checkpoint: Checkpoint) -> type[MultiTaskModel]:
    return _MODEL_CLASSES[checkpoint.modality]()


def serve_expert(name: str, expert: Checkpoint) -> MultiTaskModel:
    return model_class_of(expert).of_expert(name, expert).eval()


def serve_merged(merged: MergedFolder, router: Mapping[str, Any] | None = None) -> MultiTaskModel:
    model = model_class_of(merged.backbone).of_merged(merged, router).eval()
    attach_residuals(model, merged)
    return model


class StoredModel:
    """A merged model or one expert, found and described before any weights are read."""

    def __init__(
        self, reference: str | Path, trust_remote_code: bool = False, router: Mapping[str, Any] | None = None
    ) -> None:
        self.reference, self._trusted = reference, trust_remote_code
        folder = find_merged(reference)
        self.merged = MergedFolder(folder, trust_remote_code) if folder else None
        require(
            not router or (self.merged and "gmerging" in self.merged.record),
            f"{reference} has no router: only gmerge makes one.",
        )
        self._router, self._experts = router, {} if self.merged else open_experts([reference], None, trust_remote_code)
        self.tasks = self.merged.tasks if self.merged else list(self._experts)

    def files(self) -> list[Path]:
        return self.merged.files() if self.merged else files_of(self._experts.values())

    def heads(self) -> dict[str, Task | None]:
        """What each task predicts. None for one that `predict` cannot serve."""
        if self.merged is not None:
            return {
                task: model_class_of(self.merged.backbone).task_of_head(self.merged.head(task)) for task in self.tasks
            }
        return {task: model_class_of(expert).task_of(task, expert) for task, expert in self._experts.items()}

    def open(self) -> MultiTaskModel:
        return (
            serve_merged(self.merged, self._router) if self.merged else serve_expert(*next(iter(self._experts.items())))
        )

    def opener(self) -> Callable[[], MultiTaskModel]:
        """`open`, in a form that can be sent to another process."""
        return partial(_open, self.merged.path if self.merged else self.reference, self._trusted, self._router)


def _open(*arguments: Any) -> MultiTaskModel:
    return StoredModel(*arguments).open()


def unlabelled_rows(name: str, expert: Checkpoint, file: str | None, root: Path | None) -> Rows:
    """Inputs like those that an expert trained on: from `file`, or from its training split."""
    return unlabelled_inputs(name, expert, model_class_of(expert).task_of(name, expert), file, root)


def to_device(model: MultiTaskModel, device: str) -> MultiTaskModel:
    device = choose_device(device, allow_mps=False)
    try:
        return model.to(torch.device(device))
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"Cannot use the device '{device}': {first_line(error)}") from error
