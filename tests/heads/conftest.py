"""Experts of every kind, as plain transformers saves them, with a labelled file for each."""

import json
import random
from pathlib import Path

import pytest

from lightning_merge import merge
from tests import tiny

TAGS = ["O", "B-PET", "I-PET", "B-WORK"]
TOPICS = ["pets", "arts", "praise"]
HEADS = {
    "mood": ("SequenceClassification", ["sad", "calm", "glad"], {}),
    "stars": ("SequenceClassification", ["LABEL_0"], {}),
    "topics": ("SequenceClassification", TOPICS, {"problem_type": "multi_label_classification"}),
    "ner": ("TokenClassification", TAGS, {}),
    "qa": ("QuestionAnswering", ["LABEL_0", "LABEL_1"], {}),
    "embedding": ("", ["LABEL_0", "LABEL_1"], {}),
}


def texts(count, seed=0, longest=9):
    chance = random.Random(seed)
    return [" ".join(chance.choices(tiny.WORDS[:14], k=chance.randint(3, longest))) for _ in range(count)]


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def tags_of(words):
    pets = [word in ("cat", "dog") for word in words]
    return [
        ("I-PET" if place and pets[place - 1] else "B-PET") if pet else "B-WORK" if word in ("film", "book") else "O"
        for place, (word, pet) in enumerate(zip(words, pets, strict=True))
    ]


def topics_of(text):
    return [topic for topic, word in zip(TOPICS, ("cat", "film", "good"), strict=True) if word in text.split()]


def question(text):
    """Its answer is the passage's first 'cat' or 'dog', if it has one."""
    found = [(text.find(word), word) for word in ("cat", "dog") if word in text][:1]
    answers = {"text": [word for _, word in found], "answer_start": [start for start, _ in found]}
    return {"question": "is a", "context": text, "answers": answers}


def save_experts(base, root, size=0.03, heads=HEADS):
    folders = {}
    for seed, (name, (head, labels, settings)) in enumerate(heads.items()):
        model = tiny.expert(base, head, seed, id2label=dict(enumerate(labels)), **settings)
        folders[name] = tiny.save(tiny.nudge(model, seed, size), root / name)
    return folders


@pytest.fixture(scope="session")
def foreign(tmp_path_factory):
    root = tmp_path_factory.mktemp("foreign")
    base = tiny.save(tiny.bert(initializer_range=0.5), root / "base")
    return {"base": base, "experts": save_experts(base, root)}


@pytest.fixture(scope="session")
def model(foreign, tmp_path_factory):
    return str(merge(**foreign, out=tmp_path_factory.mktemp("model") / "merged", method="average", own_poolers=True))


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    root, chance, rows = tmp_path_factory.mktemp("files"), random.Random(0), texts(60)
    tables = {
        "mood": [{"text": text, "label": chance.choice(["sad", "calm", "glad"])} for text in rows],
        "stars": [{"text": text, "text_pair": text[::-1], "label": chance.random()} for text in rows],
        "topics": [{"text": text, "labels": topics_of(text)} for text in rows],
        "ner": [{"tokens": text.split(), "ner_tags": tags_of(text.split())} for text in rows],
        "qa": [question(text) for text in rows],
        "embedding": [
            {"text": a, "text_pair": b, "label": chance.random()} for a, b in zip(rows, texts(60, 1), strict=True)
        ],
    }
    return {name: write_jsonl(root / f"{name}.jsonl", table) for name, table in tables.items()}
