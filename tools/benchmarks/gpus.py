"""Tests and times this machine's GPUs, and prints a Markdown table to paste into a report."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks.random_models import BILLION, llama_family
from benchmarks.scale import merge_cost
from lightning_merge.merging.output import library_versions

ROOT = Path(__file__).parents[2]


def run_tests() -> str:
    tests = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "gpu"], cwd=ROOT, stdout=subprocess.PIPE, text=True
    )
    print(tests.stdout, file=sys.stderr)
    return tests.stdout.strip().splitlines()[-1]


def merges(shape: dict[str, int], setups: list[tuple[str, int]]) -> Iterator[tuple[str, str]]:
    """Each set-up is an accelerator and a number of devices. The others are compared with the first."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        inputs, key = llama_family(folder, **shape), "model.layers.0.mlp.down_proj.weight"
        for method in ("two_sided", "ties"):
            first = None
            for accelerator, devices in setups:
                options = ["--method", method, "--dtype", "float32", "--max_shard_size", "1TB"]
                seconds = merge_cost(
                    inputs, folder, *options, "--accelerator", accelerator, "--devices", devices
                ).seconds
                weight = load_file(folder / "out/model.safetensors")[key].clone()
                first = first or (seconds, weight)
                gap = (weight - first[1]).abs().max()
                yield (
                    f"`{method}` on {devices} × {accelerator}",
                    f"{seconds:.1f} s, {first[0] / seconds:.1f} times as fast, differs by {gap:.0e}",
                )


def report() -> None:
    count = torch.cuda.device_count()
    if not count:
        return print("gpus: torch finds no CUDA device here.")
    setups = [("cpu", 1), *(("cuda", devices) for devices in sorted({1, count}))]
    rows = [
        ("GPUs", ", ".join(map(torch.cuda.get_device_name, range(count)))),
        ("versions", ", ".join(map(" ".join, library_versions().items()))),
        ("tests", run_tests()),
        *merges(BILLION, setups),
    ]
    print("| three experts of 1.24 billion parameters | |\n| --- | --- |")
    print("\n".join(f"| {name} | {value} |" for name, value in rows))
