import base64
import os
import shutil
import signal
import subprocess
import sys
import time
from html.parser import HTMLParser
from pathlib import Path
from statistics import fmean, stdev

import psutil
import pytest
import yaml
from filelock import FileLock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from lightning_merge import UserError, evaluate, load, merge, study
from lightning_merge.methods import build_method
from lightning_merge.studies.runner import Runner
from tests import tiny
from tests.text.fixtures import QUICK

pytestmark = pytest.mark.filterwarnings("ignore::lightning_merge.errors.InputWarning")

HOSTILE = '=1+1 <script>alert("x")</script> | $\\frac$ _*'
SCALES = [-1.0, 0.6, 0.0]
ROWS = {
    HOSTILE: {"merge": {"method": "average"}, "published": {"mean": 36.7}},
    "sweep": {"merge": {"method": "task_arithmetic"}, "grid": {"merge.method.scale": SCALES}, "select": True},
    "dare": {"merge": {"method": {"name": "task_arithmetic", "dare": 0.9}}},
    "aligned": {"merge": {"method": "average"}, "align": {"steps": 2, "examples": 16, "texts": True}, "seeds": [0]},
}


@pytest.fixture(scope="module")
def config(base, experts, glue):
    return {
        "base": base,
        "experts": {"sst2": experts["sst2"], "stsb": {}},
        "finetune": QUICK,
        "data": glue,
        "rows": ROWS,
        "seeds": [0, 1],
        "choose": [HOSTILE, "sweep"],
        "keep": ["aligned"],
        "title": HOSTILE,
    }


@pytest.fixture(scope="module")
def finished(config, tmp_path_factory):
    """The folder, the results, and how many merged models were on disk as each step began."""
    folder, counts = tmp_path_factory.mktemp("study") / "out", []
    run = Runner._run

    def counting(self, *arguments):
        counts.append(len(list(folder.glob("steps/*/model/merge.json"))))
        run(self, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runner, "_run", counting)
        return folder, study(**config, out=folder), counts


@pytest.fixture
def steps_run(monkeypatch):
    commands, run = [], Runner._run
    monkeypatch.setattr(Runner, "_run", lambda self, step, bar: (commands.append(step.command), run(self, step, bar)))
    return commands


def test_a_sweep_is_selected_on_one_split_and_reported_on_another(finished, config, experts):
    scores = []
    for scale in SCALES:
        pair = [experts["sst2"], experts["stsb"]]  # the study's own stsb has the same seed and settings
        model = merge(config["base"], pair, f"scale{scale}", {"name": "task_arithmetic", "scale": scale})
        scores.append(
            {split: evaluate(model, data=config["data"], split=split, bootstrap=0) for split in ("selection", "test")}
        )
    means = [each["selection"]["mean_normalized"] for each in scores]
    best = means.index(max(means))
    variants = finished[1]["rows"]["sweep"]["variants"]
    assert [each["selection"]["mean_normalized"] for each in variants] == pytest.approx(means)
    assert [each["test"] is not None for each in variants] == [index == best for index in range(3)]
    assert variants[best]["test"]["mean_normalized"] == pytest.approx(scores[best]["test"]["mean_normalized"])


def test_seeds_give_a_mean_and_a_spread(finished):
    test = finished[1]["rows"]["dare"]["variants"][0]["test"]
    runs = [each["mean_normalized"] for each in test["seeds"]]
    assert len(set(runs)) == 2
    assert (test["mean_normalized"], test["spread"]["mean_normalized"]) == pytest.approx((fmean(runs), stdev(runs)))


def test_costs_cover_every_step_and_count_the_heads(finished):
    plain, aligned = (finished[1]["rows"][name]["variants"][0] for name in (HOSTILE, "aligned"))
    assert aligned["cost"]["seconds"] > plain["cost"]["seconds"] > 0
    assert (plain["model"]["needs"], aligned["model"]["needs"]) == ("no data", "unlabelled data")
    model = load(finished[0] / aligned["models"][0])
    heads = [sum(value.numel() for value in model.head(task).values()) for task in model.tasks]
    assert aligned["model"]["task_parameters"] == round(fmean(heads))


