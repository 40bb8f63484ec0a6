from pathlib import Path

import pytest
import torch
from pytorch_lightning import Trainer

from lightning_merge import InputWarning, MergeModule, UserError, merge
from tests import tiny
from tests.methods import oracles
from tests.methods.helpers import relative_error, tolerance

BIAS = "encoder.layer.0.output.dense.bias"


def vectors(bert, key):
    return (
        torch.stack([tiny.weights(path)[f"bert.{key}"] for path in bert["experts"].values()])
        - tiny.weights(bert["base"])[key]
    )


def merged_vector(bert, key):
    return tiny.weights("out")[key] - tiny.weights(bert["base"])[key]


@pytest.mark.parametrize(("others", "share"), [("base", 0), ("mean", 1 / 3), ("sum", 1)])
def test_matrix_methods_merge_linear_weights_and_others_get_the_rest(bert, others, share):
    merge(**bert, out="out", others=others, exclude=[r"layer\.1\."])
    assert relative_error(merged_vector(bert, tiny.QUERY), oracles.two_sided(vectors(bert, tiny.QUERY))) < tolerance(
        "two_sided"
    )
    for key in (BIAS, "embeddings.word_embeddings.weight", "embeddings.LayerNorm.weight", tiny.QUERY.replace("0", "1")):
        torch.testing.assert_close(merged_vector(bert, key), share * vectors(bert, key).sum(0), rtol=0, atol=3e-7)


def test_elementwise_methods_merge_everything_but_heads(bert):
    merge(**bert, out="out", method="ties")
    keys = list(tiny.weights("out"))
    expected = oracles.ties(torch.cat([vectors(bert, key).flatten(1) for key in keys], dim=1))
    assert relative_error(torch.cat([merged_vector(bert, key).flatten() for key in keys]), expected) < 1e-4


def test_logs_record_and_card(bert):
    merge(**bert, out="out", method={"name": "wudi", "steps": 30})
    record, logged = tiny.read_json("out/merge.json"), tiny.scalars("out/logs")
    assert record["format_version"] == 1
    assert record["config"]["method"] == {
        "name": "wudi",
        "steps": 30,
        "lr": 2e-5,
        "l1": 0,
        "products": "float32",
        "weights": None,
    }
    assert len({entry["hash"] for entry in (record["base"], *record["experts"].values())}) == 4
    loss = logged[f"loss/{tiny.QUERY}"]
    assert len(loss) == 4 and loss == sorted(loss, reverse=True)
    own, every = vectors(bert, tiny.QUERY)[0], vectors(bert, tiny.QUERY)
    for stage, merged in (("before", every.sum(0)), ("after", merged_vector(bert, tiny.QUERY))):
        expected = float(oracles.constraint(merged, own) / oracles.constraint(0, own))
        assert len(logged[f"interference/one/{stage}"]) == 13
        assert logged[f"interference/one/{stage}"][0] == pytest.approx(expected, rel=1e-3)
    card = Path("out/README.md").read_text()
    assert "| three | three |" in card and bert["base"] not in card


def test_dtype_and_shards(bert):
    merge(**bert, out="whole")
    merge(**bert, out="out", dtype="float16", max_shard_size="4KB")
    assert len(list(Path("out").glob("model-*.safetensors"))) > 2
    assert tiny.load_cleanly("out").dtype == torch.float16
    torch.testing.assert_close(tiny.weights("out"), {key: value.half() for key, value in tiny.weights("whole").items()})


def test_overflow_is_an_error(bert):
    with pytest.raises(UserError, match=r"not finite in torch\.float16"):
        merge(**bert, out="out", method={"name": "task_arithmetic", "scale": 1e9}, dtype="float16")
    assert not Path("out").exists()


def test_exclude_is_checked(bert):
    with pytest.raises(UserError, match="not a regular expression"):
        merge(**bert, out="out", exclude=["*.bias"])
    with pytest.raises(UserError, match="Nothing is left"):
        merge(**bert, out="out", exclude=["."])
    with pytest.warns(InputWarning, match="matches no tensor"):
        merge(**bert, out="out", exclude=["embedings"])


def test_dry_run_prints_the_plan_and_writes_nothing(bert, capsys):
    merge(**bert, out="out", dry_run=True, devices=2, accelerator="cpu")
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("two_sided", "40 × 16", "Ranks: 2", "Estimated time", "Estimated memory"))
    assert not list(Path().iterdir())


def test_a_trainer_that_skips_tensors_cannot_publish(bert):
    with pytest.raises(RuntimeError, match="were not merged"):
        Trainer(accelerator="cpu", logger=False, limit_predict_batches=3).predict(MergeModule(**bert, out="out"))
    assert not Path("out").exists()


def test_more_ranks_than_tensors():
    base = tiny.save(tiny.llama("", num_hidden_layers=0), "base")
    inputs = {
        "base": base,
        "experts": {f"e{seed}": tiny.save(tiny.expert(base, "", seed), f"e{seed}") for seed in (1, 2)},
    }
    merge(**inputs, out="one", method="ties")
    tiny.run("merge", *tiny.flags(inputs), "--out", "three", "--method", "ties", "--devices", 3, "--accelerator", "cpu")
    assert len(tiny.weights("one")) == 2
    assert tiny.read_json("three/merge.json")["diagnostics"]["ranks"] == 3
    tiny.assert_same_weights("one", "three")
