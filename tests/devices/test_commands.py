"""Every command on CUDA gives what it gives on the CPU. Without a GPU, these run on the simulated one."""

from unittest import mock

import pytest
import torch

from lightning_merge import (
    align,
    evaluate,
    export,
    finetune,
    gmerge,
    inspect,
    load,
    merge,
    predict,
    pretrain,
)
from lightning_merge.methods import METHODS, build_method
from tests import tiny
from tests.merging.test_lora import adapter
from tests.methods.helpers import DATA_FREE, inputs_for
from tests.molecules.fixtures import SMILES

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore:.*((far from|left at) the base|have no entropy|adapter's error)"),
]
DEVICES = ("cpu", "cuda")
FEW_STEPS = {"trainer": {"max_steps": 2}}


def brief(name):
    return {"name": name} | {key: 2 for key in ("steps", "router_steps") if hasattr(build_method(name), key)}


def assert_near(first, second, base, share):
    """The weights differ by at most this share of their distance from `base`."""
    first, second, base = (
        torch.cat([each.flatten() for each in tiny.weights(path).values()]) for path in (first, second, base)
    )
    assert (first - second).norm() <= share * (first - base).norm()


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """One layer with transposed weights, as arguments for merge."""
    root = tmp_path_factory.mktemp("small")
    base = tiny.save(
        tiny.build(
            "gpt2", "CausalLM", **tiny.SIZES | {"num_hidden_layers": 1}, bos_token_id=2, eos_token_id=3, n_positions=64
        ),
        root / "base",
    )
    return {
        "base": base,
        "experts": {
            name: tiny.save(tiny.expert(base, "CausalLM", seed), root / name) for seed, name in enumerate("abc")
        },
    }


@pytest.mark.parametrize("name", DATA_FREE)
def test_merge(small, name):
    for device in DEVICES:
        merge(**inputs_for(name, small), out=device, method=brief(name), accelerator=device)
    assert tiny.read_json("cuda/merge.json")["diagnostics"]["device"] == "cuda"
    tiny.assert_same_weights("cpu", "cuda", atol=2e-5)


def test_the_default_on_batches_and_an_adapter(bert):
    with_adapter = bert["experts"] | {
        "low": adapter(bert["base"], "low", 1, "SequenceClassification", task_type="SEQ_CLS")
    }
    for experts in (bert["experts"], with_adapter):
        for device in DEVICES:
            merge(bert["base"], experts, device, accelerator=device, overwrite=True)
        tiny.assert_same_weights("cpu", "cuda", atol=1e-5)


def test_a_dry_run(bert, capsys):
    merge(**bert, out="out", accelerator="cuda", dry_run=True)
    assert "Estimated time" in capsys.readouterr().out


def test_inspect(bert):
    found = inspect(**bert, sar=True)
    with mock.patch.object(torch.cuda, "is_available", bool):
        expected = inspect(**bert, sar=True)
    torch.testing.assert_close(*(torch.tensor(each["cosine"]) for each in (found, expected)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", sorted(set(METHODS) - set(DATA_FREE)))
@pytest.mark.parametrize("modality", ["text", "molecules"])
def test_a_merge_with_data(base, experts, glue, gnn, name, modality):
    inputs = (
        gnn if modality == "molecules" else {"base": base, "experts": [experts["sst2"], experts["stsb"]], "data": glue}
    )
    method = brief(name) | ({"examples": 16} if hasattr(build_method(name), "examples") else {})
    model = merge(**inputs, out="out", method=method, accelerator="cuda")
    given = SMILES[:5] if modality == "molecules" else ["a good film"]
    assert_answers_alike(model, given)


def assert_answers_alike(model, inputs, **options):
    here, there = (load(model, device=device).predict_all(inputs, probabilities=True, **options) for device in DEVICES)
    torch.testing.assert_close(here, there, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("options", [{"own_biases": True}, {"texts": True}, {"max_memory": "lean"}], ids=str)
def test_align(merged, glue, options, monkeypatch):
    monkeypatch.setattr("lightning_merge.alignment.aligner.must_be_lean", lambda budget, *_: bool(budget))
    for device in DEVICES:
        inputs = {"data": glue} if "own_biases" not in options else {}
        align(merged, device, examples=20, steps=3, trainer={"accelerator": device}, **inputs, **options)
    assert_near("cpu", "cuda", merged, 0.5)


def test_language_models(small):
    texts = tiny.write_csv("texts.csv", ["text"], [("the cat is good " * count,) for count in range(1, 6)] * 4)
    low = finetune("low", small["base"], "low", train=texts, lora_rank=2, **FEW_STEPS)
    merge(small["base"], {"low": low, "a": small["experts"]["a"]}, "merged", accelerator="cuda")
    align("merged", "aligned", steps=2, examples=10)
    for options, measure in (({"files": {"low": texts}}, "loss"), ({"unlabelled": True}, "divergence")):
        assert evaluate("aligned", max_examples=4, **options)["tasks"]["low"][measure] >= 0
    export("aligned", "adapter", format="lora", rank=2)


def test_evaluate_and_predict_text(merged, glue):
    here, there = (evaluate(merged, data=glue, max_examples=20, bootstrap=3, accelerator=device) for device in DEVICES)
    assert there["mean_score"] == pytest.approx(here["mean_score"], abs=0.1)
    table = tiny.write_csv("in.csv", ["sentence"], [("a good film",), ("bad",)])
    here, there = (tiny.read_csv(predict(merged, table, f"{device}.csv", device=device)) for device in DEVICES)
    assert here == there


@pytest.mark.parametrize("head", ["TokenClassification", "QuestionAnswering", ""])
def test_other_heads(bert, head):
    expert = tiny.save(tiny.expert(bert["base"], head, 1), "expert")
    inputs = [("the cat", "a good film is bad")] if head == "QuestionAnswering" else ["a good film"]
    here, there = (load(expert, device=device).predict("expert", inputs) for device in DEVICES)
    assert there == ([pytest.approx(each, abs=1e-4) for each in here] if not head else here)
    if head:
        merge(bert["base"], [expert, bert["experts"]["two"]], "merged")
        align("merged", "aligned", examples=10, steps=1)


def test_molecules(gnn, assays):
    pretrain("base", train=assays, conv="gcn", layers=2, width=8, **FEW_STEPS)
    expert = finetune("share", gnn["base"], "expert", train=assays, labels=["share", "has_n"], **FEW_STEPS)
    gmerge([expert, gnn["experts"]["nitro"]], "out", gnn["base"], steps=4, batch_size=8)
    assert_answers_alike("out", SMILES[:5], domain=False)
    here, there = (load("out", device=device).predict("share", SMILES[:5], domain=True) for device in DEVICES)
    torch.testing.assert_close(here, there, atol=1e-2, rtol=1e-3)
    here, there = (evaluate("out", bootstrap=3, accelerator=device) for device in DEVICES)
    assert there["mean_score"] == pytest.approx(here["mean_score"], abs=0.5)
