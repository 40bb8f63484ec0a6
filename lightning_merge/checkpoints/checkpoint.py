"""The one interface behind which every kind of checkpoint looks the same."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from lightning_merge.checkpoints.source import Source
from lightning_merge.checkpoints.task_record import TaskRecord, read_task_record
from lightning_merge.checkpoints.tensor_files import Weights, as_bytes
from lightning_merge.errors import UserError
from lightning_merge.specs import ALL_ROWS, TensorSpec

_LARGEST_WEIGHT = 1e15  # beyond it, a sum of squares overflows float32


class Checkpoint:
    """Tensors by canonical name, read on demand."""

    # ‖expert − base‖ / ‖base‖ beyond which an expert probably has another base.
    usual_distance = 0.3
    modality = "text"  # the name of the Modality that its network reads
    needs_base = False  # whether it takes its config or some tensors from the base

    def __init__(self, source: Source, weights: Weights) -> None:
        self.source, self.weights = source, weights
        self.specs: dict[str, TensorSpec] = {}
        self.keys: dict[str, str] = {}  # canonical name → key on disk
        self.task: TaskRecord | None = (weights.description or {}).get("task") or read_task_record(source.folder)

    def __str__(self) -> str:
        return self.source.label

    def files(self) -> list[Path]:
        """What an output must not replace: the weights, and whatever lies beside them, such as the tokenizer."""
        folder = self.source.folder
        beside = [path for path in folder.iterdir() if not path.is_dir()] if self.source.is_folder else []
        return [self.source.weights, *{stored.file.path for stored in self.weights.tensors.values()}, *beside]

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        """A new tensor in the stored dtype and orientation."""
        return self.weights.read(self.keys[name], rows)

    def prefetch(self, name: str) -> None:
        if name in self.keys:
            self.weights.prefetch(self.keys[name])

    def factors(self, name: str) -> tuple[Tensor, Tensor] | None:
        """(up, down) if this tensor is the base's plus up @ down, as (out, in)."""
        return None

    def parts(self, name: str) -> Iterator[Tensor]:
        """All the stored data behind a tensor, in small pieces."""
        return (self.read(name, rows) for rows in self.specs[name].row_blocks())

    def scan(self, name: str, owner: str) -> int:
        """A hash of one tensor, which must be finite. A checkpoint's hashes add up to its `digest`."""
        digest = xxhash.xxh3_128(name.encode())
        limit = _LARGEST_WEIGHT if self.specs[name].is_parameter else math.inf
        for part in self.parts(name):
            if not (size := magnitude(part)) < limit:
                found = f"a weight of {size:.0e}" if math.isfinite(size) else "NaN or infinity"
                raise UserError(f"{owner} ({self}) has {found} in {name}. Use a checkpoint from before it diverged.")
            digest.update(as_bytes(part))
        return digest.intdigest()

    def stored_names(self) -> list[str]:
        return [name for name, spec in self.specs.items() if spec.tied_to is None]

    def digest(self) -> str:
        """Identifies the weights, whatever their files and keys are called."""
        return format_digest(sum(self.scan(name, "The model") for name in self.stored_names()))


def format_digest(total: int) -> str:
    return f"xxh3:{total % (1 << 128):032x}"


def magnitude(tensor: Tensor) -> float:
    """The largest absolute value, or NaN if there is one."""
    if not tensor.is_floating_point() or tensor.numel() == 0:
        return 0.0
    return float(torch.stack(torch.aminmax(tensor)).abs().max())


def files_of(checkpoints: Iterable[Checkpoint | None]) -> list[Path]:
    return [path for each in checkpoints if each is not None for path in each.files()]