def test_only_the_kept_and_the_recommended_model_stay(finished):
    folder, results, counts = finished
    variants = [each for row in results["rows"].values() for each in row["variants"]]
    [recommended] = [each for each in variants if each["recommended"]]
    assert recommended["selection"]["mean_normalized"] == max(
        each["selection"]["mean_normalized"] for each in variants if each["selection"]
    )
    listed = {folder / path for each in variants for path in each["models"]}
    assert {path.parent for path in folder.glob("steps/*/model/merge.json")} == listed
    assert len(listed) == 2
    assert 0 < max(counts) <= 4  # of seven: those two, the sweep's leader and the one being scored


def test_a_moved_study_runs_only_its_new_row(finished, config, steps_run):
    shutil.copytree(finished[0], "moved")
    assert study(**config, out="moved") == finished[1]
    assert steps_run == []
    spelled_out = {"merge": {"method": {"name": "average"}, "others": "base"}}
    results = study(
        **config | {"rows": {**ROWS, "same": spelled_out, "new": {"merge": {"method": "ties"}}}}, out="moved"
    )
    assert steps_run == ["merge", "evaluate"]
    assert results["rows"]["new"]["variants"][0]["test"]["tasks"]["sst2"]["examples"] == 151


def test_changed_inputs_are_not_served_from_the_cache(finished, config, experts, capsys):
    def pending(**changes):
        study(**config | changes, out=finished[0], dry_run=True)
        return capsys.readouterr().out

    assert "0 steps to run" in pending()
    assert "expert stsb" in pending(finetune=QUICK | {"lr": 1e-3})
    shutil.copytree(experts["sst2"], "sst2")
    assert "0 steps to run" in pending(experts={"sst2": "sst2", "stsb": {}})
    tiny.edit_json("sst2/config.json", hidden_act="relu")
    assert "dare (2 of 2)" in pending(experts={"sst2": "sst2", "stsb": {}})
    shutil.copy(Path(experts["sst2"]) / "config.json", "sst2")
    tiny.rewrite(Path("sst2"), lambda weights: weights | {"classifier.bias": weights["classifier.bias"] + 1})
    plan = pending(experts={"sst2": "sst2", "stsb": {}})
    assert "dare (2 of 2)" in plan and "expert stsb" not in plan
    shutil.copytree(config["data"], "data")
    assert "0 steps to run" in pending(data="data")
    with Path("data/glue/sst2/validation.tsv").open("a") as table:
        table.write("good film\t1\n")
    assert "evaluate" in pending(data="data")


def test_a_failed_row_leaves_the_rest(finished, config, steps_run):
    shutil.copytree(finished[0], "out")
    rows = {"bad": {"merge": {"max_memory": 1}}, "good": {"merge": {"method": "pretrained"}}, **ROWS}
    with pytest.raises(UserError, match="lacks results for bad,"):
        study(**config | {"rows": rows}, out="out")
    assert steps_run == ["merge", "merge", "evaluate"]
    results = tiny.read_json("out/study.json")["rows"]
    assert "--max_memory" in results["bad"]["variants"][0]["error"]
    assert results["good"]["variants"][0]["test"]["mean_score"] > 0
    assert "--max_memory" in Path("out/report.html").read_text()


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_is_self_contained_and_names_stay_text(finished):
    folder, results, _ = finished
    page = Page(folder / "report.html")
    assert HOSTILE in page.texts and "36.7" in page.texts
    assert not {"script", "link"} & {tag for tag, _ in page.tags}
    assert all(each["href"].startswith("#") for tag, each in page.tags if tag == "a")
    pictures = [
        base64.b64decode(each["src"].removeprefix("data:image/png;base64,")) for tag, each in page.tags if tag == "img"
    ]
    assert pictures == [(folder / f"figures/figure-{number}.png").read_bytes() for number in (1, 2)]
    markdown = (folder / "report.md").read_text(encoding="utf-8")
    assert "<script" not in markdown and "(figures/figure-2.png)" in markdown
    first = tiny.read_csv(folder / "report.csv")[0]
    test = results["rows"][HOSTILE]["variants"][0]["test"]
    assert (first["row"], first["split"]) == (f"'{HOSTILE}", "test")
    assert float(first["stsb/score"]) == pytest.approx(test["tasks"]["stsb"]["score"])
    assert f"{test['mean_normalized']:.1f}".replace("-", "−") in page.texts


