"""Reads one matrix's task vectors out of a base and its experts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.devices import send
from lightning_merge.specs import ALL_ROWS, Role, TensorSpec, row_blocks

_HALF_DTYPES = (torch.float16, torch.bfloat16)


def matrix_shape(spec: TensorSpec, rows: int | None = None) -> tuple[int, int]:
    """The shape in which methods see a tensor."""
    shape = (rows or spec.rows, spec.size // max(1, spec.rows))
    return (shape[1], shape[0]) if spec.transposed else shape


def read_matrix(checkpoint: Checkpoint, spec: TensorSpec, rows: slice, index: int | None = None) -> Tensor:
    """Rows of the matrix that methods see, in the stored dtype. `index` picks one slice of a stack.

    The result is never a view of a larger tensor, which would stay in memory with it.
    """
    if index is not None:
        matrix = checkpoint.read_watched(spec.name, slice(index, index + 1))[0]
        tensor = (matrix.T if spec.slices_transposed else matrix)[rows].clone(memory_format=torch.contiguous_format)
    elif spec.transposed:
        tensor = torch.cat(
            [checkpoint.read_watched(spec.name, at)[:, rows].T.contiguous() for at in spec.row_blocks()], dim=1
        )
    else:
        tensor = torch.atleast_1d(checkpoint.read_watched(spec.name, rows))
        tensor = tensor.reshape(len(tensor), matrix_shape(spec)[1])
    return tensor.float() if tensor.dtype is torch.float64 else tensor  # not every device has float64


def is_only_rounded(base: Checkpoint, expert: Checkpoint, spec: TensorSpec, index: int | None) -> bool:
    """Whether an expert's tensor is the base's in half precision, as when a frozen layer is saved in float16."""
    # The base may be the rounded one. That is safe to assume only of a matrix, where any training shows in the small entries.
    directions = [(base, expert), (expert, base)][: 2 if spec.role in (Role.LINEAR, Role.STACK) else 1]
    rows = min(each.specs[spec.name].rows for each in (base, expert))
    blocks = [slice(index, index + 1)] if index is not None else list(row_blocks(rows, spec.block_rows))
    first_rows = {each: each.read(spec.name, slice(blocks[0].start, blocks[0].start + 1)) for each in (base, expert)}

    def rounds_to(exact: Checkpoint, rounded: Checkpoint, dtype: torch.dtype) -> bool:
        return (
            first_rows[exact].dtype != dtype
            and torch.equal(first_rows[exact].to(dtype).float(), first_rows[rounded].float())
            and all(
                torch.equal(exact.read(spec.name, at).to(dtype).float(), rounded.read(spec.name, at).float())
                for at in blocks
            )
        )

    return any(rounds_to(*pair, dtype) for pair in directions for dtype in _HALF_DTYPES)


@dataclass
class MatrixReader:
    """One matrix, or one slice of a stack, in the base and every expert."""

    base: Checkpoint
    experts: Sequence[Checkpoint]
    spec: TensorSpec
    device: torch.device
    index: int | None = None
    _last_origin: tuple[slice, Tensor] | None = None

    @cached_property
    def factors(self) -> list[tuple[Tensor, Tensor] | None]:
        pairs = (expert.factors(self.spec.name) for expert in self.experts)
        return [pair and (send(pair[0], self.device), send(pair[1], self.device)) for pair in pairs]

    @cached_property
    def _unchanged(self) -> list[bool]:
        return [
            pair is None and is_only_rounded(self.base, expert, self.spec, self.index)
            for expert, pair in zip(self.experts, self.factors, strict=True)
        ]

    def origin(self, rows: slice = ALL_ROWS) -> Tensor:
        """The base's rows, in float32. The last ones are kept: each block needs them to subtract, and again to add."""
        if self._last_origin is None or self._last_origin[0] != rows:
            self._last_origin = None  # so that two blocks are never held
            self._last_origin = rows, send(read_matrix(self.base, self.spec, rows, self.index), self.device).float()
        return self._last_origin[1]

    def task_vectors(self, rows: slice) -> Tensor:
        """(experts, rows, columns), subtracted in float32."""
        origin = self.origin(rows)
        stacked = origin.new_empty(len(self.experts), *origin.shape)
        for vector, expert, pair, unchanged in zip(stacked, self.experts, self.factors, self._unchanged, strict=True):
            if pair is not None:
                torch.mm(pair[0][rows], pair[1], out=vector)
            elif unchanged:
                vector.zero_()
            else:
                torch.sub(send(read_matrix(expert, self.spec, rows, self.index), self.device), origin, out=vector)
        return stacked
