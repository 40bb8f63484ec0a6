"""merge --model: the result must be that of a fresh merge."""

import shutil
from pathlib import Path

import pytest

from lightning_merge import UserError, align, merge
from lightning_merge.cli import main
from tests import tiny
from tests.text.fixtures import sentences

SETTINGS = {
    "method": {"name": "ties", "density": 0.4, "dare": 0.1},
    "others": "mean",
    "exclude": ["layer.0"],
    "dtype": "float16",
    "own_poolers": True,
}


def assert_same_model(first, second):
    files = [
        {path.relative_to(each): path.read_bytes() for path in Path(each).rglob("*.safetensors")}
        for each in (first, second)
    ]
    assert files[0] == files[1] and len(files[0]) > 1


def test_adding_replacing_and_dropping(bert):
    one, two, three = bert["experts"].values()
    merge(bert["base"], {"a": one, "b": two}, "out", **SETTINGS)
    steps = [
        (["--experts", f"c={three}"], {"a": one, "b": two, "c": three}),
        (["--experts", f"a={two}", "--drop", "b"], {"a": two, "c": three}),
    ]
    for flags, experts in steps:
        main(["merge", "--model", "out", *flags, "--out", "out", "--overwrite"])
        assert_same_model("out", merge(bert["base"], experts, "fresh", overwrite=True, **SETTINGS))


def test_an_aligned_model_is_aligned_again_with_its_settings(bert):
    tiny.write_csv("t.csv", ["text"], [[text] for text, *_ in sentences(30, 0)])
    settings = {"steps": 3, "examples": 20, "lr": 1e-3, "seed": 4, "files": {"two": "t.csv"}}
    align(merge(**bert, out="merged"), "aligned", **settings)
    with pytest.raises(UserError, match="aligned on texts for two"):
        merge(model="aligned", drop=["one"], out="out")
    merge(model="aligned", drop=["one"], files=settings["files"], out="out")
    left = {name: bert["experts"][name] for name in ("two", "three")}
    assert_same_model("out", align(merge(bert["base"], left, "left"), "fresh", **settings))


def test_what_would_not_be_the_same_merge_is_refused(bert):
    experts = {name: shutil.copytree(path, name) for name, path in bert["experts"].items()}
    merge(bert["base"], experts, "old")
    tiny.rewrite("two", lambda tensors: {key: 1.001 * value for key, value in tensors.items()})
    for options, message in [
        ({"drop": ["one"]}, "does not hold the weights that were merged. Give --experts two=PATH"),
        ({"drop": ["tow"]}, "Did you mean 'two'"),
        ({"drop": list(experts)}, "would leave no task"),
        ({"drop": ["two"], "experts": ["two"]}, "in both"),
        ({"drop": ["two"], "method": "ties"}, "settings that it recorded"),
        ({}, "give --experts"),
    ]:
        with pytest.raises(UserError, match=message):
            merge(model="old", out="new", **options)
