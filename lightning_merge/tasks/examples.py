"""Inputs encoded for a network, and the order in which they are batched."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_merge.errors import require
from lightning_merge.reporting import note
from lightning_merge.tables.columns import Inputs

PADDING = -1e4  # fills out a row of outputs that is shorter than others: a logit that never wins, and no offset

_BUCKET_BATCHES = 50


class Examples(ABC):
    sizes: np.ndarray  # tokens or atoms in each example
    errors: dict[int, str]  # the inputs that could not be encoded, which keep their place
    padded: bool  # whether a batch costs as much as its longest example
    truncated = 0
    inputs: Sequence[Inputs] = ()  # kept by the examples whose outputs point into their texts

    def __len__(self) -> int:
        return len(self.sizes)

    @abstractmethod
    def batch(self, indices: Sequence[int]) -> Any:
        """What the network takes."""

    def usable(self) -> list[int]:
        return [index for index in range(len(self)) if index not in self.errors]

    def report(self, what: str) -> None:
        """Says how many rows were skipped or cut, and refuses if none is left."""
        if self.errors:
            reason = next(iter(self.errors.values()))
            require(len(self.errors) < len(self), f"{what} are all unusable: {reason}. Check the input columns.")
            note(f"{what}: skipped {len(self.errors)} of {len(self)}, the first because {reason}.")
        if self.truncated:
            note(f"{what}: cut {self.truncated} of {len(self)} to the length limit.")

    def inference_batches(self, batch_size: int) -> list[list[int]]:
        order = self.usable()
        if self.padded:
            order.sort(key=lambda index: -self.sizes[index])
        return [order[start : start + batch_size] for start in range(0, len(order), batch_size)]

    def training_batches(self, batch_size: int, seed: Sequence[int]) -> list[list[int]]:
        """Shuffled. Padded examples are sorted within runs of batches, so that each batch has one length."""
        random = np.random.default_rng(seed)
        order = random.permutation(self.usable())
        if self.padded:
            runs = np.split(order, range(batch_size * _BUCKET_BATCHES, len(order), batch_size * _BUCKET_BATCHES))
            order = np.concatenate([run[np.argsort(self.sizes[run], kind="stable")] for run in runs])
        batches = np.split(order, range(batch_size, len(order), batch_size))
        return [batches[index].tolist() for index in random.permutation(len(batches))]


Outputs = tuple[Sequence[int], Tensor]  # a batch's rows, and the head's outputs for them


def stack_outputs(pieces: Sequence[Outputs], count: int) -> Tensor:
    """`count` rows in order, padded to one width. A row that no piece has is NaN."""
    width = max((values.shape[1] for _, values in pieces), default=1)
    outputs = torch.full((count, width), torch.nan)
    for indices, values in pieces:
        outputs[list(indices)] = pad(values.float(), (0, width - values.shape[1]), value=PADDING)
    return outputs
