"""Timing of functions, and time and peak memory of whole commands."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LIGHTNING_MERGE = [sys.executable, "-m", "lightning_merge"]

# A child's peak memory starts at its parent's, so a small process in between does the measuring.
_MEASURE = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(json.dumps([time.perf_counter() - start, peak]))
"""


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int


def seconds(work: Callable[[], object], repeats: int = 3, warm_up: bool = True) -> float:
    if warm_up:
        work()
    times = []
    for _ in range(repeats):
        start = _now()
        work()
        times.append(_now() - start)
    return statistics.median(times)


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def command_cost(command: Sequence[object], env: Mapping[str, str] | None = None) -> Cost:
    result = subprocess.run(
        [sys.executable, "-c", _MEASURE, *map(str, command)], capture_output=True, text=True, env=env
    )
    if result.returncode:
        sys.exit(f"{command} failed:\n{result.stderr[-3000:]}")
    return Cost(*json.loads(result.stdout))
