"""One tensor's task vectors, read only when a method asks for them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lightning_merge.specs import row_blocks

Factors = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class TaskVectors:
    """The experts' differences from the base, in float32.

    Every tensor comes as a matrix: a linear weight as (out, in), anything else with its first axis as rows.
    """

    name: str
    names: Sequence[str]  # of the tasks
    shape: tuple[int, int]
    read: Callable[[slice], Tensor]
    device: torch.device
    block_rows: int
    factors: Sequence[Factors | None]  # (up, down) with τ = up @ down, for a LoRA expert
    linear: bool = True
    first_row: int = 0
    generative: bool = False  # whether all tasks write text through one shared head
    read_origin: Callable[[slice], Tensor] | None = None  # the base's rows. Without it, the base is 0

    @classmethod
    def of(
        cls, stacked: Tensor, name: str = "tensor", block_rows: int | None = None, origin: Tensor | None = None
    ) -> TaskVectors:
        """Task vectors that are already in memory, as (experts, rows, columns)."""
        experts, rows, columns = stacked.shape
        stacked = stacked.float()
        names = [str(index) for index in range(experts)]
        return cls(
            name,
            names,
            (rows, columns),
            lambda at: stacked[:, at],
            stacked.device,
            block_rows or rows,
            [None] * experts,
            read_origin=None if origin is None else origin.float().__getitem__,
        )

    @property
    def experts(self) -> int:
        return len(self.names)

    @cached_property
    def stacked(self) -> Tensor:
        """(experts, rows, columns). Shared with the engine: do not change it in place."""
        return self.read(slice(self.first_row, self.first_row + self.shape[0]))

    @cached_property
    def origin(self) -> Tensor:
        """The base's values, (rows, columns), for the few methods that are not a function of the task vectors alone."""
        if self.read_origin is None:
            return torch.zeros(self.shape, device=self.device)
        return self.read_origin(slice(self.first_row, self.first_row + self.shape[0]))

    def blocks(self) -> Iterator[TaskVectors]:
        if self.block_rows >= self.shape[0]:
            yield self
            return
        for rows in row_blocks(self.shape[0], self.block_rows):
            block = replace(
                self,
                shape=(rows.stop - rows.start, self.shape[1]),
                first_row=self.first_row + rows.start,
                factors=[pair and (pair[0][rows], pair[1]) for pair in self.factors],
            )
            if "stacked" in self.__dict__:
                block.__dict__["stacked"] = self.stacked[:, rows]
            yield block
