"""Hashes a checkpoint's tensors, and refuses weights that diverged."""

import math
from collections.abc import Callable, Iterable, Mapping

import torch
import xxhash
from torch import Tensor

from lightning_merge.checkpoints.tensor_files import as_bytes
from lightning_merge.errors import UserError
from lightning_merge.specs import TensorSpec

_LARGEST_WEIGHT = 1e15  # beyond it, a sum of squares overflows float32


class Scanner:
    """A tensor whose rows all pass `see`, in order, is not read again for its hash. `owner` names the checkpoint in a refusal."""

    def __init__(self, specs: Mapping[str, TensorSpec], parts: Callable[[str], Iterable[Tensor]], owner: str) -> None:
        self._specs, self._parts, self._owner = specs, parts, owner
        self._hashes: dict[str, int] = {}
        self._begun: dict[str, tuple[int, xxhash.xxh3_128]] = {}  # the next row, and the hash up to it

    def see(self, name: str, rows: slice, tensor: Tensor) -> None:
        first, end, _ = rows.indices(self._specs[name].rows)
        if name in self._hashes or (first and self._begun.get(name, (0,))[0] != first):
            return
        digest = self._begun.pop(name)[1] if first else xxhash.xxh3_128(name.encode())
        self._add(digest, name, tensor)
        if end == self._specs[name].rows:
            self._hashes[name] = digest.intdigest()
        else:
            self._begun[name] = end, digest

    def hash_of(self, name: str) -> int:
        """The hashes of a checkpoint's stored tensors add up to its digest."""
        if name not in self._hashes:
            digest = xxhash.xxh3_128(name.encode())
            for part in self._parts(name):
                self._add(digest, name, part)
            self._hashes[name] = digest.intdigest()
        return self._hashes[name]

    def _add(self, digest: xxhash.xxh3_128, name: str, part: Tensor) -> None:
        if not (size := magnitude(part)) < (_LARGEST_WEIGHT if self._specs[name].is_parameter else math.inf):
            found = f"a weight of {size:.0e}" if math.isfinite(size) else "NaN or infinity"
            raise UserError(f"{self._owner} has {found} in {name}. Use a checkpoint from before it diverged.")
        digest.update(as_bytes(part))


def format_digest(total: int) -> str:
    return f"xxh3:{total % (1 << 128):032x}"


def magnitude(tensor: Tensor) -> float:
    """The largest absolute value, or NaN if there is one."""
    if not tensor.is_floating_point() or tensor.numel() == 0:
        return 0.0
    return float(torch.stack(torch.aminmax(tensor)).abs().max())
