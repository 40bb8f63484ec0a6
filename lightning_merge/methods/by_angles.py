"""The methods that mix whole tensors, or their rows, by coefficients that follow from their lengths and angles."""

from abc import abstractmethod
from typing import Literal

import torch
from torch import Tensor

from lightning_merge.methods.base import Merged, MergeMethod, Solver
from lightning_merge.methods.task_vectors import TaskVectors

Vectors = Literal["tensor", "rows", "columns"]


class AngleMethod(MergeMethod):
    """Its points are the base and the experts: their weights or, if `relative`, their differences from the base."""

    vectors: Vectors = "tensor"  # what counts as one vector
    relative = True
    by_rows = True

    @abstractmethod
    def coefficients(self, products: Tensor, tasks: TaskVectors) -> Tensor:
        """Each point's share, (vectors, points), from their dot products, (vectors, points, points). The base is first."""

    def _products(self, block: TaskVectors, vectors: Vectors) -> Tensor:
        """Of the base and the task vectors, whose small angles float32 would lose if they were added first."""
        parts = block.stacked if self.relative else torch.cat([block.origin[None], block.stacked])
        parts = parts.permute(2, 0, 1) if vectors == "columns" else parts.transpose(0, 1)
        products = (parts @ parts.mT).cpu().double()
        products = torch.nn.functional.pad(products, (1, 0, 1, 0)) if self.relative else products
        return products.sum(0, keepdim=True) if vectors == "tensor" else products

    def solver(self, tasks: TaskVectors) -> Solver:
        vectors = "tensor" if tasks.shape[1] == 1 else self.vectors  # a bias or a norm is one vector
        parts = [self._products(block, vectors) for block in tasks.blocks()]
        products = torch.cat(parts) if vectors == "rows" else torch.stack(parts).sum(0)
        points = torch.eye(tasks.experts + 1, dtype=torch.float64)
        points[:, 0] = 1  # an expert is the base plus its task vector
        shares = self.coefficients(points @ products @ points.T, tasks) @ points
        shares[:, 0] -= 1
        shares = shares.T.float().to(tasks.device)

        def solve(block: TaskVectors) -> Merged:
            own = shares[:, block.first_row : block.first_row + block.shape[0]] if vectors == "rows" else shares
            own = own[:, None] if vectors == "columns" else own[:, :, None]
            vector = (block.stacked * own[1:]).sum(0)
            return Merged(vector if self.relative else vector.addcmul_(block.origin, own[0]))

        return solve

    def merge(self, tasks: TaskVectors) -> Merged:
        return self.solver(tasks)(tasks)


def lengths(products: Tensor) -> Tensor:
    return products.diagonal(dim1=1, dim2=2).clamp(min=0).sqrt()


def arc_shares(products: Tensor, t: float, is_straight: float) -> Tensor:
    """The shares of two points in the one that is `t` of the way along their arc. Past the cosine `is_straight`, along the line."""
    cosine = products[:, 0, 1] / lengths(products).prod(1)
    angle, steps = cosine.clamp(-1, 1).acos()[:, None], products.new_tensor([1 - t, t])
    return torch.where(cosine.abs()[:, None] <= is_straight, (steps * angle).sin() / angle.sin(), steps)
