"""The rules of docs/architecture.md that import-linter cannot check, and its walk-through."""

import inspect
import re
import shutil
import sys
from importlib import import_module
from pathlib import Path

import pytest

from lightning_merge import UserError, load, merge
from lightning_merge.tasks.registry import MODALITIES
from lightning_merge.tasks.task import KINDS
from tests import tiny
from tests.text.fixtures import sentences

PACKAGE = tiny.ROOT / "lightning_merge"


def matches(pattern, *exempt):
    paths = [path for path in PACKAGE.rglob("*.py") if not any(path.is_relative_to(PACKAGE / each) for each in exempt)]
    return [f"{path}: {line}" for path in paths for line in path.read_text().splitlines() if re.search(pattern, line)]


def test_only_kinds_and_modalities_ask_which_one_they_have():
    names = "|".join([*KINDS, *MODALITIES, *(kind.head for kind in KINDS.values() if kind.head)])
    classes = "|".join(each.__name__ for each in (*KINDS.values(), *map(type, MODALITIES.values())))
    asking = rf"""(==|!=|\bin) \(?"({names})"|(==|!=|\bis|\bis not) (TEXT|MOLECULES)\b|isinstance\(.*\b(?<!nn\.)({classes})\b"""
    assert matches(asking, "tasks/kinds", "tasks/text", "tasks/molecules", "config_files.py") == []
    assert matches(asking)  # the pattern does find them


def test_one_folder_touches_transformers_internals():
    internals = r"(from|import) transformers\.|_model_mapping|_keys_to_ignore|all_tied_weights_keys"
    assert matches(internals, "checkpoints/hf") == [] != matches(internals)


@pytest.mark.parametrize(
    ("module", "name", "parameters"),
    [
        ("conversion_mapping", "get_model_conversion_mapping", ["model"]),
        ("core_model_loading", "revert_weight_conversion", ["model", "state_dict"]),
        ("core_model_loading", "rename_source_key", ["source_key", "weight_renamings", "weight_converters"]),
        ("core_model_loading", "WeightConverter.rename_source_key", ["self", "source_key"]),
        ("core_model_loading", "Transpose", []),
        ("dynamic_module_utils", "get_class_from_dynamic_module", ["class_reference"]),
        ("pytorch_utils", "Conv1D", ["nf", "nx"]),
        ("models.auto", "AutoModel._model_mapping.__getitem__", ["key"]),
    ],
)
def test_the_transformers_internals_that_we_use_are_unchanged(module, name, parameters):
    advice = f"transformers.{module}.{name} has changed. Adapt lightning_merge/checkpoints/hf/, which uses it."
    try:
        found = import_module(f"transformers.{module}")
        for part in name.split("."):
            found = getattr(found, part)
    except (ImportError, AttributeError):
        pytest.fail(advice)
    assert list(inspect.signature(found).parameters)[: len(parameters)] == parameters, advice


@pytest.mark.parametrize(
    "name", ["_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_load_unexpected", "all_tied_weights_keys"]
)
def test_models_have_the_private_attributes_that_we_read(name):
    assert hasattr(tiny.bert(), name), f"transformers' models lost {name}. Adapt lightning_merge/checkpoints/hf/."


TOY_WORKFLOW = """
import json
from lightning_merge import align, evaluate, finetune, merge, predict

options = dict(train="t.csv", inputs=["text"], lr=5e-3, batch_size=16, trainer={"max_epochs": 6})
finetune("films", "base", "films", labels=["films"], objective="count", **options)
finetune("mood", "base", "mood", labels=["good"], **options)
merge("base", ["films", "mood"], "merged")
align("merged", "aligned", texts=True, steps=30, lr=3e-3)
evaluate("aligned", json="scores.json")
predict("aligned", "t.csv", "answers.csv", "films")
"""


def test_a_new_kind_of_task_is_one_file():
    shutil.copytree(PACKAGE, "lightning_merge", ignore=shutil.ignore_patterns("__pycache__"))
    source = tiny.doc_example("architecture.md", "# lightning_merge/tasks/kinds/count.py")
    Path("lightning_merge/tasks/kinds/count.py").write_text(source)
    tiny.save(tiny.bert(initializer_range=0.2), "base")
    rows = [(text, 5 * cat + 1, positive) for text, positive, cat in sentences(400, 0)]
    tiny.write_csv("t.csv", ["text", "films", "good"], rows)
    tiny.run("-c", TOY_WORKFLOW, command=[sys.executable])
    assert tiny.read_json("aligned/heads/films/task.json")["objective"] == "count"
    assert tiny.read_json("scores.json")["tasks"]["films"]["normalized"] > 90
    errors = [abs(float(row["prediction"]) - int(row["films"])) for row in tiny.read_csv("answers.csv")]
    assert sum(errors) / len(errors) < 1  # in the labels' units, where a constant answer is 2.5 off


@pytest.mark.parametrize(
    ("file", "change", "place"),
    [
        ("merge.json", {"experts": ["one"]}, "experts"),
        ("merge.json", {"base": {"source": "x", "revision": None}}, "base.hash"),
        ("heads/one/task.json", {"max_length": "long"}, "max_length"),
    ],
)
def test_a_damaged_record_is_refused_where_it_is_read(bert, file, change, place):
    merge(**bert, out="out")
    Path("out/heads/one/task.json").write_text('{"format_version": 1}')
    tiny.edit_json(f"out/{file}", **change)
    with pytest.raises(UserError, match=f"{file} is damaged at '{place}'"):
        load("out")
