import shutil
from pathlib import Path

import pytest
import torch
from scipy import stats
from sklearn import metrics

from lightning_merge import InputWarning, UserError, evaluate, export, load, merge, predict
from lightning_merge.evaluation.comparison import Comparison
from lightning_merge.evaluation.sets import EvaluationSet
from lightning_merge.tasks.catalog import score
from lightning_merge.tasks.kinds.number import Number
from lightning_merge.tasks.public.glue import GLUE
from lightning_merge.tasks.rows import Rows
from lightning_merge.tasks.text.modality import TEXT
from tests import tiny
from tests.text.fixtures import sentences

REFERENCE = {
    "sst2": metrics.accuracy_score,
    "cola": metrics.matthews_corrcoef,
    "mrpc": lambda truth, guess: (metrics.accuracy_score(truth, guess) + metrics.f1_score(truth, guess)) / 2,
    "stsb": lambda truth, guess: (stats.pearsonr(truth, guess)[0] + stats.spearmanr(truth, guess)[0]) / 2,
}


@pytest.mark.parametrize("name", REFERENCE)
@pytest.mark.parametrize("seed", range(4))
def test_metrics_equal_scikit_learns_and_scipys(name, seed):
    generator = torch.Generator().manual_seed(seed)
    task = GLUE[name].task()
    targets = torch.randint(2 if task.classes else 6, (50, 1), generator=generator).float()
    outputs = torch.randn(50, task.outputs, generator=generator).round(decimals=1)
    if task.classes and seed == 0:
        outputs[:, 1] = 9  # one class for every row
    guess = outputs.argmax(1) if task.classes else outputs[:, 0]
    assert score(task, outputs, targets).value == pytest.approx(100 * REFERENCE[name](targets[:, 0], guess), abs=1e-3)


def test_reported_scores_are_those_of_the_predictions_on_one_rank_and_two(merged, experts, glue):
    results = evaluate(merged, data=glue, json="one.json")
    arguments = ["--model", merged, "--data", glue, "--json", "two.json", "--devices", 2, "--accelerator", "cpu"]
    tiny.run("evaluate", *arguments, env={"LIGHTNING_MERGE_CACHE": "empty"})
    assert tiny.read_json("one.json") == results
    for task, reference in REFERENCE.items():
        expected = {}
        for key, model in (("score", merged), ("expert_score", experts[task])):
            rows = tiny.read_csv(predict(model, f"{glue}/glue/{task}/validation.tsv", "p.csv", task, overwrite=True))
            parse = GLUE[task].task().classes.index if task != "stsb" else float
            expected[key] = 100 * reference(
                [float(row["label"]) for row in rows], [parse(row["prediction"]) for row in rows]
            )
        expected |= {"normalized": 100 * expected["score"] / expected["expert_score"], "examples": 151}
        for reported in (results, tiny.read_json("two.json")):
            assert {key: reported["tasks"][task][key] for key in expected} == pytest.approx(expected, abs=0.01)
    ratios = [each["normalized"] for each in results["tasks"].values()]
    assert (results["mean_normalized"], results["worst_normalized"]) == pytest.approx((sum(ratios) / 4, min(ratios)))


@pytest.mark.filterwarnings("ignore:.*far from the base")
def test_experts_that_are_gone_moved_or_changed(base, experts, glue):
    merge(base, [shutil.copytree(experts["sst2"], "expert")], "out")
    known = evaluate("out", data=glue, max_examples=40)
    Path("expert").rename("moved")
    assert evaluate("out", data=glue, max_examples=40) == known
    with pytest.warns(InputWarning, match="No normalized score"):
        raw = evaluate("out", data=glue, max_examples=41)
    assert raw["mean_score"] > 0 and raw["mean_normalized"] is None
    with pytest.raises(UserError, match="does not hold the weights that were merged"):
        evaluate("out", data=glue, max_examples=41, experts={"sst2": experts["mrpc"]})
    assert evaluate("out", data=glue, max_examples=41, experts=["moved"])["mean_normalized"] > 0


def test_an_expert_near_zero_is_flagged(bert, glue):
    merge(bert["base"], {"cola": bert["experts"]["two"], "other": bert["experts"]["three"]}, "out")
    with pytest.warns(InputWarning, match="too near zero"):
        results = evaluate("out", data=glue, classes=["cola=unacceptable,acceptable"])
    assert list(results["tasks"]) == ["cola"]
    assert results["tasks"]["cola"]["normalized"] is None and results["mean_normalized"] is None


def test_an_expert_from_elsewhere_with_its_own_label_order(experts, glue):
    expected = evaluate(experts["sst2"], data=glue)["mean_score"]
    shutil.copytree(experts["sst2"], "theirs", ignore=shutil.ignore_patterns("task.json"))
    tiny.rewrite(
        "theirs", lambda state: {key: value.flip(0) if "classifier" in key else value for key, value in state.items()}
    )

    def scored(labels, **options):
        tiny.edit_json("theirs/config.json", id2label=dict(enumerate(labels)), label2id=None)
        return evaluate("theirs", data=glue, tasks=["SST-2"], **options)["mean_score"]

    assert scored(["POSITIVE", "NEGATIVE"]) == expected
    assert scored(["up", "down"], classes=["positive,negative"]) == expected
    with pytest.warns(InputWarning, match="does not name its classes"):
        assert scored(["LABEL_0", "LABEL_1"]) == pytest.approx(100 - expected)
    with pytest.raises(UserError, match="--classes"):
        scored(["up", "down"])
    with pytest.raises(UserError, match="has 2 outputs"):
        evaluate("theirs", data=glue, tasks=["stsb"])


