"""The shipped studies, on tiny stand-ins for their bases and data sets."""

import itertools
import random
import re

import pytest

from lightning_merge import pretrain, read_config, study
from lightning_merge.cli import parse
from lightning_merge.config_files import shipped_configs
from lightning_merge.tasks.public.glue import GLUE
from lightning_merge.tasks.public.moleculenet import MOLECULENET
from tests import tiny
from tests.molecules.fixtures import SMILES
from tests.text.fixtures import sentences

STUDIES = [name for name, path in shipped_configs().items() if path.parent.name == "studies"]
OTHER_VALUES = (
    r"at (0\.01|0\.1|0\.8|1)$|uniform|No graph|Scale|^G-Merging-s"  # rows that differ from another only in a value
)


@pytest.fixture(scope="module")
def stand_ins(base, assays, tmp_path_factory):
    """The data root, and a base for each kind of study."""
    root, chance = tmp_path_factory.mktemp("data"), random.Random(0)
    for (name, task), split in itertools.product(GLUE.items(), ("train", "validation")):
        rows = [(*[text] * len(task.inputs), int(positive)) for text, positive, _ in sentences(100, len(split))]
        tiny.write_csv(root / "glue" / name / f"{split}.tsv", [*task.inputs, "label"], rows, delimiter="\t")
    for each in MOLECULENET.values():
        rows = [(smiles, chance.randint(0, 1)) for smiles in SMILES[::2]]
        tiny.write_csv(
            root / "moleculenet" / each.download_name.removesuffix(".gz"),
            [each.smiles, *(each.labels or ["active"])],
            rows,
        )
    tiny_gnn = {"train": assays, "layers": 2, "width": 8, "trainer": {"max_steps": 1}}
    return str(root), {"text": base} | {
        conv: str(pretrain(root / conv, conv=conv, **tiny_gnn)) for conv in ("gcn", "gin")
    }


def on_stand_ins(name, stand_ins):
    options = parse("study", ["--config", name])
    return options | {
        "data": stand_ins[0],
        "base": stand_ins[1].get(options["base"].removeprefix("out/")[:3], stand_ins[1]["text"]),
    }


def shorten(value):
    """Two steps of everything, and each grid's last value."""
    if not isinstance(value, dict):
        return value
    value = {key: 2 if key == "steps" else shorten(each) for key, each in value.items()}
    return value | ({"grid": {key: each[-1:] for key, each in value["grid"].items()}} if "grid" in value else {})


@pytest.mark.parametrize("name", STUDIES)
def test_every_study_passes_its_checks(name, stand_ins):
    assert shipped_configs()[name].read_text(encoding="utf-8").startswith(f"# lightning-merge study --config {name}\n")
    planned = study(**on_stand_ins(name, stand_ins) | {"dry_run": True})
    assert list(planned["rows"]) == list(read_config(name)["rows"])
    assert read_config(name)["out"] == f"out/{name}"


@pytest.mark.parametrize("name", ["report-paper", "poster-gcn-paper"])  # GIN's has the same rows as GCN's
def test_a_paper_scale_study_runs_a_few_steps(name, stand_ins):
    options = shorten(on_stand_ins(name, stand_ins))
    options["finetune"] = (options["finetune"] or {}) | {"trainer": {"max_steps": 2}}
    if "max_length" in options["finetune"]:
        options["finetune"]["max_length"] = 32
    if options["merge"]:
        options["merge"]["method"]["steps"] = 2
    options["rows"] = {row: own for row, own in options["rows"].items() if not re.search(OTHER_VALUES, row)}
    results = study(**options | {"sections": None, "seeds": [0], "evaluate": {"bootstrap": 0}})
    for row in results["rows"].values():
        [variant] = row["variants"]
        assert list(variant["test"]["tasks"]) == list(options["experts"])
        assert variant["test"]["mean_score"] is not None
