from pathlib import Path

import pytest

from lightning_merge import UserError, read_config
from lightning_merge.cli import parse
from lightning_merge.studies.design import read_rows, read_sections


def trials(entry, seeds=(0,), **shared):
    [row] = read_rows({"row": entry}, shared, list(seeds))
    return [variant.trials for variant in row.variants]


def test_a_grid_is_the_product_of_its_lists():
    found = trials({"grid": {"merge.method.scale": [1, 2], "merge.method": ["ties", "task_arithmetic"]}})
    assert [each["merge"]["method"] for [each] in found] == [
        {"name": name, "scale": scale} for scale in (1, 2) for name in ("ties", "task_arithmetic")
    ]


@pytest.mark.parametrize(
    ("entry", "runs"),
    [
        ({"merge": {"method": "wudi"}}, 1),
        ({"merge": {"method": {"name": "ties", "dare": 0.5}}}, 3),
        ({"align": None}, 3),
        ({"align": {"seed": 7}}, 1),
        ({"gmerge": {}, "seeds": [4, 5]}, 2),
    ],
)
def test_only_random_stages_repeat_over_seeds(entry, runs):
    assert len(trials(entry, seeds=[0, 1, 2])[0]) == runs


def test_a_named_method_replaces_the_shared_one_and_settings_adjust_it():
    shared = {"method": {"name": "wudi", "steps": 5}, "others": "mean"}
    assert trials({"merge": {"method": "ties"}}, merge=shared)[0][0]["merge"] == {"method": "ties", "others": "mean"}
    assert trials({"merge": {"method": {"lr": 1}}}, merge=shared)[0][0]["merge"]["method"] == {
        "name": "wudi",
        "steps": 5,
        "lr": 1,
    }


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"marge": {}}, "Did you mean 'merge'"),
        (3, "must hold 'key: value' lines"),
        ({"grid": {"scale": [1]}}, "merge.method.scale"),
        ({"grid": {"merge.method.scale": 1}}, "a list of values"),
        ({"select": True}, "needs a grid"),
        ({"seeds": 3}, "list of whole numbers"),
        ({"gmerge": {}, "align": {}}, "gmerge goes without"),
        ({"published": {"mean": "high"}}, "holds numbers"),
        ({"grid": {f"merge.method.{key}": list(range(100)) for key in "abcdef"}}, "Thin the grid"),
    ],
)
def test_a_mistake_names_its_row(entry, message):
    with pytest.raises(UserError, match=f"Row 'row': .*{message}"):
        trials(entry)


def test_a_methods_name_is_a_row():
    spelled_out = read_rows({"ties": {"merge": {"method": "ties"}}}, {}, [0])
    assert read_rows(["ties"], {}, [0]) == read_rows({"ties": "ties"}, {}, [0]) == spelled_out


def test_rows_outside_every_section_are_still_reported():
    sections = read_sections({"First": ["b"]}, ["a", "b"])
    assert [(each["title"], each["rows"]) for each in sections] == [("First", ["b"]), ("Other rows", ["a"])]
    with pytest.raises(UserError, match="Unknown row in section 'First': 'c'"):
        read_sections({"First": ["c"]}, ["a", "b"])


def test_a_config_extends_another_key_by_key():
    Path("sub").mkdir()
    Path("sub/a.yaml").write_text("out: a\nrows: {x: {seeds: [1, 2], select: false}, y: {}}\n")
    Path("sub/b.yaml").write_text("extends: a.yaml\nrows: {x: {seeds: [3]}, y: null, z: null}\n")
    assert read_config("sub/b.yaml") == {"out": "a", "rows": {"x": {"seeds": [3], "select": False}, "z": None}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: c.yaml\n", "extends itself"),
        ("extends: report-lapto\n", "Did you mean 'report-laptop'"),
        ("rows:\n  a: {}\n  a: {}\n", "'a' stands twice.*line 3"),
    ],
)
def test_a_bad_config_is_refused(text, message):
    Path("c.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        read_config("c.yaml")


def test_the_command_line_reaches_into_a_shipped_study():
    flags = ["--config", "report-laptop", "--finetune.trainer.max_steps", "2", "--seeds", "1", "2", "--only", "WUDI"]
    options = parse("study", flags)
    assert options["finetune"]["trainer"] == {"max_epochs": 1, "max_steps": 2}
    assert (options["seeds"], options["only"]) == ([1, 2], ["WUDI"])
