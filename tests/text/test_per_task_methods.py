"""The methods that keep more than a head per task, or that train."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.func import functional_call

from lightning_merge import InputWarning, MergeModule, UserError, evaluate, export, load, merge
from lightning_merge.models.task_router import TaskRouter
from tests import tiny
from tests.methods import oracles

pytestmark = pytest.mark.filterwarnings("ignore:.*far from the base")


def task_vectors(base, experts):
    origin = {f"bert.{key}": value for key, value in tiny.weights(base).items()}
    return origin, {
        key: torch.stack([tiny.weights(each)[key] - origin[key] for each in experts.values()]) for key in origin
    }


def logits_with(expert, weights, ids=tiny.IDS):
    return functional_call(tiny.load_cleanly(expert, "SequenceClassification"), weights, (ids,)).logits


def test_emr_serves_and_exports_each_tasks_own_weights(base, experts, glue, monkeypatch, capsys):
    monkeypatch.setattr("lightning_merge.merging.schedule.BLOCK_VALUES", 100)
    merge(base, experts, "out", "emr")
    origin, vectors = task_vectors(base, experts)
    served = load("out")
    for index, task in (*enumerate(experts), (0, "sst2")):
        masked = {key: oracles.emr(each) * (each[index] * each.sum(0) > 0) for key, each in vectors.items()}
        scale = sum(each[index].abs().mean() for each in vectors.values()) / sum(
            each.abs().mean() for each in masked.values()
        )
        expected = logits_with(experts[task], {key: origin[key] + scale * masked[key] for key in origin})
        export("out", "single", task, overwrite=True)
        for network in (served[task], tiny.load_cleanly("single", "SequenceClassification")):
            torch.testing.assert_close(network(tiny.IDS).logits, expected, atol=1e-4, rtol=1e-4)
    evaluate("out", data=glue, max_examples=100)
    assert "one bit per weight" in capsys.readouterr().out


def test_twin_mixes_low_rank_remainders_for_each_input(base, experts, glue):
    merge(base, experts, "out", {"name": "twin", "rank_share": 0.25, "steps": 40}, data=glue)
    origin, vectors = task_vectors(base, experts)
    shared = {key: origin[key] + 0.3 * vectors[key].sum(0) for key in origin}
    features = tiny.load_cleanly("out")(tiny.IDS).last_hidden_state.mean(1)
    routes = TaskRouter.from_state(load_file("out/router.safetensors"))(features).softmax(1)
    served = load("out")("cola", tiny.IDS).logits
    for row, route in enumerate(routes):
        weights = dict(shared)
        for key in (key for key in origin if origin[key].ndim == 2 and "embeddings" not in key):
            for share, own in zip(route, vectors[key], strict=True):
                left, values, right = torch.linalg.svd(origin[key] + own - shared[key])
                weights[key] = weights[key] + share * left[:, :4] * values[:4] @ right[:4]
        torch.testing.assert_close(served[row], logits_with(experts["cola"], weights)[row], atol=1e-3, rtol=1e-3)
    curve = tiny.scalars("out/logs")["train/router_loss"]
    assert curve[-1] < curve[0]


def test_adamerging_follows_autograd_on_the_coefficients(base, experts):
    texts = ["good film cat", "bad book dog", "the bad cat"]
    files = {task: tiny.write_csv("texts.csv", ["sentence"], [[each] for each in texts]) for task in ("sst2", "cola")}
    two = {task: experts[task] for task in files}
    merge(base, two, "out", {"name": "adamerging", "steps": 6, "lr": 0.08}, files=files)
    origin, vectors = task_vectors(base, two)
    coefficients = {key: torch.full((2,), 0.3, requires_grad=True) for key in origin}
    optimizer = torch.optim.Adam(coefficients.values(), lr=0.08)
    ids = tiny.tokenizer()(texts, return_tensors="pt").input_ids

    def weights():
        return {key: origin[key] + torch.tensordot(coefficients[key], vectors[key], 1) for key in origin}

    for _ in range(6):
        optimizer.zero_grad()
        sum(
            torch.distributions.Categorical(logits=logits_with(each, weights(), ids)).entropy().mean()
            for each in two.values()
        ).backward()
        optimizer.step()
        for each in coefficients.values():
            each.data.clamp_(0, 1)
    torch.testing.assert_close(
        {f"bert.{key}": value for key, value in tiny.weights("out").items()}, weights(), atol=1e-4, rtol=0
    )


def test_adamerging_says_that_regression_has_no_entropy(base, experts, glue):
    with pytest.warns(InputWarning, match="'stsb' predicts numbers"):
        merge(base, experts, "out", {"name": "adamerging", "steps": 1}, data=glue)
    with pytest.raises(UserError, match="no expert is a classifier"):
        merge(base, [experts["stsb"]], "other", "adamerging", data=glue)
    with pytest.raises(UserError, match="only the merge command"):
        MergeModule(base, experts, "other", "adamerging")
    assert not list(Path().glob("*other*"))


def test_multitask_training_beats_the_pretrained_floor(base, experts, glue):
    merge(base, experts, "floor", "pretrained")
    tiny.assert_same_weights("floor", base)
    merge(base, experts, "out", {"name": "multitask", "steps": 100, "lr": 0.01}, data=glue)
    assert (
        evaluate("out", data=glue, bootstrap=0)["worst_normalized"]
        > 90
        > evaluate("floor", data=glue, bootstrap=0)["worst_normalized"]
    )
    assert tiny.read_json("out/merge.json")["needs"] == "labels"
