"""Hub ids, from a cache and with the client offline."""

import shutil
from pathlib import Path

import pytest

from lightning_merge import merge
from tests import tiny

COMMIT = "0" * 40


@pytest.fixture
def cached(monkeypatch, tmp_path):
    """The folder of someone/model's snapshot."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub/models--someone--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    return repository / "snapshots" / COMMIT


@pytest.mark.parametrize("subfolder", ["", "/runs/best"])
@pytest.mark.parametrize("is_complete", [True, False])
def test_a_cached_model_opens_offline(bert, cached, subfolder, is_complete, monkeypatch):
    shutil.copytree(bert["experts"]["one"], f"{cached}{subfolder}")
    if not is_complete:

        def refuse(*_, **__):
            raise OSError("The cached snapshot lacks trainer_state.json")

        monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    merge(bert["base"], {"one": f"someone/model{subfolder}"}, "out")
    merge(bert["base"], {"one": bert["experts"]["one"]}, "expected")
    tiny.assert_same_weights("out", "expected")
    entry = tiny.read_json("out/merge.json")["experts"]["one"]
    assert (entry["source"], entry["revision"]) == (f"someone/model{subfolder}", COMMIT)
    assert "- someone/model\n" in Path("out/README.md").read_text()


@pytest.mark.hub
def test_a_sentence_transformer_comes_with_its_modules():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    merge(name, [f"same={name}"], "out")
    assert tiny.read_json("out/1_Pooling/config.json")["pooling_mode_mean_tokens"]
