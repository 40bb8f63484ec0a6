"""A GNN layer for inference, with its adapter and batch norm folded into its weights, so that its states are touched fewer times."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from lightning_merge.models.adapters import Adapter
from lightning_merge.models.gnn import Encoder, GcnLayer
from lightning_merge.models.graphs import BOND_TYPES


class FoldedLayer(NamedTuple):
    """An atom's `sums` are its neighbours' weighted states·`message`, plus its bond counts and a 1, times `bonds`.

    Its `outputs` are the normalised states before the adapter's correction, and then the adapter's codes before their ReLU.
    """

    message: Tensor
    bonds: Tensor
    second: tuple[Tensor, Tensor] | None  # the bias and weight of a GIN's second linear layer
    up: Tensor  # from codes to the correction

    @classmethod
    def of(cls, encoder: Encoder, adapter: Adapter | None, layer: int) -> Self:
        convolution: Any = encoder.gnns[layer]
        norm: Any = encoder.batch_norms[layer]
        if adapter is None:
            mean, variance, down = norm.running_mean, norm.running_var, norm.weight.new_zeros(0, encoder.width)
            up = down.T
        else:
            mean, variance, down, up = (
                each[layer] for each in (adapter.mean, adapter.variance, adapter.down, adapter.up)
            )
        scale = norm.weight * (variance + norm.eps).rsqrt()
        shift, bonds = torch.cat([norm.bias - mean * scale, down.new_zeros(len(down))]), convolution.bond_table()

        def to_outputs(raw: Tensor) -> Tensor:
            return torch.cat([raw * scale, raw @ down.T], dim=-1)

        if isinstance(convolution, GcnLayer):
            bonds[:BOND_TYPES] += convolution.linear.bias  # each message comes over a bond of one type
            bonds = torch.cat([to_outputs(bonds), shift[None]])
            return cls(to_outputs(convolution.linear.weight.T), bonds, None, up.T * -scale)
        first, _, second = convolution.mlp
        bonds = torch.cat([bonds @ first.weight.T, first.bias[None]])
        return cls(first.weight.T, bonds, (to_outputs(second.bias) + shift, to_outputs(second.weight.T)), up.T * -scale)

    @property
    def width(self) -> int:
        return self.up.shape[1]

    def states(self, sums: Tensor) -> Tensor:
        """What the next layer reads. It overwrites `sums`."""
        outputs = sums if self.second is None else torch.addmm(self.second[0], sums.relu_(), self.second[1])
        return outputs[:, : self.width].addmm_(outputs[:, self.width :].relu(), self.up).relu_()
