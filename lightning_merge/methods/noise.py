"""Random numbers for a tensor's entries, which no rank or block size changes."""

import numpy as np
import torch
import xxhash
from torch import Tensor


def uniform(key: str, first_row: int, shape: tuple[int, ...]) -> Tensor:
    """Rows of the one stream that `key` names."""
    stream = np.random.PCG64(xxhash.xxh3_64_intdigest(key.encode()))
    stream.advance(first_row * shape[1])
    return torch.from_numpy(np.random.Generator(stream).random(shape))
