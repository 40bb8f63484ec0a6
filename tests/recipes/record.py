"""Runs recipes.yaml through mergekit and through us, prints how they differ, and writes mergekit.json.

python -m tests.recipes.record PYTHON, where PYTHON is that of an environment with mergekit.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from lightning_merge import merge
from tests.recipes.models import HERE, RANDOM, RECIPES, by_token, sketch, write_models

RUN_ALL = """
import sys
from mergekit.scripts.run_yaml import main
options = ["--quiet", "--no-write-model-card", "--random-seed", "0"]  # for its card, it would ask the Hub about each name
for name in sys.argv[1:]:
    main([name + ".yml", "theirs/" + name, "--lora-merge-cache", "cache", *options], standalone_mode=False)
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_models(Path())
        for name, recipe in RECIPES.items():
            Path(f"{name}.yml").write_text(yaml.safe_dump(recipe))
        subprocess.run([sys.argv[1], "-c", RUN_ALL, *RECIPES], check=True)
        sketches = {name: sketch(name, f"theirs/{name}") for name in RECIPES}
        for name in RECIPES:
            ours, theirs = by_token(merge(recipe=f"{name}.yml", out=f"ours/{name}")), by_token(f"theirs/{name}")
            if name in RANDOM:
                print(name, sketches[name], sketch(name, f"ours/{name}"))
            else:
                gaps = {key: float((ours[key] - value).abs().max()) for key, value in theirs.items()}
                print(
                    name,
                    f"{max(gaps.values()):.0e} in {max(gaps, key=gaps.get)}",
                    sum(gap > 1e-5 for gap in gaps.values()),
                    "over 1e-5",
                )
    lines = (f"{json.dumps(name)}: {json.dumps(values)}" for name, values in sketches.items())
    (HERE / "mergekit.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
