import sys
from pathlib import Path

import pytest
import yaml

from lightning_merge import UserError
from lightning_merge.cli import COMMANDS, main, parse
from lightning_merge.methods import METHODS
from tests import tiny

REQUIRED = ["--base", "b", "--experts", "e", "--out", "o"]


def test_help_loads_no_heavy_library():
    script = f"""
import sys
from lightning_merge.cli import main
main(["--help"])
for command in {list(COMMANDS)!r}:
    main([command, "--help"])
heavy = {{"torch", "transformers", "torch_geometric", "rdkit", "ogb", "matplotlib", "pandas"}} & set(sys.modules)
assert not heavy, heavy
"""
    printed = tiny.run("-c", script, command=[sys.executable]).stdout
    assert all(entry.summary in printed for entry in METHODS.values())


def test_the_command_line_wins_over_the_config():
    Path("c.yaml").write_bytes(
        b"\xef\xbb\xbfbase: b\r\nexperts: {x: y}\r\nout: 2024\r\nexclude: bias\r\nmethod: {name: wudi, lr: 0.1}\r\n"
    )
    options = parse("merge", ["--method.steps=5", "--config", "c.yaml", "--devices", "2", "--dry-run"])
    assert options["method"] == {"name": "wudi", "lr": 0.1, "steps": 5}
    assert [options[key] for key in ("experts", "exclude", "devices", "dry_run", "out")] == [
        {"x": "y"},
        ["bias"],
        2,
        True,
        "2024",
    ]
    options = parse(
        "merge", ["--config", "c.yaml", "--method", "ties", "--experts", "a=1", "b=2", "--exclude", "[0-9]", "no"]
    )
    assert (options["method"], options["experts"], options["exclude"]) == (
        {"name": "ties"},
        ["a=1", "b=2"],
        ["[0-9]", "no"],
    )


def test_a_printed_config_runs(bert, capsys):
    main(["merge", *tiny.flags(bert), "--out", "out", "--method", "wudi", "--method.steps", "3", "--print_config"])
    printed = capsys.readouterr().out
    assert yaml.safe_load(printed)["method"]["lr"] == 2e-5
    Path("c.yaml").write_text(printed)
    main(["merge", "--config", "c.yaml"])
    assert tiny.read_json("out/merge.json")["config"]["method"]["steps"] == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["merg"], "Did you mean 'merge'"),
        (["merge", *REQUIRED, "--exlude", "x"], "Did you mean '--exclude'"),
        (["merge", *REQUIRED, "--method.rigde", "1"], "Did you mean 'ridge'"),
        (["merge", *REQUIRED, "--others", "median"], "others"),
        (["merge", *REQUIRED, "--accelerator", "abacus"], "abacus"),
        (["merge", *REQUIRED, "--max_memory", "lots"], "not a size"),
        (["merge", "--config", "typo.yaml"], "Did you mean 'method'"),
        (["merge", "--config", "broken.yaml"], "not valid YAML"),
        (["merge", "--config", "absent.yaml"], "no such file"),
        (["merge", "--base", "b"], "needs --experts"),
        (["merge", "--base"], "needs a value"),
        (["export", "--model", ".", "--out", "o"], "has no merge.json"),
    ],
)
def test_a_mistake_exits_2_with_one_message(arguments, message, capsys):
    Path("typo.yaml").write_text("metod: wudi")
    Path("broken.yaml").write_text("a: [")
    with pytest.raises(SystemExit) as exit_status:
        main(arguments)
    assert exit_status.value.code == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("config", sorted((tiny.ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_shipped_configs_parse(config):
    """A config's first line is the command that runs it."""
    _, command, *arguments = config.read_text().splitlines()[0].removeprefix("# ").split()
    Path("configs").symlink_to(tiny.ROOT / "configs")
    assert parse(command, arguments)["out"].startswith("out/")


@pytest.mark.parametrize("text", ["1.10", "010", "2024_01", "no", "2020-13-45", "2024-01-02", "1:30", "1e3"])
def test_names_and_paths_in_a_config_stay_as_typed(text):
    Path("c.yaml").write_text(
        f"base: {text}\nout: {text}\nexperts: {{{text}: {text}}}\nexclude: [{text}]\ndevices: 010"
    )
    options = parse("merge", ["--config", "c.yaml"])
    assert [options[key] for key in ("base", "out", "experts", "exclude", "devices")] == [
        text,
        text,
        {text: text},
        [text],
        10,
    ]
    Path("s.yaml").write_text(
        f"base: b\nout: o\nrows: [wudi]\nexperts: {{a: {{train: {text}, labels: [{text}], lr: 0.10}}}}"
    )
    options = parse("study", ["--config", "s.yaml", "--finetune.test", text])
    assert options["experts"]["a"] == {"train": text, "labels": [text], "lr": 0.1} and options["finetune"] == {
        "test": text
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)),
            "over 100,000 values",
        ),
        ("a: &a [*a]", "holds itself"),
        ("a: " + "[" * 5000, "nested too deeply"),
    ],
    ids=["aliases", "cycle", "depth"],
)
def test_a_config_past_the_limits_is_refused(text, message):
    Path("c.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        parse("merge", ["--config", "c.yaml"])