def test_predict_keeps_every_row_in_order_and_as_text(experts, monkeypatch, capsys):
    monkeypatch.setattr("lightning_merge.evaluation.prediction._CHUNK_ROWS", 2)
    Path("in.csv").write_text(
        "id,Sentence,prediction\n-1,good cat the,\n=1+1,bad dog is,x\n3,,\n4,good,b,c\n@5," + "good " * 99 + ",\n"
    )
    with pytest.warns(InputWarning, match="2 of 5 rows"):
        rows = tiny.read_csv(predict(experts["sst2"], "in.csv", "out.csv"))
    assert list(rows[0]) == ["id", "Sentence", "input:prediction", "prediction", "error"]
    assert [row["id"] for row in rows] == ["-1", "'=1+1", "3", "4", "'@5"]
    assert [row["prediction"] for row in rows] == ["positive", "negative", "", "", "positive"]
    assert [bool(row["error"]) for row in rows] == [False, False, True, True, False]
    assert "Cut 1 of 5" in capsys.readouterr().err
    for output, message in (("out.csv", "--overwrite"), ("in.csv", "never overwritten")):
        with pytest.raises(UserError, match=message):
            predict(experts["sst2"], "in.csv", output)


def test_load_and_export_predict_alike(merged):
    pairs = [("a", "good cat"), ("a", "the bad dog")]
    export(merged, "stsb", "stsb")
    assert load(merged).predict("stsb", pairs) == pytest.approx(load("stsb").predict("stsb", pairs))
    with pytest.raises(UserError, match="sentence1 and sentence2"):
        load(merged).predict("stsb", ["alone"])


@pytest.mark.filterwarnings("ignore:.*far from the base")
def test_the_interval_is_scipys_paired_bootstrap(base, experts, glue):
    merged = merge(base, experts, "out", {"name": "task_arithmetic", "scale": 0.03})
    results = evaluate(merged, data=glue, bootstrap=400)
    right = []
    for model in (merged, experts["sst2"]):
        rows = tiny.read_csv(predict(model, f"{glue}/glue/sst2/validation.tsv", "p.csv", "sst2", overwrite=True))
        right.append([row["prediction"] == ("negative", "positive")[int(row["label"])] for row in rows])
    expected = stats.bootstrap(
        right, lambda ours, theirs: 100 * ours.sum() / theirs.sum(), paired=True, method="percentile", rng=0
    ).confidence_interval
    assert expected.high - expected.low > 5
    assert results["tasks"]["sst2"]["interval"] == pytest.approx(expected, abs=0.15 * (expected.high - expected.low))
    capped = [min(100, each["normalized"]) for each in results["tasks"].values()]
    low, high = results["mean_capped_interval"]
    assert low < results["mean_capped"] == pytest.approx(sum(capped) / 4) and results["mean_capped"] < high


@pytest.mark.filterwarnings("ignore:.*far from the base")
@pytest.mark.parametrize("scale", [0.0, 0.03, 1.0])
def test_the_estimate_reads_no_labels_and_never_calls_a_broken_task_safe(base, experts, glue, scale):
    merged = merge(base, {"sst2": experts["sst2"]}, "out", {"name": "task_arithmetic", "scale": scale})
    true = evaluate(merged, data=glue)["tasks"]["sst2"]
    tiny.write_csv("texts.csv", ["text"], [[text] for text, *_ in sentences(151, 151)])
    blind = evaluate(merged, files=["texts.csv"], unlabelled=True)["tasks"]["sst2"]
    assert blind["score"] is None and blind["estimate"] == pytest.approx(true["estimate"])
    assert blind["safe"] == (scale == 1) == (true["normalized"] > 90)
    low, high = blind["estimate_interval"]
    assert low <= blind["estimate"] <= high and (scale < 1 or low == high == blind["agreement"] == 100)


def test_the_estimate_for_numbers_follows_the_correlation():
    """Labels are the expert's numbers plus noise, and the model's are those plus other noise."""
    generator = torch.Generator().manual_seed(0)
    expert, noise, error = torch.randn(3, 4000, 1, generator=generator)
    rows = EvaluationSet(Number("n", TEXT, labels=("y",)), Rows([("a",)] * 4000, expert + 0.6 * noise))
    compared = Comparison("n", rows, expert + 0.7 * error, expert)
    true, (low, high) = compared.with_labels(0), compared.without_labels(60)["estimate_interval"]
    assert 60 < low < 100 * true["score"] / true["expert_score"] < high < 100


def test_only_some_tasks_are_scored(merged, glue):
    every, some = (evaluate(merged, data=glue, max_examples=30, only=only)["tasks"] for only in (None, ["stsb"]))
    assert list(some) == ["stsb"] and some["stsb"]["score"] == every["stsb"]["score"]
    with pytest.raises(UserError, match="Did you mean 'cola'"):
        evaluate(merged, data=glue, only=["colla"])
