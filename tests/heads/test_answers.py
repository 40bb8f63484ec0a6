import copy
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lightning_merge import InputWarning, UserError, evaluate, finetune, load, merge, predict
from lightning_merge.tasks.kinds.token_tags import TokenTags
from lightning_merge.tasks.text.modality import TEXT
from lightning_merge.tasks.text.windows import unstitch
from tests import tiny
from tests.heads.conftest import HEADS, question, save_experts, tags_of, texts, topics_of, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore:.*far from the base")

QUICK = {"lr": 1e-2, "batch_size": 16, "max_length": 16, "trainer": {"max_epochs": 6}}


def count_passes(model):
    passes = []
    for network in model.networks:
        layer = next(each for each in network.base_model.modules() if isinstance(each, torch.nn.Linear))
        layer.register_forward_hook(lambda *_: passes.append(1))
    return passes


def test_every_task_comes_from_one_pass_with_its_own_answers(model):
    served, inputs = load(model), texts(7)
    alone = {task: served.predict(task, inputs, probabilities=True) for task in served.tasks if task != "qa"}
    passes = count_passes(served)
    assert served.predict_all(inputs, probabilities=True) == [
        {task: own[row] for task, own in alone.items()} for row in range(7)
    ]
    assert len(passes) == 1
    assert list(served.predict_all([("is a", "good cat")])[0]) == ["mood", "stars", "topics", "qa", "embedding"]
    assert copy.deepcopy(served).predict_all(inputs) == served.predict_all(inputs)
    with pytest.raises(UserError, match="not a mixture"):
        served.predict_all(["a", ("a", "cat")])


def test_a_decoder_shares_its_pass_too(tmp_path):
    base = tiny.save(tiny.llama(initializer_range=0.5, pad_token_id=0), "base")
    experts = save_experts(base, tmp_path, heads={name: HEADS[name] for name in ("mood", "stars", "ner")})
    served = load(merge(base, experts, "out"))
    alone, passes = [served.predict(task, ["good cat"])[0] for task in experts], count_passes(served)
    assert list(served.predict_all(["good cat"])[0].values()) == alone and len(passes) == 1


@pytest.mark.filterwarnings("ignore:layer_norm_eps is", "ignore:.*were cut to")
@pytest.mark.parametrize("difference", ["config", "length", "emr"])
def test_tasks_that_would_compute_something_else_get_their_own_pass(foreign, tmp_path, difference):
    experts = save_experts(foreign["base"], tmp_path, heads=dict.fromkeys("ab", HEADS["stars"]))
    if difference == "config":
        tiny.edit_json("b/config.json", layer_norm_eps=0.5)
    if difference == "length":
        record = {
            "name": "b",
            "modality": "text",
            "inputs": ["text"],
            "labels": ["y"],
            "objective": "number",
            "metric": "pearson_spearman",
        }
        (tmp_path / "b/task.json").write_text(json.dumps(record | {"format_version": 1, "max_length": 4}))
    served = load(merge(foreign["base"], experts, "out", "emr" if difference == "emr" else "average"))
    alone = {task: served.predict(task, ["the good cat was bad"])[0] for task in "ab"}
    assert served.predict_all(["the good cat was bad"]) == [alone]


def test_threads_get_the_serial_answers(model):
    served, jobs = load(model), [texts(3, seed) for seed in range(24)]
    expected, interval = list(map(served.predict_all, jobs)), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(served.predict_all, jobs)) == expected
    finally:
        sys.setswitchinterval(interval)


def test_predict_writes_every_task_that_fits_the_columns(model, capsys):
    tiny.write_csv("in.csv", ["id", "text"], [(1, "the good cat"), (2, " ")])
    with pytest.warns(InputWarning, match="1 of 2 rows"):
        row, empty = tiny.read_csv(predict(model, "in.csv", "out.csv", probabilities=True))
    [expected] = load(model).predict_all(["the good cat"], probabilities=True)
    assert {name: float(row[f"mood:probability:{name}"]) for name in expected["mood"]} == pytest.approx(
        expected["mood"]
    )
    assert row["mood:prediction"] == max(expected["mood"], key=expected["mood"].get)
    assert float(row["topics:pets"]) == pytest.approx(expected["topics"]["pets"])
    assert json.loads(row["ner:prediction"]) == expected["ner"] and len(json.loads(row["embedding:prediction"])) == 16
    assert "Skipping 'qa'" in capsys.readouterr().err and not empty["mood:prediction"] and empty["error"]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("limit", [8, 9, 16, 64])
