"""Kills, full disks, rival runs and memory budgets."""

import errno
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch

from lightning_merge import UserError, merge
from lightning_merge.checkpoints.writer import WeightWriter
from lightning_merge.merging import schedule
from lightning_merge.merging.plan import Job, Treatment
from lightning_merge.merging.run import MergeRun
from lightning_merge.merging.worker import Worker
from lightning_merge.methods import build_method
from lightning_merge.methods.wudi import Wudi
from lightning_merge.specs import Role, TensorSpec
from lightning_merge.training.ranks import Ranks
from tests import tiny

CPU = torch.device("cpu")


def finished():
    return sum(len(path.read_bytes().splitlines()) for path in Path().glob(".out.partial/work-*/*.jsonl"))


def stop_after(steps, inputs, **options):
    run = MergeRun(**inputs, out="out", **options)
    run.start(Ranks(), CPU)
    for step in range(steps):
        run.step(step)
    return run


@pytest.mark.parametrize("method", ["wudi_direct", "emr"])
def test_a_rerun_redoes_only_what_is_missing_or_damaged(bert, capsys, method):
    merge(**bert, out="whole", method=method)
    stop_after(10, bert, method=method).abandon()
    (journal,) = Path().glob(".out.partial/work-*/*.jsonl")
    journal.write_bytes(journal.read_bytes()[:-9])  # killed in mid-line
    model = journal.parent / "model" / "model.safetensors"
    written = tiny.weights("whole")["encoder.layer.0.output.dense.weight"].numpy().tobytes()
    assert written in model.read_bytes()
    model.write_bytes(model.read_bytes().replace(written, bytes(len(written))))  # lost in a power cut
    merge(**bert, out="out", method=method)
    assert "Continuing: 8 of 39" in capsys.readouterr().err
    tiny.assert_same_weights("out", "whole")
    assert tiny.scalars("out/logs") == tiny.scalars("whole/logs")
    assert sorted(path.name for path in Path().iterdir()) == ["out", "whole"]


def test_changed_inputs_or_settings_are_never_mixed(bert):
    inputs = {
        "base": bert["base"],
        "experts": {"a": shutil.copytree(bert["experts"]["one"], "a"), "b": bert["experts"]["two"]},
    }
    stop_after(5, inputs).abandon()
    with pytest.raises(UserError, match="unfinished run with other settings"):
        merge(**inputs, out="out", method={"ridge": 1})
    tiny.rewrite("a", lambda state: {key: value * 1.001 for key, value in state.items()})
    with pytest.raises(UserError, match="unfinished run with other inputs"):
        merge(**inputs, out="out")
    merge(**inputs, out="out", overwrite=True)
    merge(**inputs, out="whole")
    tiny.assert_same_weights("out", "whole")


def test_a_second_run_is_refused_and_an_orphan_cannot_write(bert):
    first = stop_after(3, bert)
    with pytest.raises(UserError, match="Another run is writing"):
        merge(**bert, out="out")
    first.abandon()  # as if rank zero had died, and this rank lived on
    second = stop_after(39, bert, method="average", overwrite=True)
    first.step(3)
    with pytest.raises(UserError, match="Cannot write"):
        first.finish()
    second.finish()
    merge(**bert, out="whole", method="average")
    tiny.assert_same_weights("out", "whole")


def test_a_full_disk_keeps_the_work_so_far(bert, monkeypatch, capsys):
    write = WeightWriter.write

    def write_until_full(self, key, blocks):
        if finished() == 7:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(self, key, blocks)

    with monkeypatch.context() as patch:
        patch.setattr(WeightWriter, "write", write_until_full)
        with pytest.raises(UserError, match="No space left"):
            merge(**bert, out="out")
        patch.setattr(shutil, "disk_usage", lambda path: psutil.disk_usage(path)._replace(free=10))
        with pytest.raises(UserError, match="Free some space"):
            merge(**bert, out="out")
    merge(**bert, out="out")
    assert "Continuing: 7 of" in capsys.readouterr().err


