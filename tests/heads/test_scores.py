"""evaluate on users' files, against each metric's reference library on plain transformers' own predictions."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import seqeval.metrics
import torch
from scipy import stats
from sklearn import metrics

from lightning_merge import UserError, evaluate, load
from lightning_merge.cli import main
from tests import tiny
from tests.heads.conftest import TAGS, TOPICS, texts, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore:.*too near zero")


def rows_of(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


@torch.no_grad()
def run(folder, head, *columns, **options):
    return tiny.load_cleanly(folder, head)(**tiny.tokenizer()(*columns, padding=True, return_tensors="pt", **options))


def scores(foreign, name, file, **options):
    return evaluate(foreign["experts"][name], files=[file], bootstrap=0, **options)["tasks"][name]


def assert_percent(found, **expected):
    assert {key: found[key] for key in expected} == pytest.approx(
        {key: 100 * each for key, each in expected.items()}, abs=1e-3
    )


def test_classes(foreign, files):
    rows, names = rows_of(files["mood"]), ["sad", "calm", "glad"]
    logits = run(foreign["experts"]["mood"], "SequenceClassification", [row["text"] for row in rows]).logits
    truth, answers = [row["label"] for row in rows], [names[index] for index in logits.argmax(1)]
    found = scores(foreign, "mood", files["mood"])
    report = metrics.classification_report(truth, answers, output_dict=True, zero_division=0)
    assert len(set(answers)) > 1
    assert_percent(
        found,
        score=report["accuracy"],
        macro_f1=report["macro avg"]["f1-score"],
        mcc=metrics.matthews_corrcoef(truth, answers),
    )
    for name in names:
        assert_percent(
            found["classes"][name],
            f1=report[name]["f1-score"],
            precision=report[name]["precision"],
            recall=report[name]["recall"],
        )
        assert found["classes"][name]["support"] == truth.count(name)
    numbered = write_jsonl("numbers.jsonl", [row | {"label": names.index(row["label"])} for row in rows])
    assert scores(foreign, "mood", numbered) == found
    renamed = write_jsonl("renamed.jsonl", [{"review": row["text"], "y": row["label"] + "!"} for row in rows])
    assert (
        scores(foreign, "mood", renamed, inputs=["review"], labels=["mood=y"], classes=["sad!,calm!,glad!"])["score"]
        == found["score"]
    )


def test_numbers(foreign, files):
    rows = rows_of(files["stars"])
    columns = ([row[key] for row in rows] for key in ("text", "text_pair"))
    values, truth = (
        run(foreign["experts"]["stars"], "SequenceClassification", *columns).logits[:, 0].numpy(),
        [row["label"] for row in rows],
    )
    found = scores(foreign, "stars", files["stars"])
    assert_percent(found, pearson=stats.pearsonr(values, truth)[0], spearman=stats.spearmanr(values, truth)[0])
    errors = {"rmse": metrics.root_mean_squared_error, "mae": metrics.mean_absolute_error, "r2": metrics.r2_score}
    assert [found[name] for name in errors] == pytest.approx(
        [each(truth, values) for each in errors.values()], rel=1e-4
    )


@pytest.mark.parametrize("form", ["names", "joined", "flags", "numbers", "columns", "numpy"])
def test_several_labels(foreign, files, form):
    rows = rows_of(files["topics"])
    logits = run(foreign["experts"]["topics"], "SequenceClassification", [row["text"] for row in rows]).logits.numpy()
    truth = np.array([[topic in row["labels"] for topic in TOPICS] for row in rows]).astype(int)
    cells = {
        "names": lambda names, _: {"labels": names},
        "joined": lambda names, _: {"label": "; ".join(names)},
        "flags": lambda _, flags: {"labels": flags.astype(float).tolist()},
        "numbers": lambda _, flags: {"labels": flags.nonzero()[0].tolist()},
        "columns": lambda _, flags: dict(zip(TOPICS, flags.tolist(), strict=True)),
        "numpy": lambda names, _: {"labels": str(np.array(names))},
    }[form]
    file = write_jsonl(
        "t.jsonl",
        [{"text": row["text"], **cells(row["labels"], flags)} for row, flags in zip(rows, truth, strict=True)],
    )
    found = scores(foreign, "topics", file)
    f1 = {f"{way}_f1": metrics.f1_score(truth, logits > 0, average=way, zero_division=0) for way in ("micro", "macro")}
    assert_percent(
        found, score=metrics.roc_auc_score(truth, logits), pr_auc=metrics.average_precision_score(truth, logits), **f1
    )
    assert_percent(found["classes"]["arts"], roc_auc=metrics.roc_auc_score(truth[:, 1], logits[:, 1]))


@pytest.mark.parametrize("form", ["lists", "spaces"])
def test_tokens(foreign, files, form):
    rows = rows_of(files["ner"])
    logits = run(
        foreign["experts"]["ner"], "TokenClassification", [row["tokens"] for row in rows], is_split_into_words=True
    ).logits
    truth = [row["ner_tags"] for row in rows]
    answers = [
        [TAGS[index] for index in own.argmax(1)[1 : len(tags) + 1]] for own, tags in zip(logits, truth, strict=True)
    ]
    spaced = tiny.write_csv("t.csv", ["text", "label"], [map(" ".join, row.values()) for row in rows])
    found = scores(foreign, "ner", files["ner"] if form == "lists" else spaced)
    report = seqeval.metrics.classification_report(truth, answers, output_dict=True, zero_division=0)
    assert found["score"] > 0
    assert_percent(
        found, score=seqeval.metrics.f1_score(truth, answers), recall=seqeval.metrics.recall_score(truth, answers)
    )
    for name in ("PET", "WORK"):
        assert_percent(found["classes"][name], f1=report[name]["f1-score"])


def squad_scores(*texts):
    """Exact match and F1 as Rajpurkar et al. (2018) define them, for texts in lower case without punctuation."""
    truth, answer = ([word for word in text.split() if word not in ("a", "an", "the")] for text in texts)
    shared = (Counter(truth) & Counter(answer)).total()
    return truth == answer, 2 * shared / (len(truth) + len(answer)) if truth or answer else 1


@pytest.mark.parametrize("form", ["flat", "nested", "csv"])
def test_spans(foreign, files, form):
    rows, answers = rows_of(files["qa"]), []
    output = run(
        foreign["experts"]["qa"], "QuestionAnswering", *([row[key] for row in rows] for key in ("question", "context"))
    )
    for row, starts, ends in zip(rows, output.start_logits, output.end_logits, strict=True):
        words = row["context"].split()
        spans = [
            (starts[4 + i] + ends[4 + j], " ".join(words[i : j + 1])) for j in range(len(words)) for i in range(j + 1)
        ]
        answers.append(max([(starts[0] + ends[0], ""), *spans])[1])
    served = load(foreign["experts"]["qa"]).predict("qa", [(row["question"], row["context"]) for row in rows])
    assert (
        [each["text"] for each in served]
        == answers
        == [row["context"][e["start"] : e["end"]] for row, e in zip(rows, served, strict=True)]
    )
    file = files["qa"]
    if form == "nested":
        listed = [
            [{"text": t, "answer_start": s} for t, s in zip(*row["answers"].values(), strict=True)] for row in rows
        ]
        paragraphs = [
            {"context": row["context"], "qas": [{"question": "is a", "answers": own}]}
            for row, own in zip(rows, listed, strict=True)
        ]
        Path(file := "squad.json").write_text(
            json.dumps({"version": "v2.0", "data": [{"title": "t", "paragraphs": paragraphs}]}, indent=1)
        )
    elif form == "csv":
        file = tiny.write_csv(
            "t.csv",
            ["question", "context", "answer"],
            [("is a", row["context"], "".join(row["answers"]["text"])) for row in rows],
        )
    pairs = [("".join(row["answers"]["text"]), answer) for row, answer in zip(rows, answers, strict=True)]
    exact, f1 = np.mean([squad_scores(*pair) for pair in pairs], axis=0)
    assert f1 > exact
    assert_percent(scores(foreign, "qa", file), score=f1, exact_match=exact)


@pytest.mark.parametrize(
    "modes", [("mean",), ("cls", "max"), ("lasttoken", "weightedmean", "mean_sqrt_len_tokens")], ids="+".join
)
def test_embeddings(foreign, files, modes):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import evaluation, modules

    layers = [modules.Pooling(16, modes), modules.Dense(16 * len(modes), 8), modules.Normalize()]
    reference = SentenceTransformer(
        modules=[modules.Transformer(foreign["experts"]["embedding"], max_seq_length=9), *layers], device="cpu"
    )
    reference.save("e")
    short = texts(5, longest=6)
    np.testing.assert_allclose(load("e").predict("e", short), reference.encode(short), atol=1e-5)
    rows = rows_of(files["embedding"])
    first, second = (reference.encode([row[key] for row in rows]) for key in ("text", "text_pair"))
    found = evaluate("e", files=[files["embedding"]], bootstrap=0)["tasks"]["e"]
    assert_percent(found, score=stats.spearmanr((first * second).sum(1), [row["label"] for row in rows])[0])
    pairs = list(zip(texts(20, 2, 7) * 2, dict.fromkeys(texts(50, 3, 7)), strict=False))
    relevant = {query: {document for other, document in pairs if other == query} for query, _ in pairs}
    retrieval = evaluation.InformationRetrievalEvaluator(
        {q: q for q in relevant}, {d: d for _, d in pairs}, relevant, precision_recall_at_k=[1, 5, 10]
    )
    expected = retrieval(reference)
    found = evaluate("e", files=[tiny.write_csv("q.csv", ["query", "document"], pairs)], bootstrap=0)["tasks"]["e"]
    assert_percent(found, **{f"recall_at_{depth}": expected[f"cosine_recall@{depth}"] for depth in (1, 5, 10)})


def test_a_merged_model_is_scored_beside_its_experts_with_their_disagreements(foreign, model, files):
    results = evaluate(model, files=files, disagreements="differ.csv", bootstrap=50)["tasks"]
    rows = tiny.read_csv("differ.csv")
    for name, found in results.items():
        assert found["expert_score"] == pytest.approx(scores(foreign, name, files[name])["score"], abs=1e-3)
        own = [row for row in rows if row["task"] == name]
        assert len(own) == round(60 - 0.6 * found["agreement"]) > 0
        assert all(row["answer"] != row["expert_answer"] for row in own)
    low, high = results["mood"]["interval"]
    assert low < results["mood"]["normalized"] < high
    first = next(row for row in rows if row["task"] == "mood")
    assert load(foreign["experts"]["mood"]).predict("mood", [first["input"]]) == [first["expert_answer"]]


def test_fail_under_sets_the_exit_status_after_the_scores_are_written(model, files, capsys):
    command = [
        "evaluate",
        "--model",
        model,
        "--files",
        f"mood={files['mood']}",
        "--json",
        "s.json",
        "--bootstrap",
        "0",
        "--fail_under",
    ]
    main([*command, "1"])
    kept = tiny.read_json("s.json")["worst_normalized"]
    Path("s.json").unlink()
    with pytest.raises(SystemExit) as ended:
        main([*command, str(kept + 0.01)])
    assert ended.value.code == 1 and Path("s.json").exists() and f"'mood' keeps {kept:.2f}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("task", "row", "message"),
    [
        (
            "mood",
            {"text": "a", "label": "gald"},
            "line 1: 'gald' in column 'label' is none of the classes sad, calm, glad",
        ),
        ("mood", {"text": "a", "label": 3}, "'3' in column 'label' is none of the classes"),
        ("mood", {"text": "a", "mood": "sad"}, "'label'.*Name the columns with --labels"),
        ("mood", {"review": "a", "label": "sad"}, "'text'.*Name the columns with --inputs"),
        ("topics", {"text": "a", "labels": ["pets", "art"]}, "'art' in column 'labels' is none of the classes"),
        ("ner", {"tokens": ["a", "cat"], "tags": ["O"]}, "line 1.*has 1 tags for 2 words"),
        ("ner", {"tokens": ["cat"], "tags": ["B-CAT"]}, "'B-CAT' in column 'tags' is none of the tags"),
        ("qa", {"question": "a", "context": "the cat", "answers": ["dog"]}, "is not in 'context'"),
        ("qa", {"question": "a", "context": "the cat", "answers": {"start": 4}}, "is no answer"),
        ("embedding", {"text": "a", "label": 1}, "scored on two columns"),
    ],
)
def test_a_bad_file_is_refused_before_any_model_loads(model, task, row, message, monkeypatch):
    monkeypatch.delattr("lightning_merge.serving.text.TextModel._add")
    with pytest.raises(UserError, match=message):
        evaluate(model, files={task: write_jsonl("t.jsonl", [row])})
