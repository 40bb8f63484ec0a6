"""Which tensors a merged model shares, which it keeps per task, and what they are called on disk."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.errors import UserError
from lightning_merge.specs import TensorSpec

HEADS = "heads"
HEAD_FILE = "head.safetensors"
MERGE_FILE = "merge.json"
RESIDUALS = "residuals"


class Layout(ABC):
    def __init__(self, base: Checkpoint, experts: Mapping[str, Checkpoint]) -> None:
        self.base, self.experts = base, experts
        self.shared: dict[str, TensorSpec] = {}  # by canonical name, as they will be stored
        self.keys: dict[str, str] = {}  # canonical name → key in the merged file
        self.heads: dict[str, list[str]] = {}  # task → canonical names
        self.pooler: list[str] = []  # the names, among `shared`, of a pooler's tensors

    @property
    def is_generative(self) -> bool:
        """Whether all tasks write text through one shared head."""
        return False

    def shared_pooler(self) -> list[str]:
        """The tensors of a pooler that every task's own classifier reads, and that none keeps for itself."""
        return [
            name
            for name in self.pooler
            if all(head and name not in head and name in self.experts[task].specs for task, head in self.heads.items())
        ]

    def merged_rows(self, name: str) -> int:
        """How many leading rows of a tensor go through the method. `extra_rows` gives the others."""
        return self.shared[name].rows

    def extra_rows(self, name: str) -> Tensor | None:
        return None

    @abstractmethod
    def write_files(self, folder: Path, dtype: torch.dtype) -> None:
        """Writes what goes beside the weights: configs, for the model and each head, and tokenizers."""

    def shape_error(self, task: str, name: str) -> UserError:
        def shape(checkpoint: Checkpoint) -> str:
            return f"has shape {checkpoint.specs[name].shape}" if name in checkpoint.specs else "is absent"

        return UserError(
            f"{name} {shape(self.experts[task])} in expert '{task}' ({self.experts[task]}), but {shape(self.base)} in "
            f"the base ({self.base}). Every expert must be fine-tuned from --base."
        )