@dataclass
class Slow(Wudi):
    def solver(self, tasks):
        time.sleep(float(os.environ.get("PAUSE", 0)))
        return super().solver(tasks)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_dead_rank_ends_the_run_and_one_device_finishes_it(bert, victim):
    method = f"{__name__}.Slow"
    command = [
        *tiny.COMMAND,
        "merge",
        *tiny.flags(bert),
        "--out",
        "out",
        "--method",
        method,
        "--devices",
        "2",
        "--accelerator",
        "cpu",
    ]
    environment = {**os.environ, "PYTHONPATH": str(tiny.ROOT), "PAUSE": "0.3"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        while finished() < 2:
            assert process.poll() is None
            time.sleep(0.02)
        ranks = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
        ranks[victim].send_signal(signal.SIGKILL)
        _, printed = process.communicate(timeout=120)  # until every rank has let go of the pipe
    assert "run the same command again" in printed and "Traceback" not in printed
    assert not Path("out").exists()
    merge(**bert, out="out", method=method)
    merge(**bert, out="whole", method="wudi")
    tiny.assert_same_weights("out", "whole", atol=1e-7)


def test_two_nodes_under_torchrun(bert):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--nproc_per_node=1",
        "--master_addr=127.0.0.1",
        f"--master_port={port}",
    ]
    arguments = [
        "-m",
        "lightning_merge",
        "merge",
        *tiny.flags(bert),
        "--out",
        "out",
        "--num_nodes",
        "2",
        "--accelerator",
        "cpu",
    ]
    with subprocess.Popen([*launch, "--node_rank=1", *arguments]) as other:
        try:
            tiny.run("--node_rank=0", *arguments, command=launch)
            assert other.wait(60) == 0
        finally:
            other.terminate()
    merge(**bert, out="whole")
    assert tiny.read_json("out/merge.json")["diagnostics"]["ranks"] == 2
    tiny.assert_same_weights("out", "whole", atol=1e-7)


@pytest.mark.parametrize("method", ["wudi_direct", "ties"])
def test_a_memory_budget_blocks_rows_and_keeps_the_result(method):
    base = tiny.save(tiny.bert(intermediate_size=600), "base")
    inputs = {
        "base": base,
        "experts": [tiny.save(tiny.expert(base, "", seed), f"e{seed}") for seed in (1, 2)],
        "method": method,
    }
    merge(**inputs, out="whole")
    with pytest.raises(UserError, match=r"--max_memory is 700 MB, but .* needs"):
        merge(**inputs, out="out", max_memory=schedule.PROCESS_BYTES + 1000)
    options = {"exclude": [r"\d\.output\.dense"], "max_memory": schedule.PROCESS_BYTES + 100_000}
    assert any(work.block_rows < work.job.shape[0] for work in MergeRun(**inputs, out="out", **options).work)
    merge(**inputs, out="out", **options)
    merge(**inputs, out="whole", exclude=options["exclude"], overwrite=True)
    tiny.assert_same_weights("out", "whole", atol=1e-7)


def test_batches_of_one_shape_give_the_same_model(bert):
    """What a GPU does, on the CPU."""
    run = stop_after(0, bert, method="wudi")
    run._batches = schedule.batch_by_shape(run.work, 4, None)
    assert sorted(map(len, run._batches))[-4:] == [2, 2, 4, 4]
    for step in range(len(run._batches)):
        run.step(step)
    run.finish()
    merge(**bert, out="whole", method="wudi")
    tiny.assert_same_weights("out", "whole", atol=1e-7)


def test_the_next_tensor_is_prefetched(bert, monkeypatch):
    asked = []
    monkeypatch.setattr(Worker, "prefetch", lambda self, batch: asked.append(batch))
    run = stop_after(2, bert)
    run.abandon()
    assert asked == run._batches[1:3]


@pytest.mark.parametrize("name", ["wudi", "wudi_direct"])
def test_roberta_base_balances_over_eight_ranks(name):
    shapes = [(768, 768)] * 48 + [(3072, 768), (768, 3072)] * 12
    jobs = [Job("", TensorSpec("", shape, torch.float32, Role.LINEAR), Treatment.METHOD, shape) for shape in shapes]
    shards = schedule.assign([schedule.estimate_work(job, build_method(name), 5, None) for job in jobs], 8)
    assert sum(map(len, shards)) == 72 and schedule.imbalance(shards) < 0.1


@pytest.mark.gpu
def test_a_gpu_merges_as_the_cpu_does(bert):
    for accelerator in ("cpu", "cuda"):
        merge(**bert, out=accelerator, method="wudi", accelerator=accelerator)
    tiny.assert_same_weights("cpu", "cuda", atol=1e-6)
