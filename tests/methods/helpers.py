import torch

from lightning_merge import TaskVectors
from lightning_merge.methods import METHODS, build_method

DATA_FREE = [name for name in METHODS if build_method(name).needs == "no data"]
EXPERTS = {"slerp": 1, "passthrough": 1, "nuslerp": 2}  # the methods that take only so many
SHAPES = [(12, 12), (30, 9), (5, 40), (9, 30), (1, 7)]


def random_vectors(shape, experts=3, seed=0):
    """Correlated, and of unequal norm, as real task vectors are."""
    generator = torch.Generator().manual_seed(seed)
    own, common = torch.randn(experts, *shape, generator=generator), torch.randn(shape, generator=generator)
    return 0.02 * (own + 0.5 * common) * torch.linspace(0.5, 1.5, experts)[:, None, None]


def inputs_for(name, inputs):
    """Arguments for merge, with no more experts than the method takes."""
    return {**inputs, "experts": dict(list(inputs["experts"].items())[: EXPERTS.get(name)])}


def solve(choice, tasks):
    """Drives a method as the engine does, on a model of one tensor."""
    method = build_method(choice)
    tasks = tasks if isinstance(tasks, TaskVectors) else TaskVectors.of(tasks)
    method.check(tasks.names)
    method.survey(lambda statistic: statistic(tasks).cpu())
    solver = method.solver(tasks)
    return torch.cat([solver(block).vector for block in tasks.blocks()])


def tolerance(name):
    """The damping of two_sided's system magnifies float32's rounding 500 times."""
    return 5e-4 if name == "two_sided" else 1e-4


def relative_error(actual, expected):
    return float((actual.cpu().double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30))
