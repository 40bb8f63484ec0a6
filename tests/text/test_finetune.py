import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from transformers import pipeline

from lightning_merge import UserError, evaluate, finetune, load
from lightning_merge.checkpoints.opening import open_checkpoint
from lightning_merge.tasks.text.tokens import Tokens, length_limit
from tests import tiny
from tests.text.fixtures import QUICK, sentences


def test_an_expert_learns_and_is_a_plain_model(experts, glue):
    assert pipeline("text-classification", experts["sst2"])("the film is good cat")[0]["label"] == "positive"
    assert evaluate(experts["sst2"], data=glue, bootstrap=0)["mean_score"] > 80
    assert {"train/loss", "selection/accuracy", "evaluate/test/sst2/score"} <= set(
        tiny.scalars(f"{experts['sst2']}/logs")
    )


def test_the_best_checkpoint_is_kept(base, glue):
    finetune("stsb", base, "out", data=glue, lr=0.1, warmup=1.0, trainer={"max_epochs": 8})
    scores = tiny.scalars("out/logs")["selection/pearson_spearman"]
    assert scores[-1] < max(scores) - 0.01
    assert evaluate("out", data=glue, split="selection", bootstrap=0)["mean_score"] == pytest.approx(
        max(scores), abs=1e-3
    )


def test_own_table_of_large_numbers(base):
    tiny.write_csv(
        "t.csv", ["Review", "price"], [(text, 5000.5 + 900 * positive) for text, positive, _ in sentences(400, 0)]
    )
    finetune("price", base, "out", train="t.csv", inputs=["review"], labels=["price"], **QUICK)
    plain = pipeline("text-classification", "out", function_to_apply="none")
    assert plain("the film is good cat")[0]["score"] == pytest.approx(5900, abs=250)
    assert load("out").predict("price", ["the film is bad cat"]) == [pytest.approx(5000, abs=250)]


def test_a_decoder_can_be_an_expert(glue):
    finetune("sst2", tiny.save(tiny.llama(), "base"), "out", data=glue, **QUICK)
    assert evaluate("out", data=glue, bootstrap=0)["mean_score"] > 80


@pytest.mark.parametrize("step", [7, 17, 20])
def test_an_interrupted_run_ends_as_an_uninterrupted_one(base, glue, experts, step):
    options = {**QUICK, "data": glue, "checkpoint_every": 3}
    with pytest.raises(InterruptedError):
        finetune(
            "sst2", base, "out", **{**options, "trainer": {**QUICK["trainer"], "callbacks": [tiny.Interrupt(step)]}}
        )
    with pytest.raises(UserError, match="unfinished run with other settings"):
        finetune("sst2", base, "out", **{**options, "lr": 1.0})
    finetune("sst2", base, "out", **options)
    tiny.assert_same_weights("out", experts["sst2"])


def test_a_killed_run_on_two_ranks_continues(base, glue):
    arguments = [
        "finetune",
        "--task",
        "sst2",
        "--base",
        base,
        "--data",
        glue,
        "--out",
        "out",
        "--lr",
        "5e-3",
        "--batch_size",
        "7",
    ]
    arguments += [
        "--checkpoint_every",
        "5",
        "--trainer.devices",
        "2",
        "--trainer.accelerator",
        "cpu",
        "--trainer.max_epochs",
        "4",
    ]
    with subprocess.Popen([*tiny.COMMAND, *arguments], start_new_session=True, stderr=subprocess.DEVNULL) as process:
        while not Path(".out.partial/last.ckpt").exists():
            assert process.poll() is None
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGKILL)
    assert not Path("out").exists()
    assert "Continuing from" in tiny.run(*arguments).stderr
    recorded = tiny.read_json("out/task.json")["training"]["selection_score"]
    assert (
        evaluate("out", data=glue, split="selection", bootstrap=0)["mean_score"] == pytest.approx(recorded)
        and recorded > 80
    )


def test_a_lightning_checkpoint_is_an_expert(base, glue):
    finetune("sst2", base, "out", data=glue, trainer={"max_steps": 3, "callbacks": [ModelCheckpoint("kept", "last")]})
    checkpoint = open_checkpoint("kept/last.ckpt")
    assert (checkpoint.digest(), checkpoint.task["name"]) == (open_checkpoint("out").digest(), "sst2")


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("colla", {}, "Did you mean 'cola'"),
        ("rte", {}, "has no train file"),
        ("cola", {"labels": ["y"]}, "need --train"),
        ("cola", {"dropout": 0.1}, "does not apply to text"),
        ("cola", {"max_length": 999}, "this model's 32"),
        ("cola", {"batch_size": 0}, "above zero"),
        ("cola", {"trainer": {"max_epoch": 1}}, "Did you mean 'max_epochs'"),
    ],
)
def test_mistakes_stop_before_training(base, glue, task, options, message):
    with pytest.raises(UserError, match=message):
        finetune(task, base, "out", data=glue, **options)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("side", ["left", "right"])
def test_batches_equal_the_tokenizers(side):
    tokenizer = tiny.tokenizer()
    tokenizer.padding_side = side
    pairs = [(text, text[::2]) for text, _, _ in sentences(9, 1)]
    tokens = Tokens.encode(tokenizer, pairs, 14)
    expected = tokenizer(
        *map(list, zip(*pairs, strict=True)), padding=True, truncation=True, max_length=14, return_tensors="pt"
    )
    torch.testing.assert_close(tokens.batch(range(9)), dict(expected))
    assert 0 < tokens.truncated == sum(len(tokenizer(*pair)["input_ids"]) > 14 for pair in pairs)


def test_bucketing_uses_each_row_once_and_little_padding():
    tokens = Tokens.encode(tiny.tokenizer(), [(text,) for text, _, _ in sentences(1000, 1)], 32)
    batches = tokens.training_batches(8, [0, 0])
    assert sorted(index for batch in batches for index in batch) == list(range(1000))
    assert sum(len(batch) * tokens.sizes[batch].max() for batch in batches) < 1.05 * tokens.sizes.sum()
    assert batches != tokens.training_batches(8, [0, 1])


def test_robertas_limit_leaves_out_its_reserved_positions():
    assert length_limit(tiny.tokenizer(), tiny.build("roberta", **tiny.SIZES, max_position_embeddings=34)) == 32


@pytest.mark.gpu
def test_training_on_a_gpu_uses_mixed_precision(base, glue):
    finetune("sst2", base, "out", data=glue, **{**QUICK, "trainer": {"max_epochs": 4}})
    assert evaluate("out", data=glue, bootstrap=0)["mean_score"] > 80


def test_each_tasks_head_starts_elsewhere(base, glue):
    def head(task, out, **options):
        expert = finetune(task, base, out, data=glue, lr=1e-9, trainer={"max_steps": 1}, **options)
        return tiny.weights(expert)["classifier.weight"].flatten()

    assert abs(torch.cosine_similarity(head("sst2", "a"), head("cola", "b"), dim=0)) < 0.6
    torch.testing.assert_close(head("sst2", "c", head_seed=3), head("cola", "d", head_seed=3))
