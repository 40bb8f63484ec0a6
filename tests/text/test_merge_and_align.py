import shutil
from pathlib import Path

import pytest

from lightning_merge import UserError, align, evaluate, merge, study
from lightning_merge.alignment import memory
from lightning_merge.alignment.aligner import Aligner
from lightning_merge.cli import parse
from lightning_merge.merging.run import MergeRun
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*far from the base")


@pytest.fixture
def two(base, experts):
    return {"base": base, "experts": {task: experts[task] for task in ("sst2", "stsb")}}


@pytest.mark.parametrize("with_file", [False, True])
def test_it_equals_the_separate_commands_and_leaves_nothing_else(two, glue, with_file):
    files = {"sst2": f"{glue}/glue/sst2/validation.tsv"} if with_file else None
    merge(**two, out="together/model", align=True, files=files, max_shard_size="8KB")
    align(merge(**two, out="merged", own_poolers=True), "apart", files=files)
    tiny.assert_same_weights("together/model", "apart")
    assert [path.name for path in Path("together").iterdir()] == ["model"]
    assert len(list(Path("together/model").glob("model-*.safetensors"))) > 2
    record = tiny.read_json("together/model/merge.json")
    assert record["alignment"]["inputs"] == {"sst2": "texts" if with_file else "probes", "stsb": "probes"}


def test_a_stopped_run_keeps_its_merge_and_refuses_other_settings(two, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Aligner, "_write", lambda *_: 1 / 0)
        merge(**two, out="out", align=True)
    assert not Path("out").exists()
    with pytest.raises(UserError, match="unfinished run with other inputs or settings"):
        merge(**two, out="out", method="average", align=True)
    monkeypatch.delattr(MergeRun, "start")
    assert "alignment" in tiny.read_json(merge(**two, out="out", align=True) / "merge.json")


def test_on_two_ranks(two, glue):
    tiny.run("merge", *tiny.flags(two), "--out", "two/out", "--align", "--devices", 2, "--accelerator", "cpu")
    assert [path.name for path in Path("two").iterdir()] == ["out"]
    assert tiny.read_json("two/out/merge.json")["diagnostics"]["ranks"] == 2
    alone = evaluate(merge(**two, out="one", align=True), data=glue, bootstrap=0)["mean_normalized"]
    assert evaluate("two/out", data=glue, bootstrap=0)["mean_normalized"] == pytest.approx(alone, abs=3)


def test_mistakes_are_refused_before_the_merge(two, monkeypatch):
    monkeypatch.delattr(MergeRun, "start")
    language = tiny.save(tiny.llama(""), "language")
    Path("taken").mkdir()
    Path("taken/notes.txt").touch()
    for change, message in (
        ({"method": "emr"}, "one backbone"),
        ({"base": language, "experts": [shutil.copytree(language, "chat")]}, "'chat' has no head of its own"),
        ({"files": {"sst2": "absent.csv"}}, "absent.csv is not a file"),
        ({"out": "taken"}, "no model of ours"),
    ):
        with pytest.raises(UserError, match=message):
            merge(**{**two, "out": "out", **change}, align=True)
    with pytest.raises(UserError, match="give the row 'align"):
        study(**two, rows={"a": {"merge": {"align": True}}}, out="out")
    assert not list(Path().glob("*out*"))


def test_a_plain_merge_says_when_it_could_be_aligned(two, capsys):
    for method, says in (("average", True), ("emr", False)):
        merge(**two, out=method, method=method)
        assert ("--align" in capsys.readouterr().err) == says
    assert parse("merge", [*tiny.flags(two), "--out", "o", "--align"])["align"] is True


def test_a_tight_budget_holds_less_and_aligns_as_well(merged, glue, monkeypatch):
    monkeypatch.setattr(memory, "PROCESS_BYTES", 0)
    monkeypatch.setattr(memory, "_WRITER_BYTES", 0)
    options = {"data": glue, "examples": 120, "lr": 3e-3, "batch_size": 32}
    with pytest.raises(UserError, match="aligning this model needs"):
        align(merged, "none", max_memory="1MB", **options)
    peaks, scores = {}, {}
    for name, budget in (("full", "100MB"), ("lean", "12MB")):
        with tiny.PeakBytes() as held:
            align(merged, name, max_memory=budget, steps=1, **options | {"examples": 40})
        align(merged, name, max_memory=budget, steps=20, overwrite=True, **options)
        assert tiny.read_json(f"{name}/merge.json")["alignment"].get("lean", False) == (name == "lean")
        peaks[name], scores[name] = held.peak, evaluate(name, data=glue, bootstrap=0)["mean_normalized"]
    assert peaks["lean"] < min(12e6, 0.7 * peaks["full"])
    assert scores["lean"] > max(evaluate(merged, data=glue, bootstrap=0)["mean_normalized"] + 5, scores["full"] - 3)
