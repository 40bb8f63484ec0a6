"""Numbers as text, with seven significant digits. Python's own formatting would be a fifth of `predict` on hundreds of labels."""

from collections.abc import Sequence

import numpy as np

# A probability is ",0." with up to three zeros, then three digits and four. Trailing zeros are left out.
_DECADES, _SCALES = np.array([1e-3, 1e-2, 1e-1]), np.array([1e10, 1e9, 1e8, 1e7])
_STARTS = np.array([",0.000", ",0.00", ",0.0", ",0."], dtype="S8").view(np.uint64)
_THREE = np.array([f"{number:03}" for number in range(1000)], dtype="S4").view(np.uint32)
_LAST_FOUR = np.array([f"{number:04}".rstrip("0") for number in range(10_000)], dtype="S4").view(np.uint32)


def joined(numbers: Sequence[float]) -> str:
    return (",%.7g" * len(numbers))[1:] % tuple(numbers)


def joined_array(numbers: np.ndarray) -> str:
    """`joined` for float32 values, which is quick for those between 0.0001 and 1."""
    values = numbers.astype(np.float64)
    is_usual = (values >= 1e-4) & (values < 1)
    decade = _DECADES.searchsorted(values, side="right")
    first, last = np.divmod(np.rint(np.where(is_usual, values, 0) * _SCALES[decade]).astype(np.int32), 10_000)
    slots = np.empty((len(values), 2), dtype=np.uint64)  # 16 bytes for each, padded with nulls
    slots[:, 0], digits = _STARTS[decade], slots.view(np.uint32)
    digits[:, 2], digits[:, 3] = _THREE.take(first, mode="clip"), _LAST_FOUR[last]
    [others] = (last == 0).nonzero()  # unusual, short, or rounded up to the next decade
    slots.view("S16")[others, 0] = [b",%.7g" % each for each in values[others].tolist()]
    return slots.tobytes().translate(None, b"\0")[1:].decode()
