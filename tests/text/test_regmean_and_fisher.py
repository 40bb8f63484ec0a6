"""Against their definitions, computed in float64 on plain transformers models, one text at a time."""

import pytest
import torch

from lightning_merge import load, merge
from lightning_merge.training.every_task import task_seed
from tests import tiny
from tests.text.fixtures import sentences

FIRST, DEEP = tiny.QUERY, "encoder.layer.1.output.dense.weight"


@pytest.fixture
def inputs(bert):
    """Three classifiers that are far apart, and texts of unequal lengths for each."""
    texts = {
        f"e{n}": [" ".join(["cat"] * length + tiny.WORDS[n : n + 5]) for length in range(20, 8, -1)] for n in range(3)
    }
    for seed, name in enumerate(texts):
        tiny.save(
            tiny.nudge(tiny.expert(bert["base"], "SequenceClassification", seed, num_labels=3), seed, 0.003), name
        )
    files = {name: tiny.write_csv(f"{name}.csv", ["text"], [[each] for each in own]) for name, own in texts.items()}
    return {"base": bert["base"], "experts": list(texts), "files": files}, texts


def opened(name):
    model = tiny.load_cleanly(name, "SequenceClassification").double()
    return model, lambda text: model(**tiny.tokenizer()(text, return_tensors="pt")).logits


@pytest.mark.parametrize("key", [FIRST, DEEP])
def test_regmean_is_its_closed_form(inputs, key):
    options, texts = inputs
    grams, weights = [], []
    for name, own in texts.items():
        (model, run), seen = opened(name), []
        layer = model.bert.get_submodule(key.removesuffix(".weight"))
        layer.register_forward_pre_hook(lambda _, given, seen=seen: seen.append(given[0][0].detach()))
        list(map(run, own))
        gram = torch.cat(seen).T @ torch.cat(seen) / len(torch.cat(seen))
        grams.append(0.7 * gram + 0.3 * torch.diag(torch.diag(gram)))
        weights.append(layer.weight.detach())
    expected = sum(weight @ gram for weight, gram in zip(weights, grams, strict=True)) @ sum(grams).inverse()
    merged = tiny.weights(merge(**options, out="out", method={"name": "regmean", "off_diagonal": 0.7}))
    assert (merged[key] - expected).norm() < 0.01 * (expected - sum(weights) / 3).norm()
    bias = key.replace("weight", "bias")
    torch.testing.assert_close(merged[bias], sum(tiny.weights(name)[f"bert.{bias}"] for name in texts) / 3)


def test_fisher_is_the_mean_weighted_by_squared_gradients(inputs):
    options, texts = inputs
    information, weights = [], []
    for name, own in texts.items():
        model, run = opened(name)
        torch.manual_seed(task_seed(0, name))
        total = 0
        for text in own:  # longest first, as the merge draws their classes
            logits = run(text)
            drawn = torch.multinomial(logits.detach().float().softmax(1), 1).item()
            gradients = torch.autograd.grad(logits.log_softmax(1)[0, drawn], list(model.bert.parameters()))
            total = total + torch.cat([each.flatten() for each in gradients]).square()
        information.append(total / total.norm())
        weights.append(torch.cat([each.detach().flatten() for each in model.bert.parameters()]))
    merged = tiny.weights(merge(**options, out="out", method="fisher"))
    found = torch.cat([merged[name].flatten() for name, _ in model.bert.named_parameters()])
    expected = sum(each * weight for each, weight in zip(information, weights, strict=True)) / sum(information)
    matter, unused = sum(information) > 1e-8, sum(information) == 0
    assert matter.sum() > 500 and unused.sum() > 50
    torch.testing.assert_close(found[matter], expected[matter].float(), atol=1e-5, rtol=0)
    torch.testing.assert_close(found[unused], (sum(weights) / 3)[unused].float())


@pytest.mark.filterwarnings("ignore:.*far from the base")
@pytest.mark.parametrize("method", ["regmean", "fisher"])
def test_on_probes_they_need_no_data_and_one_expert_is_itself(base, experts, method):
    merge(base, [experts["stsb"]], "out", {"name": method, "probes": True, "examples": 20})
    assert tiny.read_json("out/merge.json")["needs"] == "no data"
    pairs = [("a", text) for text, _, _ in sentences(5, 0)]
    assert load("out").predict("stsb", pairs) == pytest.approx(load(experts["stsb"]).predict("stsb", pairs), abs=1e-4)
