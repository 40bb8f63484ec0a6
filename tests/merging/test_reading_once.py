"""The layout cache, and inputs that are checked while they are merged."""

import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from lightning_merge import UserError, merge
from lightning_merge.checkpoints.opening import open_checkpoint
from lightning_merge.checkpoints.tensor_files import SafetensorsFile
from lightning_merge.errors import InputWarning
from lightning_merge.merging import layout_cache
from lightning_merge.storage import cache_folder
from tests import tiny
from tests.merging.test_lora import adapter
from tests.merging.test_resuming import stop_after


@pytest.fixture
def inputs(bert, monkeypatch, tmp_path):
    """Copies that a test may change, with a cache of their own."""
    monkeypatch.setenv("LIGHTNING_MERGE_CACHE", str(tmp_path / "cache"))
    experts = {name: shutil.copytree(bert["experts"][name], name) for name in ("two", "three")}
    return {"base": shutil.copytree(bert["base"], "base"), "experts": experts, "method": "task_arithmetic"}


def contents(folder):
    timed = ("merge.json", ".lightning_merge.json")
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and "logs" not in path.parts)
    return {
        path.relative_to(folder): path.read_bytes() for path in paths if path.name not in timed and path.name[0] != "."
    }


def test_a_second_merge_gives_the_same_without_transformers(inputs):
    tiny.edit_json("two/config.json", layer_norm_eps=0.1)
    with pytest.warns(InputWarning, match="layer_norm_eps is 0.1"):
        merge(**inputs, out="cold", own_poolers=True)
    program = "import sys; from lightning_merge.cli import main; main(); assert 'transformers' not in sys.modules"
    options = ["--out", "warm", "--method", "task_arithmetic", "--own_poolers", "--accelerator", "cpu"]
    printed = tiny.run("merge", *tiny.flags(inputs), *options, command=[sys.executable, "-c", program]).stderr
    assert "layer_norm_eps is 0.1" in printed and "can be aligned" in printed
    assert contents("warm") == contents("cold")
    assert tiny.read_json("warm/merge.json")["experts"] == tiny.read_json("cold/merge.json")["experts"]


CHANGES = {
    "weights": lambda: tiny.rewrite("two", lambda state: {key: value * 1.01 for key, value in state.items()}),
    "a config": lambda: tiny.edit_json("two/config.json", id2label={"0": "no", "1": "yes"}),
    "a tokenizer": lambda: tiny.edit_json("base/tokenizer_config.json", model_max_length=9),
    "a new side file": lambda: Path("two/LICENSE").write_text("MIT"),
    "a dtype": lambda: tiny.rewrite("base", lambda state: {key: value.half() for key, value in state.items()}),
    "a damaged entry": lambda: [
        path.write_bytes(path.read_bytes().replace(b"bert", b"tree")) for path in cache_folder("layouts").iterdir()
    ],
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_change_is_missed(inputs, change, monkeypatch):
    merge(**inputs, out="first")
    CHANGES[change]()
    with monkeypatch.context() as patch:
        if change == "weights":
            patch.delattr(layout_cache, "interpret")  # new weights need no new layout
        merge(**inputs, out="second")
    shutil.rmtree(cache_folder("layouts"))
    merge(**inputs, out="afresh")
    assert contents("second") == contents("afresh")


def test_what_depends_on_values_or_code_is_not_cached(inputs):
    grown = tiny.expert("base", "", 1)
    grown.resize_token_embeddings(len(tiny.TOKENS) + 1, mean_resizing=False)
    merge("base", [tiny.save(grown, "grown", ["new"])], "a")
    merge("base", [adapter("base", "low", 1, "")], "b")
    base = tiny.save(tiny.llama(tie_word_embeddings=True), "llama")
    twice = tiny.save(tiny.expert(base, "CausalLM", 1), "twice")
    tiny.rewrite(twice, lambda state: state | {"lm_head.weight": state["model.embed_tokens.weight"].clone()})
    merge(base, [twice], "c")
    assert not list(cache_folder("layouts").glob("*"))


def test_the_cache_is_bounded_and_may_be_unwritable(inputs, monkeypatch):
    monkeypatch.setattr(layout_cache, "_MOST_ENTRIES", 2)
    for dtype in ("float32", "float16", "bfloat16"):
        merge(**inputs, out=dtype, dtype=dtype)
    assert len(list(cache_folder("layouts").iterdir())) == 2
    monkeypatch.setenv("LIGHTNING_MERGE_CACHE", "base/config.json")
    assert contents(merge(**inputs, out="out", dtype="float16")) == contents("float16")


@pytest.mark.parametrize("block_values", [100, 10**6])
def test_an_elementwise_merge_reads_each_input_once_and_records_its_hash(inputs, block_values, monkeypatch):
    read, values, key = SafetensorsFile.read, Counter(), "embeddings.word_embeddings.weight"

    def count(self, name, rows):
        tensor = read(self, name, rows)
        values[self.path.parent.name] += tensor.numel() * name.endswith(key)
        return tensor

    monkeypatch.setattr("lightning_merge.merging.schedule.BLOCK_VALUES", block_values)
    with monkeypatch.context() as patch:
        patch.setattr(SafetensorsFile, "read", count)
        record = tiny.read_json(merge(**inputs, out="out") / "merge.json")
    size = tiny.weights("base")[key].numel()
    assert all(size <= values[name] < 1.2 * size for name in ("base", "two", "three"))
    for name, entry in {"base": record["base"], **record["experts"]}.items():
        assert entry["hash"] == open_checkpoint(name).digest()


def test_changed_inputs_are_never_mixed_into_an_elementwise_merge(inputs, capsys):
    stop_after(5, inputs).abandon()
    merge(**inputs, out="out")
    assert "Continuing: 5 of" in capsys.readouterr().err
    assert tiny.read_json("out/merge.json")["base"]["hash"] == open_checkpoint("base").digest()
    stop_after(5, inputs, overwrite=True).abandon()
    shutil.rmtree("out")
    CHANGES["weights"]()
    with pytest.raises(UserError, match="unfinished run with other inputs"):
        merge(**inputs, out="out")
    tiny.assert_same_weights(merge(**inputs, out="out", overwrite=True), merge(**inputs, out="whole"))


@pytest.mark.parametrize("key", [f"bert.{tiny.QUERY}", "classifier.bias"])
def test_an_elementwise_merge_refuses_nan(inputs, key):
    tiny.rewrite("two", lambda state: state | {key: torch.full_like(state[key], torch.nan)})
    with pytest.raises(UserError, match=f"Expert 'two' .* has NaN or infinity in {key}"):
        merge(**inputs, out="out")
    assert not Path("out").exists()