def test_each_word_of_a_long_text_is_read_once_at_its_own_token(limit, side):
    """A stand-in network answers with each token's id."""
    tokenizer, task = tiny.tokenizer(), TokenTags("t", TEXT, classes=("id",))
    tokenizer.padding_side, inputs = side, [("  " + text,) for text in texts(6, limit, longest=50)]
    batch = task.encode(inputs, tokenizer, limit).batch(range(6))
    ids, offsets = unstitch(task.per_row(batch["input_ids"][:, :, None], batch), 1)
    assert batch["input_ids"].shape[1] <= limit
    for (text,), own, spans in zip(inputs, ids[:, :, 0].long().tolist(), offsets.tolist(), strict=True):
        words = text.split()
        assert (
            [tiny.TOKENS[each] for each in own if each >= 0]
            == words
            == [text[start:end] for start, end in spans if start >= 0]
        )


@pytest.mark.parametrize(
    ("tags", "answers", "expected"),
    [
        (["O", "B-X", "I-X"], [1, 2, 1, 0], ["X a b", "X c"]),
        (["O", "B-X", "L-X", "U-X"], [3, 1, 2, 0], ["X a", "X b c"]),
        (["O", "PER"], [1, 1, 0, 1], ["PER a b", "PER d"]),
        (["NOUN", "INTJ"], [0, 0, 1, 1], ["NOUN a", "NOUN b", "INTJ c", "INTJ d"]),
    ],
)
def test_tagging_schemes(tags, answers, expected):
    entities = TokenTags("t", TEXT).with_tags(tags).describe_targets(torch.tensor(answers).float(), ("a b c d",))
    assert [f"{each['label']} {each['text']}" for each in entities] == expected


@pytest.fixture
def base():
    return tiny.save(tiny.bert(initializer_range=0.2), "base")


def test_a_tagger_is_trained_and_answers_with_offsets_past_its_length_limit(base):
    write_jsonl(
        "t.jsonl",
        [
            {"w": text.split(), "t": tags_of(text.split())}
            for text in texts(300, longest=18)
            if "cat dog" not in text and "dog cat" not in text
        ],
    )
    finetune("ner", base, "ner", train="t.jsonl", inputs=["w"], labels=["t"], **QUICK)
    assert evaluate("ner", bootstrap=0)["mean_score"] > 85
    text = "the very " * 30 + " good  film was"
    assert load("ner").predict("ner", [text]) == [[{"label": "WORK", "text": "film", "start": 277, "end": 281}]]
    assert tiny.load_cleanly("ner", "TokenClassification").config.id2label[0] == "O"
    with pytest.warns(InputWarning, match="over 100,000 characters"):
        assert load("ner").predict("ner", ["a " * 60_000]) == [None]


def test_question_answering_is_trained(base):
    write_jsonl(
        "t.jsonl", [question(text) for text in texts(900, longest=14) if text.count("cat") + text.count("dog") < 2]
    )
    finetune("qa", base, "qa", train="t.jsonl", inputs=["question", "context"], labels=["answers"], **QUICK)
    assert evaluate("qa", bootstrap=0)["mean_score"] > 90
    tiny.write_csv("in.csv", ["question", "context"], [("is a", "the very " * 20 + "dog was"), ("is a", "the film")])
    rows = tiny.read_csv(predict("qa", "in.csv", "out.csv"))
    assert [(row["prediction"], row["start"]) for row in rows] == [("dog", "180"), ("", "0")]


@pytest.mark.parametrize("labels", [["topics"], ["pets", "arts"]])
def test_several_labels_are_trained(base, labels):
    rows = [
        {
            "text": text,
            "topics": topics_of(text.replace("good", "")),
            "pets": int("cat" in text),
            "arts": int("film" in text),
        }
        for text in texts(500)
    ]
    finetune(
        "topics",
        base,
        "topics",
        train=write_jsonl("t.jsonl", rows),
        inputs=["text"],
        labels=labels,
        **QUICK | {"lr": 5e-3, "trainer": {"max_epochs": 12}},
    )
    [answer] = load("topics").predict("topics", ["the cat was a dog"])
    assert answer["pets"] > 0.5 > answer["arts"] and evaluate("topics", bootstrap=0)["mean_score"] > 90
