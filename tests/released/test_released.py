"""What earlier releases stored still opens and answers as it did, and programs written for them still run."""

import shutil
from pathlib import Path

import pytest

from lightning_merge import align, evaluate, export, finetune, gmerge, inspect, load, merge, predict, pretrain, study
from lightning_merge.cli import parse
from tests import tiny
from tests.released import record
from tests.released.interface import describe_interface

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/answers.json"))
pytestmark = pytest.mark.filterwarnings("ignore::lightning_merge.errors.InputWarning")


@pytest.fixture(params=RELEASES, ids=lambda path: path.name, autouse=True)
def release(request):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)


@pytest.mark.parametrize("model", record.TEXT_MODELS + record.MOLECULE_MODELS)
def test_a_stored_model_gives_its_answers_and_scores(model):
    stored = tiny.read_json("answers.json")[model]
    assert record.answers(model) == {
        task: [pytest.approx(each, abs=1e-4) for each in answers] for task, answers in stored["answers"].items()
    }
    assert record.scores(model) == {task: pytest.approx(each, abs=1e-3) for task, each in stored["scores"].items()}


@pytest.mark.parametrize("model", ["merged", "aligned", "emr"])
def test_a_stored_model_exports(model):
    export(model, "out", "stsb")
    expected = tiny.read_json("answers.json")[model]["answers"]["stsb"]
    assert load("out").predict("stsb", record.INPUTS["stsb"]) == pytest.approx(expected, abs=1e-4)


def test_a_finished_study_redoes_no_step():
    def steps():
        return {path: path.stat().st_mtime_ns for path in Path("study/steps").glob("*/*.json")}

    stored, before = tiny.read_json("study/study.json"), steps()
    for _ in range(2):
        assert study(**record.STUDY)["rows"] == stored["rows"]
        assert steps() == before


def test_stored_outputs_are_inputs_and_can_be_replaced():
    experts, brief = ["experts/sst2", "experts/stsb"], {"trainer": {"max_steps": 1}, "overwrite": True}
    before = {
        path: path.stat().st_mtime_ns for path in Path().glob("**/model.safetensors") if "study" not in path.parts
    }
    moved = {task: f"experts/{task}" for task in ("sst2", "stsb")}
    align("merged", "aligned", base="base", experts=moved, steps=1, examples=10, overwrite=True)
    export("merged", "exported", "stsb", overwrite=True)
    evaluate("merged", data="data", json="scores.json", experts=moved)
    predict("merged", "data/glue/sst2/validation.csv", "predictions.csv", "sst2", overwrite=True)
    inspect("base", experts, "inspected", sar=False, overwrite=True)
    for out in ("merged", "emr", "twin"):
        merge("base", experts, out, overwrite=True)
    gmerge(["experts/chloro"], "gmerged", "encoder", files=["assays.csv"], steps=1, overwrite=True)
    finetune("sst2", "base", "experts/sst2", data="data", **brief)
    finetune("chloro", "encoder", "experts/chloro", train="assays.csv", labels=["chloro"], **brief)
    pretrain("encoder", train="assays.csv", layers=1, width=8, **brief)
    kept = [path.parent.name for path, time in before.items() if path.stat().st_mtime_ns == time]
    assert sorted(kept) == ["base", "carbon", "stsb"]


# Where a default gave a wrong result. None leaves the choice to the method.
CORRECTED_DEFAULTS = {("merge", "others"): "None"}


def assert_accepts_the_same_calls(name, then, now):
    positional = [each["name"] for each in then if each["kind"] == "POSITIONAL_OR_KEYWORD"]
    assert [each["name"] for each in now if each["kind"] == "POSITIONAL_OR_KEYWORD"][: len(positional)] == positional
    current = {each["name"]: each for each in now}
    for each in then:
        found = current.pop(each["name"], None)
        assert found is not None, f"{name} lost {each['name']}"
        if "default" in each:
            assert found.get("default") in (each["default"], CORRECTED_DEFAULTS.get((name, each["name"]), ...)), name
    assert all("default" in each or each["kind"].startswith("VAR") for each in current.values()), name


def test_the_public_interface_holds():
    then, now = tiny.read_json("interface.json"), describe_interface()
    assert set(then["commands"]) <= set(now["commands"]) and set(then["configs"]) <= set(now["configs"])
    for name, settings in then["methods"].items():
        assert settings.items() <= now["methods"][name].items()
    for name, parameters in then["signatures"].items():
        assert_accepts_the_same_calls(name, parameters, now["signatures"][name])
    for cls, members in then["members"].items():
        for name, parameters in members.items():
            assert name in now["members"][cls], f"{cls} lost {name}"
            if parameters is not None:
                assert_accepts_the_same_calls(f"{cls}.{name}", parameters, now["members"][cls][name])


def test_every_released_flag_parses():
    interface = tiny.read_json("interface.json")
    for command in interface["commands"]:
        parameters = interface["signatures"][command]
        given = {
            each["name"]: each.get("default", "x").strip("'") for each in parameters if each.get("default") != "None"
        }
        parsed = parse(command, [word for name, value in given.items() for word in (f"--{name}", value)])
        assert {each["name"] for each in parameters} <= parsed.keys()
