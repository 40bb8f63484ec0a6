"""Refits a task's head to its adapted embeddings, toward its expert's outputs. It needs no labels and adds no parameters."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_merge.alignment.refit import StateMap

_RIDGES = (1e3, 1e-1, 1e-2, 1e-4, 1e-6)  # the first leaves all but the bias as it is
_HELD_OUT_EVERY = 5
_FEWEST_MOLECULES = 50  # fewer cannot choose the ridge


@torch.no_grad()
def refit_head(head: nn.Linear, views: Sequence[Tensor], wanted: Tensor) -> None:
    """Each of `views` embeds the same molecules as one way of serving does, and `wanted` as the expert does."""
    if len(wanted) < _FEWEST_MOLECULES:
        return
    held_out = torch.arange(len(wanted)) % _HELD_OUT_EVERY == 0

    def fit(ridge: float, rows: Tensor | slice) -> StateMap:
        states = torch.cat([each[rows] for each in views])
        return StateMap.fit(states, wanted[rows].repeat(len(views), 1), ridge, with_offset=True)

    def error(ridge: float) -> float:
        correct = fit(ridge, ~held_out)
        return sum(float((head(correct(each[held_out])) - head(wanted[held_out])).square().mean()) for each in views)

    fit(min(_RIDGES, key=error), slice(None)).fold_into(head)
