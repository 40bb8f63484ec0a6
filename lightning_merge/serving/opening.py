"""Opens a merged model or a single expert for inference."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.checkpoints.opening import open_experts
from lightning_merge.devices import choose_device
from lightning_merge.errors import UserError, first_line, require
from lightning_merge.serving.model import MultiTaskModel
from lightning_merge.serving.residuals import attach_residuals
from lightning_merge.store.merged import MergedFolder, is_merged
from lightning_merge.tasks.molecules.modality import MOLECULES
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
    device = choose_device(device, allow_mps=False)
    try:
        return model.to(torch.device(device))
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"Cannot use the device '{device}': {first_line(error)}") from error
