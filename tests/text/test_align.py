import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from lightning_merge import UserError, align, evaluate, export, load, merge
from lightning_merge.alignment.balance import even_out, steer
from lightning_merge.alignment.probes import ProbeMaker
from lightning_merge.alignment.refit import StateMap
from lightning_merge.checkpoints.opening import open_checkpoint
from lightning_merge.tasks.text.tokens import Tokens
from tests import tiny
from tests.merging.test_lora import adapter
from tests.text.fixtures import sentences

QUICK = {"examples": 120, "steps": 60, "lr": 3e-3}


def agreement(folder):
    return tiny.read_json(f"{folder}/merge.json")["alignment"]["agreement"]


@pytest.mark.parametrize("bias", [True, False])
def test_the_refit_is_ridge_regression_toward_the_identity(bias):
    torch.manual_seed(0)
    layer, states, fresh = torch.nn.Linear(6, 3, bias), torch.randn(40, 6) + 1, torch.randn(5, 6)
    wanted = states @ torch.randn(6, 6) + 2
    alpha = 0.3 * float((states - bias * states.mean(0)).square().sum()) / 6
    change = Ridge(alpha, fit_intercept=bias).fit(states, wanted - states).predict(fresh)
    expected = layer(fresh + torch.from_numpy(change).float())
    readout = StateMap.fit(states, wanted, 0.3, bias)
    torch.testing.assert_close(layer(readout(fresh)), expected, atol=1e-4, rtol=1e-4)
    readout.fold_into(layer)
    torch.testing.assert_close(layer(fresh), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("pairs", [False, True])
def test_probes_use_the_tokens_and_segments_that_moved(bert, pairs):
    model = tiny.auto("").from_pretrained(bert["base"])
    with torch.no_grad():
        for parameter in model.parameters():
            parameter *= 0.99  # weight decay
        model.embeddings.word_embeddings.weight[[2, 5, 6]] += 0.1 * torch.tensor([[9], [2], [1]])
        model.embeddings.token_type_embeddings.weight[: 1 + pairs] += 0.1
    classifier = tiny.bert("SequenceClassification", max_position_embeddings=32)
    classifier.bert = model
    expert = open_checkpoint(tiny.save(classifier, "expert"))
    served = load("expert")
    served.definitions["expert"] = replace(served.definitions["expert"], max_length=16)
    probes = ProbeMaker(served, open_checkpoint(bert["base"])).make("expert", expert, 200, 0).tokens
    counts = np.bincount(np.concatenate(probes.fields["input_ids"]))
    assert counts.nonzero()[0].tolist() == [2, 3, 5, 6] and counts[2:4].tolist() == [200, 200 * (1 + pairs)]
    assert 3 < counts[5] / counts[6] < 5 and probes.sizes.max() <= 16
    for ids, segments in zip(*probes.fields.values(), strict=True):
        assert segments == [int(place > ids.index(3)) for place in range(len(ids))]


@pytest.mark.parametrize("seed", range(5))
def test_evening_out_changes_the_fewest_probes(seed):
    random = np.random.default_rng(seed)
    answers = random.choice(3, 30, p=random.dirichlet([0.5] * 3)).tolist()
    changes = even_out(answers, 3)
    assert np.bincount([changes.get(index, each) for index, each in enumerate(answers)]).tolist() == [10] * 3
    assert len(changes) == (np.bincount(answers) - 10).clip(min=0).sum()


class Vote(torch.nn.Module):
    """Class 1 needs one of 3 rare tokens among 300, which redrawing at random would seldom find."""

    device = torch.device("cpu")

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding.from_pretrained((torch.arange(303) >= 300).float()[:, None])

    def get_input_embeddings(self):
        return self.embedding

    def forward(self, input_ids, attention_mask):
        votes = (self.embedding(input_ids)[:, :, 0] * attention_mask).sum(1) - 0.5
        return SimpleNamespace(logits=torch.stack([-votes, votes], dim=1))


@pytest.mark.parametrize("pad_left", [False, True])
def test_steering_gives_probes_their_class_and_keeps_their_frame(pad_left):
    before = [[1, *range(10, 18 + index % 5), 2] for index in range(100)]
    probes, chances = Tokens({"input_ids": list(before)}, 0, pad_left), (np.arange(303) > 2) / 300
    steer(Vote(), probes, dict.fromkeys(range(80), 1), chances, 0)
    assert Vote()(**probes.batch(range(100))).logits.argmax(1).tolist() == [1] * 80 + [0] * 20
    for new, old in zip(probes.fields["input_ids"], before, strict=True):
        assert (len(new), new[0], new[-1]) == (len(old), 1, 2) and min(new[1:-1]) > 2


@pytest.mark.parametrize("with_texts", [False, True])
def test_alignment_improves_the_merge_and_keeps_its_format(merged, glue, with_texts):
    for table in Path(shutil.copytree(glue, "unlabelled")).rglob("*.tsv"):
        table.write_text("".join(line.rpartition("\t")[0] + "\n" for line in table.read_text().splitlines()))
    align(merged, "out", data="unlabelled" if with_texts else None, **QUICK)
    before, after = (evaluate(each, data=glue, bootstrap=0)["mean_normalized"] for each in (merged, "out"))
    assert after > before + 5 and after > (95 if with_texts else 85)
    assert tiny.read_json("out/merge.json")["needs"] == ("unlabelled data" if with_texts else "no data")
    export("out", "single", "cola")
    torch.testing.assert_close(
        tiny.load_cleanly("single", "SequenceClassification")(tiny.IDS).logits, load("out")("cola", tiny.IDS).logits
    )


def test_no_steps_leave_the_backbone_alone(merged):
    align(merged, "out", steps=0, examples=200)
    tiny.assert_same_weights("out", merged)
    assert agreement("out")["stsb"]["after"] > agreement("out")["stsb"]["before"]


@pytest.mark.filterwarnings("ignore:.*far from the base", "ignore:::peft")
def test_token_and_question_heads_and_lora_experts_without_task_files(base):
    heads = {"tags": "TokenClassification", "qa": "QuestionAnswering"}
    for seed, (task, head) in enumerate(heads.items()):
        tiny.save(tiny.nudge(tiny.expert(base, head, seed), seed + 5, size=0.08), task)
    adapter(base, "lora", 3, "SequenceClassification", {"num_labels": 1}, task_type="SEQ_CLS", target_modules=["query"])
    merge(base, [*heads, "lora"], "merged", "average")
    texts = tiny.write_csv("qa.csv", ["text", "text_pair"], [("the cat", text) for text, _, _ in sentences(200, 0)])
    align("merged", "out", files={"qa": texts}, **{**QUICK, "examples": 200})
    assert all(each["after"] > each["before"] for each in agreement("out").values())


def test_a_decoder_on_two_ranks():
    base = tiny.save(tiny.llama(pad_token_id=0), "base")
    merge(
        base,
        [
            tiny.save(tiny.nudge(tiny.expert(base, "SequenceClassification", n, num_labels=1), n, 3e-3), f"e{n}")
            for n in (1, 2)
        ],
        "merged",
        "average",
    )
    tiny.run(
        "align",
        "--model",
        "merged",
        "--out",
        "out",
        "--steps",
        40,
        "--trainer.devices",
        2,
        "--trainer.accelerator",
        "cpu",
    )
    assert all(each["after"] > each["before"] for each in agreement("out").values())


def test_what_cannot_be_aligned_is_refused(bert):
    merge(bert["base"], [tiny.save(tiny.expert(bert["base"], "MaskedLM", 1), "mlm")], "language")
    merge(**bert, out="masked", method="emr")
    merge(bert["base"], [shutil.copytree(bert["experts"]["one"], "one")], "orphan")
    Path("one").rename("moved")
    for model, message in (
        ("language", "cannot fit 'mlm'"),
        ("masked", "fits one backbone"),
        ("orphan", "--experts NAME=PATH"),
    ):
        with pytest.raises(UserError, match=message):
            align(model, "out")
    align("orphan", "out", experts=["moved"], steps=0)
    with pytest.raises(UserError, match="already aligned"):
        align("out", "again")


def test_own_biases_reach_every_way_of_serving(merged, glue):
    align(merged, "out", data=glue, own_biases=True, examples=40, steps=4, lr=3e-3)
    model, texts = load("out"), ["a good film", "the cat sat"]
    name = next(name for name in model.head("cola") if name.endswith("query.bias"))
    assert name not in model.backbone and not torch.equal(model.head("cola")[name], model.head("sst2")[name])
    export("out", "single", "cola")
    alone = tiny.load_cleanly("single", "SequenceClassification")(tiny.IDS).logits
    # As in a traced graph, which takes for granted that shared modules get the same inputs.
    networks = model.one_pass(["sst2", "cola"]).networks(compare=False)
    torch.testing.assert_close([networks[task](tiny.IDS).logits for task in networks][1], alone)
    together = model.predict_all(texts, ["sst2", "cola"], probabilities=True)
    assert [row["cola"] for row in together] == model.predict("cola", texts, probabilities=True)
