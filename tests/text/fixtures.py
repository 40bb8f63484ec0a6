import random

import pytest

from lightning_merge import finetune, merge
from tests import tiny

FILLER = ["film", "book", "the", "a", "is", "was", "very"]
QUICK = {"lr": 5e-3, "batch_size": 16, "trainer": {"max_epochs": 4, "accelerator": "cpu"}}


def sentences(count, seed):
    """(text, is it positive, is it about a cat)"""
    chance = random.Random(seed)
    for _ in range(count):
        positive, cat = chance.random() < 0.5, chance.random() < 0.5
        words = [
            *chance.choices(FILLER, k=chance.randint(2, 9)),
            "good" if positive else "bad",
            "cat" if cat else "dog",
        ]
        chance.shuffle(words)
        yield " ".join(words), positive, cat


@pytest.fixture(scope="session")
def glue(tmp_path_factory):
    """A data root with made-up rows in GLUE's columns. Some validation labels are wrong, so that no score is 100."""
    root = tmp_path_factory.mktemp("glue")
    for split, count in (("train", 300), ("validation", 151)):
        rows = [
            (text, positive ^ (split != "train" and n % 9 == 0), cat)
            for n, (text, positive, cat) in enumerate(sentences(count, count))
        ]
        tables = {
            "sst2": (["sentence", "label"], [(text, int(positive)) for text, positive, _ in rows]),
            "cola": (["sentence", "label"], [(text, int(positive)) for text, positive, _ in rows]),
            "mrpc": (["sentence1", "sentence2", "label"], [("the", text, int(positive)) for text, positive, _ in rows]),
            "stsb": (
                ["sentence1", "sentence2", "label"],
                [("a", text, positive + 1.5 * cat) for text, positive, cat in rows],
            ),
        }
        for task, table in tables.items():
            tiny.write_csv(root / "glue" / task / f"{split}.tsv", *table, delimiter="\t")
    return str(root)


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny.save(tiny.bert(initializer_range=0.2), tmp_path_factory.mktemp("text") / "base")


@pytest.fixture(scope="session")
def experts(base, glue, tmp_path_factory):
    root = tmp_path_factory.mktemp("experts")
    return {
        task: str(finetune(task, base, root / task, data=glue, **QUICK)) for task in ("sst2", "cola", "mrpc", "stsb")
    }


@pytest.fixture(scope="session")
def merged(base, experts, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "lightning_merge.checkpoints.checkpoint.Checkpoint.usual_distance", 1.0
        )  # trained from random weights
        return str(merge(base, list(experts.values()), tmp_path_factory.mktemp("merged") / "model", others="mean"))
