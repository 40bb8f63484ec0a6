"""What EMR-Merging and Twin-Merging keep beside the backbone: one small file for each tensor."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from lightning_merge.checkpoints.layout import RESIDUALS
from lightning_merge.checkpoints.writer import WeightWriter
from lightning_merge.errors import require
from lightning_merge.specs import Role, TensorSpec

ROUTER_FILE = "router.safetensors"


class ResidualWriter:
    """Writes one tensor's file as its blocks of rows are merged, so that it is never in memory whole."""

    def __init__(
        self, folder: Path, name: str, rows: int, first_block: Mapping[str, Tensor], constants: Mapping[str, Tensor]
    ) -> None:
        shapes = {key: (rows, *part.shape[1:]) for key, part in first_block.items()}
        specs = {
            key: TensorSpec(key, shapes.get(key, tuple(value.shape)), value.dtype, Role.OTHER)
            for key, value in {**first_block, **constants}.items()
        }
        self._path = folder / RESIDUALS / f"{name}.safetensors"
        self._writer = WeightWriter(self._path.parent, specs, sys.maxsize, stem=name)
        self._writer.create()
        self._written = dict.fromkeys(specs, 0)
        self.append(constants)

    def append(self, parts: Mapping[str, Tensor]) -> None:
        for key, part in parts.items():
            self._written[key] += len(self._writer.write_at(key, part, self._written[key]))

    def finish(self) -> None:
        with self._path.open("r+b") as handle:
            os.fsync(handle.fileno())  # the journal has no checksum for it


def read_residual(folder: Path, name: str) -> dict[str, Tensor]:
    path = folder / RESIDUALS / f"{name}.safetensors"
    require(path.exists(), f"{path} is missing. Copy the model again.")
    return load_file(path)


def task_weight(shared: Tensor, residual: Mapping[str, Tensor], task: int, spec: TensorSpec) -> Tensor:
    """One task's own value of a tensor, given the backbone's."""
    if "up" in residual:
        change = residual["up"][task].float() @ residual["down"][task].float()
    else:
        unified, packed = residual["unified"].float(), residual["masks"][:, task]
        bits = packed[..., None] >> torch.arange(7, -1, -1, dtype=torch.uint8, device=packed.device) & 1
        change = (residual["scales"][task] * bits.flatten(1)[:, : unified.shape[1]] - 1) * unified
        if spec.role is Role.VARIANCE:
            change = torch.maximum(change, (-unified).clamp(max=0))  # no lower than the base's or the backbone's
    weight = shared.float().clone()
    matrix = weight.T if spec.transposed else weight.view(-1, change.shape[1])
    matrix[: len(change)] += change  # added tokens have no residual
    return weight.to(shared.dtype)
