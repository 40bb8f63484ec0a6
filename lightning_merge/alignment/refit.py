"""The closed-form step: a ridge regression that adapts a head to the merged backbone's activations."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class StateMap(NamedTuple):
    """An affine map from the merged model's states to an expert's: states + states·change + offset."""

    change: Tensor
    offset: Tensor

    @classmethod
    def fit(cls, states: Tensor, wanted: Tensor, ridge: float, with_offset: bool) -> "StateMap":
        """Ridge regression toward the identity. `ridge` is in mean eigenvalues of the states' scatter."""
        states, wanted = states.double(), wanted.double()
        mean, wanted_mean = (each.mean(0) * with_offset for each in (states, wanted))
        centred = states - mean
        scatter = centred.T @ centred
        scatter.diagonal().add_(ridge * scatter.diagonal().mean() + 1e-12)
        change = torch.linalg.solve(scatter, centred.T @ (wanted - wanted_mean - centred))
        return cls(change.float(), (wanted_mean - mean - mean @ change).float())

    def __call__(self, states: Tensor) -> Tensor:
        return states + states @ self.change.to(states) + self.offset.to(states)

    @torch.no_grad()
    def fold_into(self, layer: nn.Linear) -> None:
        if layer.bias is not None:
            layer.bias.add_(layer.weight @ self.offset.to(layer.weight))
        layer.weight.add_(layer.weight @ self.change.T.to(layer.weight))
