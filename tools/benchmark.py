"""Speed and memory, as ratios from one run. Use an idle machine: .venv/bin/python tools/benchmark.py [NAME ...]"""

import compileall
import os
import platform
import sys
from pathlib import Path
from pkgutil import resolve_name

from lightning_merge.process import quieten_libraries, tune_process

BENCHMARKS = {
    "solvers": "benchmarks.solvers:against_textbook",
    "mergekit": "benchmarks.commands:against_mergekit",
    "billion_ties": "benchmarks.commands:billion_ties",
    "recipes": "benchmarks.commands:recipes",
    "adaptive": "benchmarks.solvers:adaptive_against_wudi",
    "finetune": "benchmarks.text:against_trainer",
    "serving": "benchmarks.serving:against_separate_experts",
    "molecules": "benchmarks.molecules:all_kernels",
    "predict": "benchmarks.molecules:prediction",
    "forest": "benchmarks.assays:against_forest",
    "router": "benchmarks.assays:router",
    "coverage": "benchmarks.assays:coverage",
    "lora": "benchmarks.lora:adapters_against_full_models",
    "language": "benchmarks.language:against_recipes",
    "growth": "benchmarks.scale:growth",
    "ranks": "benchmarks.scale:ranks",
    "billion": "benchmarks.scale:billion",
    "estimates": "benchmarks.scale:estimates",
    "gpus": "benchmarks.gpus:report",
    "kills": "benchmarks.kills:twenty_kills",
}


def main(names: list[str]) -> None:
    if not set(names) <= set(BENCHMARKS):
        sys.exit(f"{__doc__}\nNames: {', '.join(BENCHMARKS)}")
    sys.path.append(str(Path(__file__).parents[1]))  # the tests' oracles are also the baselines here
    compileall.compile_dir(Path(__file__).parents[1] / "lightning_merge", quiet=1)  # as in an installed package
    tune_process()
    quieten_libraries()
    print(f"{platform.platform()}, {os.cpu_count()} cores")
    for name in names or BENCHMARKS:
        resolve_name(BENCHMARKS[name])()


if __name__ == "__main__":
    main(sys.argv[1:])
