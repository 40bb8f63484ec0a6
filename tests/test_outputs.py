"""We replace only what we wrote, and never an input."""

import os
import resource
import shutil
import subprocess
from pathlib import Path

import pytest

from lightning_merge import UserError, evaluate, export, finetune, inspect, merge, predict
from tests import tiny

BRIEF = {
    "train": "moods.csv",
    "inputs": ["text"],
    "labels": ["mood"],
    "trainer": {"max_steps": 1, "accelerator": "cpu"},
}


def files(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_refused(message, command, *arguments, **options):
    before = files()
    with pytest.raises(UserError, match=message):
        command(*arguments, **options)
    assert files() == before


@pytest.fixture
def moods():
    rows = [(f"{word} {tiny.WORDS[n % 14]} {tiny.WORDS[n // 14]}", word) for n in range(40) for word in ("good", "bad")]
    return tiny.write_csv("moods.csv", ["text", "mood"], rows)


@pytest.mark.parametrize("marker", ["config.json", "merge.json", "task.json", "inspect.json", ".lightning_merge.json"])
@pytest.mark.parametrize("out", ["app", ".", ""])
def test_a_folder_of_the_users_is_never_replaced(bert, marker, out, monkeypatch):
    Path("app/.git").mkdir(parents=True)
    for name, text in ((marker, "{}"), ("thesis.tex", "years"), (".git/HEAD", "main")):
        Path("app", name).write_text(text)
    if out != "app":
        monkeypatch.chdir("app")
    assert_refused("no model of ours|is empty", merge, **bert, out=out, overwrite=True)


def test_a_checkpoint_from_elsewhere_is_never_replaced(bert):
    merge(**bert, out="merged")
    shutil.copytree(bert["experts"]["one"], "theirs")
    assert_refused("no model of ours", export, "merged", "theirs", "one", overwrite=True)


def test_only_the_same_kind_is_replaced(bert, moods):
    finetune("mood", bert["base"], "expert", **BRIEF)
    merge(**bert, out="merged")
    assert_refused("holds an expert", inspect, **bert, out="expert", overwrite=True)
    assert_refused("holds an expert", merge, **bert, out="expert", overwrite=True)
    assert_refused("holds an expert", export, "merged", "expert", "one", overwrite=True)
    assert_refused("holds a merged model", finetune, "mood", bert["base"], "merged", **BRIEF, overwrite=True)


@pytest.mark.parametrize("name", ["notes.txt", "heads/one/notes.txt", "logs/notes.txt", "README.md", ".git/HEAD"])
@pytest.mark.parametrize("has_manifest", [True, False])
def test_what_a_user_added_to_our_folder_stops_its_replacement(bert, name, has_manifest):
    merge(**bert, out="out")
    if not has_manifest:
        Path("out/.lightning_merge.json").unlink()
    Path("out", name).parent.mkdir(exist_ok=True)
    with Path("out", name).open("a") as handle:
        handle.write("mine")
    assert_refused(f"did not write.*{name}", merge, **bert, out="out", overwrite=True)


def test_our_own_scores_and_logs_do_not_stop_it(bert, moods):
    finetune("mood", bert["base"], "expert", **BRIEF)
    for _ in range(2):
        evaluate("expert", json="expert/scores.json", accelerator="cpu")
    Path("expert/.DS_Store").touch()
    finetune("mood", bert["base"], "expert", **BRIEF, overwrite=True)
    assert not Path("expert/scores.json").exists()


def test_a_table_inside_the_output_is_an_input(bert, moods):
    finetune("mood", bert["base"], "expert", **BRIEF)
    shutil.copy(moods, "expert/moods.csv")
    options = BRIEF | {"train": "expert/moods.csv", "overwrite": True}
    assert_refused("never overwritten", finetune, "mood", bert["base"], "expert", **options)


def test_scores_and_predictions_replace_only_their_like(bert, moods):
    finetune("mood", bert["base"], "expert", **BRIEF)
    Path("sales.csv").write_text("month,total\nMay,3\n")
    assert_refused("never overwritten", evaluate, "expert", files=[moods], json=moods)
    for target in ("expert/tokenizer.json", "expert/model.safetensors", "sales.csv"):
        assert_refused("did not write it", evaluate, "expert", json=target)
    assert_refused("did not write it", predict, "expert", moods, "sales.csv", overwrite=True)
    Path("link.csv").symlink_to(moods)
    assert_refused("never overwritten", predict, "expert", moods, "link.csv", overwrite=True)


def test_inputs_behind_symbolic_links_are_safe(bert, moods):
    finetune("mood", bert["base"], "expert", **BRIEF)
    Path("linked").mkdir()
    for file in filter(Path.is_file, Path("expert").iterdir()):
        Path("linked", file.name).symlink_to(file.resolve())
    for base, out in (("linked", "linked"), ("linked", "expert"), ("expert", "expert")):
        assert_refused("never overwritten", finetune, "mood", base, out, **BRIEF, overwrite=True)
    merge(**bert, out="merged")
    Path("linked/tokenizer.json").unlink()
    Path("linked/tokenizer.json").symlink_to(Path("merged/tokenizer.json").resolve())
    assert_refused("never overwritten", merge, bert["base"], ["linked"], "merged", overwrite=True)


def test_a_users_folder_under_the_staging_name_is_safe(bert):
    Path(".out.partial").mkdir()
    Path(".out.partial/thesis.tex").write_text("years")
    assert_refused("thesis.tex", merge, **bert, out="out", overwrite=True)


def test_a_loop_of_links_gets_one_message(bert):
    Path("loop").symlink_to("loop")
    for out in ("loop", "loop/inside"):
        assert_refused("loop of symbolic links", merge, **bert, out=out)


def test_a_rerun_removes_what_a_killed_predict_left(bert, moods):
    Path(".answers.csv.4242.partial").write_text("text,prediction")
    predict(bert["experts"]["two"], moods, "answers.csv", inputs=["text"])
    assert sorted(os.listdir()) == ["answers.csv", "moods.csv"]  # noqa: PTH208


@pytest.mark.parametrize("command", ["merge", "finetune", "export"])
def test_a_full_disk_gets_one_message(bert, moods, command):
    """A limit on the size of files fails a write as a full disk does."""
    merge(**bert, out="merged")
    arguments = {
        "merge": tiny.flags(bert),
        "finetune": f"--base {bert['base']} --task mood --train {moods} --inputs text --labels mood".split(),
        "export": ["--model", "merged", "--task", "one"],
    }[command]
    result = subprocess.run(
        [*tiny.COMMAND, command, *arguments, "--out", "out"],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),
    )
    assert result.returncode == 2 and "Cannot write" in result.stderr and "Traceback" not in result.stderr
    assert not Path("out").exists()
