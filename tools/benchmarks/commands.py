"""Whole commands against mergekit's, start-up included."""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml
from safetensors.torch import load_file

from benchmarks.measure import LIGHTNING_MERGE, Cost, command_cost
from benchmarks.random_models import BILLION, llama_family
from lightning_merge.checkpoints.source import find_source
from lightning_merge.reporting import format_bytes, print_table
from lightning_merge.storage import cache_folder

TOOLS = Path(__file__).parents[1]
MERGEKIT = "mergekit==0.1.5"
REPEATS = 3
SMALL_MODELS = {"hidden_size": 1024, "intermediate_size": 4096}  # with four layers, 63 million parameters


def install_mergekit() -> Path:
    environment = cache_folder("benchmarks", "mergekit")
    program = environment / "bin" / "mergekit-yaml"
    if not program.exists():
        torch = next(
            line for line in (TOOLS / "tested-versions.txt").read_text().splitlines() if line.startswith("torch==")
        )
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run([environment / "bin" / "pip", "install", "--quiet", torch, MERGEKIT], check=True)
    return program


def mergekit_cost(recipe: dict[str, Any], *options: str) -> Cost:
    """Leaves recipe.yml, and the model in `theirs`. For its model card, mergekit would ask the Hub about each name."""
    Path("recipe.yml").write_text(yaml.safe_dump(recipe))
    shutil.rmtree("theirs", ignore_errors=True)
    return command_cost([install_mergekit(), "recipe.yml", "theirs", "--no-write-model-card", *options])


def our_cost(*arguments: object, cold: bool = True) -> Cost:
    """Leaves the model in `ours`. A cold run starts with an empty layout cache."""
    for folder in ("ours", "our-cache")[: 1 + cold]:
        shutil.rmtree(folder, ignore_errors=True)
    environment = {**os.environ, "LIGHTNING_MERGE_CACHE": "our-cache"}
    return command_cost([*LIGHTNING_MERGE, "merge", *arguments, "--out", "ours"], environment)


def against(cost: Cost, reference: Cost) -> list[str]:
    return [
        f"{cost.seconds:.1f} ({cost.seconds / reference.seconds:.2f})",
        f"{format_bytes(cost.peak_bytes)} ({cost.peak_bytes / reference.peak_bytes:.2f})",
    ]


def print_costs(title: str, costs: dict[str, Cost]) -> None:
    rows = [(name, *against(cost, costs[MERGEKIT])) for name, cost in costs.items()]
    print_table(title, ["command", "seconds (of mergekit's)", "peak memory (of mergekit's)"], rows)


def against_mergekit() -> None:
    quickstart = yaml.safe_load((TOOLS.parent / "configs" / "quickstart.yaml").read_text())
    base, *experts = (str(find_source(name).folder) for name in (quickstart["base"], *quickstart["experts"].values()))
    models = [{"model": expert, "parameters": {"weight": 0.7}} for expert in experts]
    recipe = {"merge_method": "task_arithmetic", "base_model": base, "models": models}
    merge = ["--base", base, "--experts", f"a={experts[0]}", f"b={experts[1]}", "--method", "task_arithmetic"]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        # In turns, so that a slow spell hits all alike.
        runs = [
            (mergekit_cost(recipe, "--allow-crimes"), our_cost(*merge), our_cost(*merge, cold=False))
            for _ in range(REPEATS)
        ]
        key = "encoder.layer.5.output.dense.weight"
        peer = {name.removeprefix("roberta."): value for name, value in load_file("theirs/model.safetensors").items()}
        difference = (peer[key] - load_file("ours/model.safetensors")[key]).abs().max()
    medians = (Cost(*map(statistics.median, zip(*each, strict=True))) for each in zip(*runs, strict=True))
    print_costs(
        f"task_arithmetic on the quickstart's models, median of {REPEATS}. The results differ by {difference:.1e}.",
        dict(zip((MERGEKIT, "a first merge", "with the layout cached"), medians, strict=True)),
    )


def billion_ties() -> None:
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        inputs = llama_family(Path(scratch), **BILLION)
        models = [{"model": expert, "parameters": {"weight": 1, "density": 0.2}} for expert in inputs[3:]]
        costs = {
            MERGEKIT: mergekit_cost({"merge_method": "ties", "base_model": inputs[1], "models": models}),
            "the same recipe": our_cost("--config", "recipe.yml"),
            "--method ties": our_cost(*inputs, "--method", "ties"),
        }
    print_costs("ties on three experts of 1.24 billion parameters", costs)


def recipes() -> None:
    """Those of the tests, on larger models."""
    from tests.recipes.models import RANDOM, RECIPES, by_token, write_models

    rows = []
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_models(Path(), **SMALL_MODELS)
        for name, recipe in RECIPES.items():
            theirs = mergekit_cost(recipe, "--lora-merge-cache", "their-cache")
            ours, peer = our_cost("--config", "recipe.yml"), by_token("theirs")
            differs = [(value - peer[key]).abs() > 1e-5 for key, value in by_token("ours").items()]
            count = "random" if name in RANDOM else sum(int(each.sum()) for each in differs)
            rows.append((name, *against(ours, theirs), count))
            print(*rows[-1], file=sys.stderr, flush=True)
    header = ["recipe", "seconds (of mergekit's)", "peak memory (of mergekit's)", "weights that differ by over 1e-5"]
    print_table("Recipes on float32 Llamas of 63 million parameters", header, rows)