def test_hparams_hold_each_setting_and_its_score(finished):
    events = EventAccumulator(str(finished[0] / "logs/hparams/2")).Reload()
    session = parse_session_start_info_plugin_data(events.PluginTagToContent("hparams")["_hparams_/session_start_info"])
    assert (session.hparams["row"].string_value, session.hparams["merge.method.scale"].string_value) == ("sweep", "0.6")
    wanted = finished[1]["rows"]["sweep"]["variants"][1]["selection"]["mean_normalized"]
    assert events.Scalars("selection/mean_normalized")[0].value == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": {"a": {"merge": {"method": "wuid"}}}}, "Row 'a'.*Did you mean 'wudi'"),
        ({"rows": {"a": {"grid": {"merge.method.scal": [1]}, "merge": {"method": "ties"}}}}, "Did you mean 'scale'"),
        ({"rows": {"a": {"align": {"steps": "many"}}}}, "Bad align setting"),
        ({"rows": {"a": {"align": {"trainer": {"max_epoch": 1}}}}}, "Did you mean 'max_epochs'"),
        ({"rows": {"a": {"align": {"data": "x"}}}}, "texts: true"),
        ({"rows": {"a": {"align": {"files": {"sst2": "absent.csv"}}}}}, "absent.csv does not exist"),
        ({"rows": {"a": {"gmerge": {}}}}, "gmerge is for molecule models"),
        ({"experts": ["sst2", "mnli"]}, "has no train file"),
        ({"experts": {"mine": {"train": "absent.csv", "inputs": ["a"], "labels": ["b"]}}}, "Expert 'mine'.*absent.csv"),
        ({"experts": {"a": "./absent"}}, "does not exist"),
        ({"rows": {"a": {"merge": {"method": build_method("ties")}}}}, "other processes"),
        ({"keep": ["absent"]}, "Unknown row in keep"),
    ],
)
def test_mistakes_are_refused_before_any_work(config, change, message):
    with pytest.raises(UserError, match=message):
        study(**config | {"choose": None, "keep": None} | change, out="out")
    assert not Path("out").exists()


def test_a_script_without_a_main_guard_runs_once(config):
    options = {"base": config["base"], "experts": [config["experts"]["sst2"]], "data": config["data"]}
    Path("script.py").write_text(
        f"import lightning_merge\nprint('started')\nlightning_merge.study(**{options!r}, rows=['average'], out='out')"
    )
    assert tiny.run("script.py", command=[sys.executable]).stdout.count("started") == 1
    assert not any("started" in log.read_text() for log in Path("out").glob("steps/*/log.txt"))


def test_other_folders_and_running_studies_are_left_alone(config):
    Path("mine").mkdir()
    Path("mine/report.md").write_text("mine")
    with pytest.raises(UserError, match="holds other files"):
        study(**config, out="mine")
    with FileLock("busy/steps/.lock"), pytest.raises(UserError, match="Another study"):
        study(**config, out="busy")


def test_a_killed_study_stops_its_step_and_continues_on_two_ranks(gnn, steps_run):
    two_ranks = {"steps": 3, "trainer": {"devices": 2, "accelerator": "cpu"}}
    config = {
        **gnn,
        "out": "out",
        "rows": {"quick": {"merge": {"method": "average"}}, "slow": {"gmerge": {"steps": 100000}}},
    }
    Path("c.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    with subprocess.Popen([*tiny.COMMAND, "study", "--config", "c.yaml"], stderr=subprocess.DEVNULL) as process:
        while not list(Path().glob("out/steps/gmerge-*/log.txt")):
            assert process.poll() is None
            time.sleep(0.1)
        children = psutil.Process(process.pid).children(recursive=True)
        os.kill(process.pid, signal.SIGKILL)
    alive = psutil.wait_procs(children, timeout=30)[1]
    assert children and all(each.status() == psutil.STATUS_ZOMBIE for each in alive)
    config["rows"]["slow"] = {"gmerge": two_ranks}
    [slow] = study(**config, keep=["slow"])["rows"]["slow"]["variants"]
    assert steps_run == ["gmerge", "evaluate"]
    assert [sum(each.values()) for each in slow["model"]["router_weights"].values()] == pytest.approx([1] * 3)
    assert "router weights" in Path("out/report.md").read_text()
