"""A tensor's name, shape, dtype and role, which are known without reading it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

BLOCK_VALUES = 1 << 21
ALL_ROWS = slice(None)


class Role(StrEnum):
    LINEAR = "linear"
    STACK = "stack"  # linear weights along the first axis, as in a mixture of experts
    EMBEDDING = "embedding"
    NORM = "norm"
    BIAS = "bias"
    BUFFER = "buffer"
    VARIANCE = "variance"
    OTHER = "other"


@dataclass(frozen=True)
class TensorSpec:
    """A tensor under its canonical name, with the shape that it has on disk."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    role: Role
    head: bool = False
    transposed: bool = False  # a linear weight stored as (in, out)
    slices_transposed: bool = False  # a stack stored as (count, in, out)
    tied_to: str | None = None
    per_token: bool = False  # one row for each entry of the vocabulary

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def is_parameter(self) -> bool:
        return self.role not in (Role.BUFFER, Role.VARIANCE)

    @property
    def one_slice(self) -> TensorSpec:
        """One linear weight of a stack."""
        return TensorSpec(self.name, self.shape[1:], self.dtype, Role.LINEAR, transposed=self.slices_transposed)

    @property
    def block_rows(self) -> int:
        """How many stored rows make one block of about BLOCK_VALUES values."""
        return max(1, BLOCK_VALUES * self.rows // max(1, self.size))

    def row_blocks(self) -> Iterator[slice]:
        return row_blocks(self.rows, self.block_rows)


def row_blocks(rows: int, block_rows: int) -> Iterator[slice]:
    return (slice(start, min(rows, start + block_rows)) for start in range(0, rows, block_rows))
