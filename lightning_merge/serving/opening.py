"""Opens a merged model or a single expert for inference."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.checkpoints.opening import open_experts
from lightning_merge.errors import UserError, first_line, require
from lightning_merge.serving.model import MultiTaskModel
from lightning_merge.serving.residuals import attach_residuals
from lightning_merge.store.merged import MergedFolder, is_merged
from lightning_merge.tasks.task import Task


def _model_class(checkpoint: Checkpoint) -> Any:
    if checkpoint.modality == "molecule":
        from lightning_merge.serving.molecule import MoleculeModel

        return MoleculeModel
    from lightning_merge.serving.text import TextModel

    return TextModel


def serve_expert(name: str, expert: Checkpoint) -> MultiTaskModel:
    return _model_class(expert).of_expert(name, expert).eval()


def serve_merged(merged: MergedFolder, router: Mapping[str, Any] | None = None) -> MultiTaskModel:
    model = _model_class(merged.backbone).of_merged(merged, **({"router": router} if router else {})).eval()
    attach_residuals(model, merged)
    return model


def open_model(
    path: str | Path, trust_remote_code: bool = False, router: Mapping[str, Any] | None = None
) -> MultiTaskModel:
    merged = MergedFolder(path, trust_remote_code) if is_merged(path) else None
    require(not router or (merged and "gmerging" in merged.record), f"{path} has no router: only gmerge makes one.")
    if merged is not None:
        return serve_merged(merged, router)
    ((name, expert),) = open_experts([path], None, trust_remote_code).items()
    return serve_expert(name, expert)


def to_device(model: MultiTaskModel, device: str) -> MultiTaskModel:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return model.to(torch.device(device))
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"Cannot use the device '{device}': {first_line(error)}") from error


def task_of(name: str, expert: Any) -> Task | None:
    """What an expert predicts, without reading its weights."""
    if expert.modality == "molecule":
        from lightning_merge.serving.molecule import molecule_task

        head = expert.specs.get("head.weight")
        return head and molecule_task(name, head.rows, expert.task, expert)
    from lightning_merge.serving.text import text_task

    return text_task(name, expert.architecture, expert.task, expert)
