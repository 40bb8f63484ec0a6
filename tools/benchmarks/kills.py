"""Kills a merge twenty times, and checks that no finished tensor is lost and that the result is unchanged."""

import contextlib
import os
import random
import re
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.measure import LIGHTNING_MERGE
from benchmarks.random_models import llama_family

KILLS = 20


def finished(folder: Path) -> set[str]:
    """The tensors in the journal. A new run renames its folder, so a look can come up short for a moment."""
    keys: set[str] = set()
    with contextlib.suppress(FileNotFoundError):
        for path in folder.glob(".out.partial/work-*/*.jsonl"):
            keys |= set(re.findall(r'^\{"key": "(.*?)".*\}\n', path.read_text(), re.MULTILINE))
    return keys


def kill_once(command: list[str], folder: Path, chance: random.Random) -> str:
    devices, before = chance.choice([1, 2, 2]), len(finished(folder))
    with (folder / "log").open("w") as log:
        process = psutil.Popen([*command, "--devices", str(devices)], stderr=log)
    while len(finished(folder)) <= before:
        assert process.poll() is None, (folder / "log").read_text()
        time.sleep(0.05)
    time.sleep(chance.uniform(0, 0.5))
    everyone = [process, *process.children()]
    victims = chance.choice([everyone, everyone, *([each] for each in everyone)])
    for victim in victims:
        victim.kill()
    # Survivors get a second to do harm. How they end by themselves is in the tests.
    for survivor in psutil.wait_procs(everyone, timeout=1)[1]:
        survivor.kill()
    psutil.wait_procs(everyone, timeout=1)
    kept = re.search(r"Continuing: (\d+)", (folder / "log").read_text())
    assert (int(kept[1]) if kept else 0) == before, "a finished tensor was redone"
    return f"{len(victims)} of {devices} ranks at {len(finished(folder))} tensors"


def twenty_kills() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # the last bit of a product can depend on the number of threads
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        inputs = llama_family(folder, experts=3, width=256, layers=48)
        merge = [*LIGHTNING_MERGE, "merge", *inputs, "--accelerator", "cpu", "--out"]
        chance = random.Random(0)
        for number in range(KILLS):
            print(f"Kill {number + 1}:", kill_once([*merge, str(folder / "out")], folder, chance), flush=True)
        for name in ("out", "whole"):
            subprocess.run([*merge, folder / name, "--devices", "2"], check=True, capture_output=True)
        assert (folder / "out/model.safetensors").read_bytes() == (folder / "whole/model.safetensors").read_bytes()
    print(
        f"After {KILLS} kills no finished tensor was redone, and the weights equal an uninterrupted run's byte for byte."
    )
