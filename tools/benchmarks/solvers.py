"""The solvers alone, on random task vectors of real shapes."""

import statistics
from functools import partial

import torch

from benchmarks.measure import DEVICE, seconds
from lightning_merge import TaskVectors
from lightning_merge.methods import build_method
from lightning_merge.reporting import print_table

ROBERTA_BASE = {(768, 768): 48, (3072, 768): 12, (768, 3072): 12}
STEPS = 300


def random_vectors(experts: int, shape: tuple[int, int]) -> torch.Tensor:
    return torch.randn(experts, *shape, generator=torch.Generator().manual_seed(0)).to(DEVICE) * 1e-3


def solver_seconds(method: str | dict, vectors: torch.Tensor, repeats: int = 3) -> float:
    solve = build_method(method).merge
    return seconds(lambda: solve(TaskVectors.of(vectors)), repeats, warm_up=repeats > 1)


def textbook_step(
    vectors: torch.Tensor, merged: torch.Tensor, optimizer: torch.optim.Adam, norms: torch.Tensor
) -> None:
    optimizer.zero_grad()
    (((merged - vectors) @ vectors.mT).square() / norms).sum().backward()
    optimizer.step()


def textbook_seconds(vectors: torch.Tensor) -> float:
    """300 steps, extrapolated from the second."""
    merged = vectors.sum(0).requires_grad_()
    norms = vectors.square().sum((1, 2), keepdim=True)
    return STEPS * seconds(
        partial(textbook_step, vectors, merged, torch.optim.Adam([merged], lr=2e-5), norms), repeats=1
    )


def extrapolated(name: str, vectors: torch.Tensor, steps: int = 20) -> tuple[float, float]:
    """Seconds for 300 steps, and for one. Every step costs the same."""
    idle, busy = (solver_seconds({"name": name, "steps": count}, vectors, repeats=1) for count in (0, steps))
    return idle + (busy - idle) * STEPS / steps, (busy - idle) / steps


def against_textbook() -> None:
    totals = {"textbook WUDI": 0.0, "wudi": 0.0, "wudi_direct": 0.0, "two_sided": 0.0}
    for shape, count in ROBERTA_BASE.items():
        vectors = random_vectors(5, shape)
        # In turns, so that a slow spell hits all alike.
        rounds = [
            (
                textbook_seconds(vectors),
                extrapolated("wudi", vectors)[0],
                solver_seconds("wudi_direct", vectors, repeats=1),
                solver_seconds("two_sided", vectors, repeats=1),
            )
            for _ in range(3)
        ]
        for name, times in zip(totals, zip(*rounds, strict=True), strict=True):
            totals[name] += count * statistics.median(times)
    print_table(
        "RoBERTa-base shapes, 5 experts: one matrix per shape, times the count; 300 steps from 1 (textbook) or 20 (wudi)",
        ["solver", "seconds", "times as fast as the textbook form"],
        [(name, f"{total:.1f}", f"{totals['textbook WUDI'] / total:.1f}") for name, total in totals.items()],
    )
    vectors = random_vectors(5, (128, 128))
    exact, rounded = (
        build_method({"name": "wudi", "products": each}).merge(TaskVectors.of(vectors)).vector
        for each in ("float32", "bfloat16")
    )
    print(
        f"bfloat16 products change wudi's merged task vector by {(rounded - exact).norm() / exact.norm():.0e} of its norm (128 × 128)"
    )


def adaptive_against_wudi() -> None:
    totals = {}
    for name, experts in (("wudi", 5), ("adaptive_wudi", 5), ("adaptive_wudi", 20)):
        times = [
            [count * each for each in extrapolated(name, random_vectors(experts, shape))]
            for shape, count in ROBERTA_BASE.items()
        ]
        totals[name, experts] = tuple(map(sum, zip(*times, strict=True)))
    print_table(
        "RoBERTa-base shapes: one matrix per shape, times the count; 300 steps from 20",
        ["solver", "experts", "seconds", "of wudi's", "seconds a step"],
        [
            (*key, f"{total:.0f}", f"{total / totals['wudi', 5][0]:.2f}", f"{step:.2f}")
            for key, (total, step) in totals.items()
        ],
    )
