"""Starting and ending several ranks."""

import sys
from pathlib import Path

import pytest

from lightning_merge import UserError, finetune, merge
from tests import tiny

TWO = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2"}


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"SLURM_NTASKS": "1"}, "has 1 task, and the command needs 2.*--ntasks-per-node=2"),
        (TWO, "Put srun before"),
        ({"SLURM_NTASKS": "4"}, "--ntasks=4.*--ntasks-per-node"),
    ],
)
def test_a_slurm_job_that_does_not_fit_says_what_to_change(bert, job, message, monkeypatch):
    for name, value in {
        "SLURM_JOB_NAME": "merge",
        "SLURM_PROCID": "0",
        "SLURM_LOCALID": "0",
        "SLURM_NODEID": "0",
        **job,
    }.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=message):
        merge(**bert, out="out", devices=2, accelerator="cpu")


def test_the_process_group_is_destroyed_before_the_interpreter_ends(bert):
    Path("script.py").write_text(f"""
import atexit, os, torch
atexit.register(lambda: os.write(1, b"group alive: %r" % torch.distributed.is_initialized()))
from lightning_merge import merge
merge(**{bert!r}, out="out", devices=2, accelerator="cpu")
""")
    printed = tiny.run("script.py", command=[sys.executable]).stdout
    assert "group alive: False" in printed and "True" not in printed


def test_a_rank_that_starts_early_ignores_another_runs_checkpoint(bert, monkeypatch):
    """Under torchrun, rank one looks for a checkpoint before rank zero has cleared the folder."""
    tiny.write_csv("t.csv", ["text", "y"], [(f"{a} {b}", len(a) % 2) for a in tiny.WORDS for b in tiny.WORDS])
    options = {"train": "t.csv", "inputs": ["text"], "labels": ["y"], "checkpoint_every": 1}
    interrupted = {"callbacks": [tiny.Interrupt(2)], "accelerator": "cpu"}
    with pytest.raises(InterruptedError):
        finetune("t", bert["base"], "out", **options, trainer=interrupted)
    resumed_from = []

    def fit(trainer, module, ckpt_path, **_):
        resumed_from.append(ckpt_path)
        raise InterruptedError

    monkeypatch.setattr("pytorch_lightning.Trainer.is_global_zero", False)
    monkeypatch.setattr("pytorch_lightning.Trainer.fit", fit)
    for lr in (None, 1e-3):
        with pytest.raises(InterruptedError):
            finetune("t", bert["base"], "out", **options, lr=lr, trainer=interrupted, overwrite=True)
    assert [path and path.name for path in resumed_from] == ["last.ckpt", None]
