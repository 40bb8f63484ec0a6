from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_merge.methods.by_angles import AngleMethod, Vectors, lengths
from lightning_merge.methods.task_vectors import TaskVectors


@dataclass
class ModelStock(AngleMethod):
    """The mean task vector times N·cos / (1 + (N − 1)·cos), where cos is the N experts' mean cosine (Jang et al., 2024)."""

    vectors: Vectors = "tensor"

    def coefficients(self, products: Tensor, tasks: TaskVectors) -> Tensor:
        count, products = tasks.experts, products[:, 1:, 1:]
        first, second = torch.triu_indices(count, count, 1)
        sizes = (lengths(products)[:, first] * lengths(products)[:, second]).clamp(min=1e-6)
        cosine = (products[:, first, second] / sizes).clamp(-1, 1).mean(1, keepdim=True).nan_to_num(1.0)
        share = (cosine / (1 + (count - 1) * cosine)).nan_to_num(0, 0, 0)
        return pad(share.expand(-1, count), (1, 0))
