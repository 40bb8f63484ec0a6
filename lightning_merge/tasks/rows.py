"""A task's examples in memory."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import xxhash
from torch import Tensor

from lightning_merge.errors import require
from lightning_merge.reporting import note
from lightning_merge.tables.columns import Inputs

Split = Literal["train", "selection", "test"]


@dataclass(frozen=True)
class Rows:
    inputs: list[Inputs]
    targets: Tensor  # (rows, labels), NaN where unlabelled

    @classmethod
    def unlabelled(cls, inputs: list[Inputs]) -> "Rows":
        return cls(inputs, torch.empty(len(inputs), 0))

    def __len__(self) -> int:
        return len(self.inputs)

    def take(self, indices: Sequence[int]) -> "Rows":
        return Rows([self.inputs[index] for index in indices], self.targets[list(indices)])

    def first(self, count: int | None) -> "Rows":
        return Rows(self.inputs[:count], self.targets[:count])

    def sample(self, count: int | None, seed: int) -> "Rows":
        if count is None or count >= len(self):
            return self
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        return self.take(sorted(order[:count].tolist()))

    def labelled(self, what: str) -> "Rows":
        """The rows that have a label. `what` names these rows in a note on the others."""
        if not self.targets.shape[1]:  # of a task that needs no label column
            return self
        labelled = self.take((~self.targets.isnan()).any(1).nonzero()[:, 0].tolist())
        require(len(labelled), f"{what} has no labelled rows. Give more rows, or a file with labels.")
        if len(labelled) < len(self):
            note(f"{what}: left out {len(self) - len(labelled)} rows without a label.")
        return labelled

    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(json.dumps(self.inputs).encode() + self.targets.numpy().tobytes())

    def split_off(self, count: int) -> tuple["Rows", "Rows"]:
        """(rest, about `count` rows), chosen by the text's hash: no seed or row order changes it, and repeats stay together."""
        keys = [
            xxhash.xxh3_64_intdigest(" ".join(" ".join(inputs).casefold().split()).encode(errors="surrogatepass"))
            for inputs in self.inputs
        ]
        cutoff = max(sorted(keys)[: max(1, count)], default=0)
        return (
            self.take([index for index, key in enumerate(keys) if key > cutoff]),
            self.take([index for index, key in enumerate(keys) if key <= cutoff]),
        )
