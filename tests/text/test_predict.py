import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from lightning_merge import InputWarning, UserError, evaluate, load, merge, predict, study
from lightning_merge.tasks.kinds.number import Number
from lightning_merge.tasks.text.modality import TEXT
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*far from the base", "ignore:.*were cut to")


@pytest.mark.parametrize("method", ["two_sided", "emr", {"name": "twin", "steps": 5}], ids=str)
def test_threads_get_the_serial_answers(base, experts, glue, method):
    for name, length in (("short", 9), ("long", 30)):
        tiny.edit_json(Path(shutil.copytree(experts["stsb"], name), "task.json"), name=name, max_length=length)
    merge(base, ["short", "long", experts["sst2"]], "out", method, data=glue)
    model = load("out")
    inputs = [("a", " ".join(tiny.WORDS[start:] * 4)) for start in range(8)]
    expected = {task: model.predict(task, inputs) for task in ("short", "long")}
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda task: model.predict(task, inputs), ["short", "long"] * 30))
    finally:
        sys.setswitchinterval(interval)
    assert found == [pytest.approx(expected[task], abs=1e-5) for task in ("short", "long")] * 30


def test_every_row_gets_an_answer_or_an_error(experts):
    Path("in.csv").write_text("id,sentence\n1,good cat\n,\n\nid,sentence\n2,bad dog\n")
    Path("in.jsonl").write_text(
        '{"sentence": "good cat"}\n{"sentence": "\\ud83d"}\n{"sentence": "a"}\n{"sentence": "bad dog"}\n'
    )
    for file in ("in.csv", "in.jsonl"):
        with pytest.warns(InputWarning, match="1 of 4 rows"):
            rows = tiny.read_csv(predict(experts["sst2"], file, "out.csv", overwrite=True))
        assert [bool(row["error"]) for row in rows] == [False, True, False, False]
        assert (rows[0]["prediction"], rows[3]["prediction"]) == ("positive", "negative")


def test_inputs_that_are_not_text(experts):
    model = load(experts["sst2"])
    with pytest.warns(InputWarning, match="3 of 4 inputs"):
        assert model.predict("sst2", [None, "good cat", float("nan"), "\ud83d"]) == [None, "positive", None, None]
    with pytest.raises(UserError, match="Name one task"):
        model.predict(["sst2"], ["good"])
    with pytest.raises(UserError, match="takes a list"):
        model.predict("sst2", None)


def test_large_labels_train_under_float16():
    task = Number("price", TEXT, ("text",), ("price",), mean=(5e5,), spread=(2e5,))
    outputs = torch.zeros(2, 1, dtype=torch.float16, requires_grad=True)
    task.loss(outputs, torch.tensor([[7e5], [1e5]])).backward()
    assert outputs.grad.flatten().tolist() == [-1, 2]


def test_a_cached_expert_is_scored_again_when_its_config_or_the_metric_changes(base, experts, glue, monkeypatch):
    merge(base, [shutil.copytree(experts["stsb"], "expert")], "out")

    def expert_score():
        return evaluate("out", data=glue, max_examples=33, bootstrap=0)["tasks"]["stsb"]["expert_score"]

    before = expert_score()
    tiny.edit_json("expert/config.json", layer_norm_eps=5.0)
    assert (
        before
        != expert_score()
        == pytest.approx(evaluate("expert", data=glue, max_examples=33, bootstrap=0)["mean_score"])
    )
    monkeypatch.setattr("torchmetrics.functional.pearson_corrcoef", lambda *_: 0.5)
    monkeypatch.setattr("torchmetrics.functional.spearman_corrcoef", lambda *_: 0.5)
    assert expert_score() == 50


def test_a_dry_run_of_a_study_refuses_experts_that_cannot_be_scored(bert):
    with pytest.raises(UserError, match="No task can be scored"):
        study(**bert, rows=["average"], out="out", dry_run=True)


def test_a_study_takes_a_stated_number_of_seeds(base, experts):
    with pytest.raises(UserError, match=r"5,000 seeds.*2000 models"):
        study(base, experts, {"aligned": {"align": {}}}, "out", seeds=list(range(5000)))
