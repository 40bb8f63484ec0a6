"""The examples of docs/own-trainer.md, with tiny models in place of the ones that they name."""

import shutil
from pathlib import Path

import pytest

from lightning_merge import TextExpertModule, UserError, evaluate, finetune, gmerge, load, merge
from tests import tiny
from tests.text.fixtures import sentences

pytestmark = pytest.mark.filterwarnings("ignore::lightning_merge.errors.InputWarning")
TEXT_BASE, GRAPH_BASE = "sentence-transformers/all-MiniLM-L6-v2", "gcn_supervised_contextpred"


def run_example(containing, base, **replacements):
    example = tiny.doc_example("own-trainer.md", containing).replace(TEXT_BASE, base).replace(GRAPH_BASE, base)
    assert "lightning_merge." not in example.replace("lightning_merge.load", "")  # public names alone
    for old, new in replacements.items():
        example = example.replace(old, new)
    exec(example, {})


def test_a_text_expert():
    base = tiny.save(tiny.bert(initializer_range=0.2), "base")
    rows = [(text, "glad" if positive else "sad") for text, positive, _ in sentences(600, 0)]
    tiny.write_csv("reviews.csv", ["text", "mood"], rows)
    run_example("TextExpertModule.for_task", base, **{"lr=1e-4": "lr=1e-2"})
    assert evaluate("experts/mood", bootstrap=0)["mean_score"] > 90
    assert load("experts/mood").predict("mood", ["the good cat"]) == ["glad"]
    finetune("mood", base, "experts/mood", train="reviews.csv", inputs=["text"], labels=["mood"], overwrite=True)


def test_a_molecular_expert(gnn, assays):
    Path("assay.csv").write_text(Path(assays).read_text().replace("has_cl", "toxic"))
    run_example("MoleculeExpertModule.for_task", gnn["base"])
    assert evaluate("assays/toxic", bootstrap=0)["mean_score"] > 90
    with pytest.raises(UserError, match="another run's weights"):
        run_example("MoleculeExpertModule.for_task", gnn["base"])
    with pytest.raises(UserError, match="is not a text model"):
        TextExpertModule.for_task("sst2", gnn["base"])


def test_a_merge_equals_the_commands(bert):
    experts = {"mood": bert["experts"]["two"], "topic": bert["experts"]["three"]}
    for name, folder in experts.items():
        shutil.copytree(folder, f"experts/{name}")
    run_example("MergeModule(", bert["base"])
    tiny.assert_same_weights("merged", merge(bert["base"], experts, "expected", own_poolers=True), atol=1e-5)


def test_g_merging_equals_the_commands(gnn):
    for name, task in (("toxic", "chloro"), ("soluble", "carbon")):
        shutil.copytree(gnn["experts"][task], f"assays/{name}")
    run_example("GMergingModule.for_experts", gnn["base"], **{"steps=250": "steps=10"})
    gmerge({name: f"assays/{name}" for name in ("toxic", "soluble")}, "expected", gnn["base"], steps=10)
    ours, expected = (load(each).predict("soluble", ["CCO", "c1ccccc1"]) for each in ("molecules", "expected"))
    assert ours == [pytest.approx(each, rel=1e-3) for each in expected]
