"""How the default's memory and time grow with the model, the experts and the ranks, and how well --dry_run foresees them."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

from benchmarks.measure import LIGHTNING_MERGE, Cost, command_cost
from benchmarks.random_models import BILLION, llama_family
from lightning_merge.reporting import format_bytes, print_table
from lightning_merge.settings import parse_bytes
from lightning_merge.storage import read_json

SIZES = {
    "20 million": {"experts": 5, "width": 512, "layers": 4, "vocabulary": 8000},
    "150 million": {"experts": 3, "width": 1024, "layers": 8, "vocabulary": 32000},
}


def merge_command(inputs: list[str], folder: Path, *options: object) -> list[str]:
    return [*LIGHTNING_MERGE, "merge", *inputs, "--out", str(folder / "out"), "--overwrite", *map(str, options)]


def merge_cost(inputs: list[str], folder: Path, *options: object, env: dict[str, str] | None = None) -> Cost:
    """Seconds from the first read to the last write, and the command's peak memory, with an empty layout cache."""
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, **(env or {}), "LIGHTNING_MERGE_CACHE": cache}
        cost = command_cost(merge_command(inputs, folder, *options), environment)
    return Cost(read_json(folder / "out" / "merge.json")["diagnostics"]["seconds"], cost.peak_bytes)


def foreseen_cost(inputs: list[str], folder: Path, *options: object) -> Cost:
    command = merge_command(inputs, folder, *options, "--dry_run")
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    [clock], [memory] = re.findall(r"time: (\d+):(\d+):(\d+)", printed), re.findall(r"per rank: (.*)", printed)
    return Cost(
        sum(int(part) * unit for part, unit in zip(clock, (3600, 60, 1), strict=True)), parse_bytes(memory, "it")
    )


def estimates(sizes: dict[str, dict[str, int]] = SIZES) -> None:
    rows = []
    for size, shape in sizes.items():
        with tempfile.TemporaryDirectory() as scratch:
            inputs = llama_family(Path(scratch), **shape)
            for method in ("two_sided", "ties"):
                guess, cost = (each(inputs, Path(scratch), "--method", method) for each in (foreseen_cost, merge_cost))
                errors = [f"{own / measured - 1:+.0%}" for own, measured in zip(guess, cost, strict=True)]
                rows.append((size, method, f"{cost.seconds:.1f}", errors[0], format_bytes(cost.peak_bytes), errors[1]))
    header = ["parameters", "method", "seconds", "--dry_run's error", "peak memory", "--dry_run's error"]
    print_table("Random bfloat16 Llamas, without start-up", header, rows)


def billion() -> None:
    estimates({"1.24 billion": BILLION})


def growth() -> None:
    costs = {}
    for layers, experts in ((4, 5), (40, 5), (4, 20)):
        with tempfile.TemporaryDirectory() as scratch:
            costs[layers, experts] = merge_cost(llama_family(Path(scratch), experts, 512, layers), Path(scratch))
    first_time, first_peak = costs[4, 5]
    print_table(
        "The default on a Llama of width 512, without start-up",
        ["layers", "experts", "seconds", "ratio", "peak memory", "ratio"],
        [
            (*size, f"{time:.1f}", f"{time / first_time:.2f}", format_bytes(peak), f"{peak / first_peak:.2f}")
            for size, (time, peak) in costs.items()
        ],
    )


def ranks() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        inputs, options = (
            llama_family(Path(scratch), experts=5, width=512, layers=12),
            ["--accelerator", "cpu", "--devices"],
        )
        one, two = (
            merge_cost(inputs, Path(scratch), *options, n, env={"OMP_NUM_THREADS": "1"}).seconds for n in (1, 2)
        )
    print(
        f"The default on one-thread ranks, without start-up: {one:.1f} s on one, {two:.1f} s on two, {one / two:.2f} times as fast"
    )
