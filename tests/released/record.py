"""Stores one of everything that a release writes, with its answers: python -m tests.released.record NAME"""

import json
import os
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import lightning_merge
from lightning_merge import align, evaluate, export, finetune, gmerge, inspect, load, merge, predict, pretrain, study
from tests import tiny
from tests.molecules.fixtures import SMILES, carbon_share
from tests.released.interface import describe_interface
from tests.text.fixtures import QUICK, sentences

TEXTS = [text for text, _, _ in sentences(8, 99)]
INPUTS = {"sst2": TEXTS, "stsb": [("a", text) for text in TEXTS], "chloro": SMILES[::60], "carbon": SMILES[::60]}
TEXT_MODELS = ("experts/sst2", "experts/stsb", "merged", "aligned", "emr", "twin", "exported")
MOLECULE_MODELS = ("experts/chloro", "experts/carbon", "gmerged")
STUDY = {
    "base": "base",
    "experts": ["sst2", "stsb"],
    "rows": {
        "default": {},
        "wudi": {"merge": {"method": {"name": "wudi", "steps": 5}}},
        "sweep": {"grid": {"merge.method.scale": [0.3, 0.7]}, "merge": {"method": "task_arithmetic"}, "select": True},
        "aligned": {"align": {"steps": 2, "examples": 20}},
    },
    "out": "study",
    "data": "data",
    "finetune": QUICK,
    "keep": ["default"],
}


def answers(model):
    served = load(model)
    return {task: served.predict(task, INPUTS[task]) for task in served.tasks}


def scores(model):
    """Run in the release's folder. The experts are given again, because the folder has moved."""
    tasks = load(model).tasks
    options = {"experts": {task: f"experts/{task}" for task in tasks}} if Path(model, "merge.json").exists() else {}
    files = dict.fromkeys(tasks, "assays.csv") if model in MOLECULE_MODELS else None
    results = evaluate(model, data="data", files=files, accelerator="cpu", **options)["tasks"]
    return {task: [each["score"], each["expert_score"]] for task, each in results.items()}


def write_text_models():
    for split, count in (("train", 200), ("validation", 40)):
        rows = list(sentences(count, count))
        moods = [(text, int(positive)) for text, positive, _ in rows]
        pairs = [("a", text, positive + 1.5 * cat) for text, positive, cat in rows]
        tiny.write_csv(f"data/glue/sst2/{split}.csv", ["sentence", "label"], moods)
        tiny.write_csv(f"data/glue/stsb/{split}.csv", ["sentence1", "sentence2", "label"], pairs)
    base = tiny.save(tiny.bert(initializer_range=0.2, num_hidden_layers=1), "base")
    experts = [str(finetune(task, base, f"experts/{task}", data="data", **QUICK)) for task in ("sst2", "stsb")]
    merge(base, experts, "merged", own_poolers=True)
    merge(base, experts, "emr", "emr")
    merge(base, experts, "twin", {"name": "twin", "steps": 10}, data="data")
    align("merged", "aligned", steps=5, examples=40)
    export("merged", "exported", "sst2")
    inspect(base, experts, "inspected", sar=False)
    evaluate("merged", data="data", json="scores.json")
    predict("merged", "data/glue/sst2/validation.csv", "predictions.csv", "sst2")
    study(**STUDY)


def write_molecule_models():
    rows = [(each, int("Cl" in each), round(carbon_share(each), 2)) for each in SMILES[::2]]
    table = tiny.write_csv("assays.csv", ["smiles", "chloro", "carbon"], rows)
    base = str(pretrain("encoder", train=table, layers=2, width=8, trainer={"max_epochs": 1}))
    experts = [
        str(finetune(task, base, f"experts/{task}", train=table, labels=[task], trainer={"max_epochs": 3}))
        for task in ("chloro", "carbon")
    ]
    gmerge(experts, "gmerged", base, steps=10)


def main(name):
    warnings.simplefilter("ignore", lightning_merge.InputWarning)  # experts drift far from random weights
    target, scratch = Path(__file__).resolve().parent / name, Path(tempfile.gettempdir(), "release")
    scratch.mkdir()
    os.chdir(scratch)
    write_text_models()
    write_molecule_models()
    found = {model: {"answers": answers(model), "scores": scores(model)} for model in TEXT_MODELS + MOLECULE_MODELS}
    for file, content in (("answers.json", found), ("interface.json", describe_interface())):
        Path(file).write_text(json.dumps(content, indent=1) + "\n")
    for number, events in enumerate(sorted(scratch.rglob("events.out.tfevents.*"))):
        events.rename(events.with_name(f"events.out.tfevents.{number}"))  # without the host's name
    for log in scratch.rglob("log.txt"):
        log.write_text("")
    shutil.move(scratch, target)


if __name__ == "__main__":
    main(*sys.argv[1:])
