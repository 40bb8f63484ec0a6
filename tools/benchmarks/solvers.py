"""The solvers alone, on random task vectors of real shapes."""

import math
import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch.utils.flop_counter import FlopCounterMode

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


def product_flops(name: str) -> float:
    """Of all RoBERTa-base's matrices, as torch counts them: products only, and no factorisations."""
    total = 0.0
    for shape, count in ROBERTA_BASE.items():
        vectors = random_vectors(5, shape)
        if name == "textbook WUDI":
            merged = vectors.sum(0).requires_grad_()
            total += (
                count
                * STEPS
                * counted(partial(textbook_step, vectors, merged, torch.optim.Adam([merged]), torch.ones(())))
            )
            continue
        choices = [{"name": name, "steps": steps} for steps in (0, 1)] if name == "wudi" else [name]
        flops = [counted(partial(build_method(each).merge, TaskVectors.of(vectors))) for each in choices]
        total += count * (flops[0] + STEPS * (flops[-1] - flops[0]))
    return total


def counted(work: Callable[[], object]) -> int:
    aten = torch.ops.aten
    in_place = dict.fromkeys(
        (aten.addmm_, aten.baddbmm_), lambda _, left, right, *__, **___: 2 * math.prod(left) * right[-1]
    )
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        work()
    return counter.get_total_flops()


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
    matrix = random_vectors(1, (2048, 2048))[0]
    rate = 2 * 2048**3 / seconds(lambda: matrix @ matrix, repeats=9)
    print_table(
        f"The machine multiplies matrices at {rate / 1e9:.0f} GFLOP/s. "
        "RoBERTa-base shapes, 5 experts: one matrix per shape, times the count; 300 steps from 1 (textbook) or 20 (wudi)",
        ["solver", "seconds", "times as fast as the textbook form", "share of that rate"],
        [
            (
                name,
                f"{total:.1f}",
                f"{totals['textbook WUDI'] / total:.1f}",
                f"{product_flops(name) / total / rate:.0%}",
            )
            for name, total in totals.items()
        ],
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
