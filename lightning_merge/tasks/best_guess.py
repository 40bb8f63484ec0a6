"""A guess at the outputs of a perfect model, when all that is known is those of a merged model and of its expert."""

import torch
from torch import Tensor


def best_guess(outputs: Tensor, experts: Tensor, generator: torch.Generator) -> Tensor:
    """The expert's outputs, moved toward the model's by a random weight. Each is (rows, outputs).

    An expert is not the truth: where a close copy differs from it, the copy is often right. So the weight is between 0
    and 1 for a close copy, and falls below 0, which is worse than trusting the expert, as their correlation drops.
    """
    ours, theirs = (each - each.mean(0) for each in (outputs, experts))
    ours = ours * theirs.norm() / ours.norm().clamp(min=1e-12)
    correlation = (ours * theirs).sum() / theirs.square().sum().clamp(min=1e-12)
    weight = correlation.clamp(min=0) ** 4 - torch.rand((), generator=generator)
    return experts + weight * (ours - theirs)
