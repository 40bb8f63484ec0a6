"""How often the host waits for the device, and what a merge does when the device's memory runs out."""

import threading
from contextlib import ExitStack

import pytest
import torch
from pytorch_lightning import Callback

from lightning_merge import TaskVectors, UserError, align, finetune, gmerge, load, merge, pretrain
from lightning_merge.checkpoints.writer import WeightWriter
from lightning_merge.merging.run import MergeRun
from lightning_merge.methods import build_method
from lightning_merge.training.ranks import Ranks
from tests import tiny
from tests.devices.simulated import CUDA
from tests.devices.test_commands import brief, small  # noqa: F401
from tests.methods.helpers import DATA_FREE, EXPERTS, random_vectors

# For one matrix of three experts. These methods cut each expert's spectrum or entries. Any other has 8.
MOST_READS = {"tsv": 13, "weighted_ties": 20, "breadcrumbs": 37, "breadcrumbs_ties": 38}


@pytest.mark.parametrize("name", DATA_FREE)
def test_a_solver_seldom_reads_back(simulation, name):
    """An iterative one would exceed its bound if it read in each of its 20 steps."""
    method = build_method({key: 20 if value == 2 else value for key, value in brief(name).items()})
    tasks = TaskVectors.of(random_vectors((12, 14))[: EXPERTS.get(name)].cuda())
    method.survey(lambda statistic: statistic(tasks).cpu())
    with simulation.counting():
        method.solver(tasks)(tasks)
    assert simulation.reads.total() <= MOST_READS.get(name, 8), simulation.reads


@pytest.mark.parametrize("together", [1, 16])
def test_the_default_reads_back_at_most_8_times_a_matrix_with_its_diagnostics(simulation, bert, together, monkeypatch):
    monkeypatch.setattr("lightning_merge.merging.run._GPU_BATCH", together)
    run = MergeRun(**bert, out="out", others="base", exclude=["embeddings"])
    run.start(Ranks(), CUDA)
    with ExitStack() as stack:
        stack.callback(run.abandon)
        for index, batch in enumerate(run._batches):
            with simulation.counting():
                run.step(index)
            assert simulation.reads.total() <= 8 * len(batch), simulation.reads
    assert max(map(len, run._batches)) == min(together, 9)


def test_reading_and_writing_leave_the_solving_thread(simulation, bert, monkeypatch):
    write, writers = WeightWriter.write, {}

    def note_thread(self, key, blocks):
        writers[key] = threading.current_thread()
        return write(self, key, blocks)

    monkeypatch.setattr(WeightWriter, "write", note_thread)
    merge(**bert, out="out", accelerator="cuda")
    assert len({threading.main_thread(), writers[tiny.QUERY], *simulation.threads}) == 3


@pytest.mark.parametrize(("method", "most_values"), [("two_sided", 6000), ("task_arithmetic", 500), ("emr", 500)])
def test_out_of_memory_it_takes_less_at_a_time(simulation, bert, capsys, method, most_values):
    merge(**bert, out="cpu", method=method, accelerator="cpu")
    simulation.most_values = most_values
    merge(**bert, out="cuda", method=method, accelerator="cuda")
    assert "ran out of memory" in capsys.readouterr().err
    tiny.assert_same_weights("cpu", "cuda", atol=1e-5)
    simulation.most_values = float("inf")
    torch.testing.assert_close(*(load(each)("two", tiny.IDS).logits for each in ("cpu", "cuda")), atol=1e-4, rtol=0)


def test_a_tensor_that_never_fits_is_named(simulation, bert):
    simulation.most_values = 500
    with pytest.raises(UserError, match=r"dense\.weight does not fit in the memory of cuda:0 .* --accelerator cpu"):
        merge(**bert, out="out", method="tsv", accelerator="cuda")


class CountsAStep(Callback):
    """The third, which logs nothing."""

    def __init__(self, simulation):
        self.simulation, self.mode, self.reads = simulation, ExitStack(), None

    def __deepcopy__(self, memo):  # checking the Trainer's arguments copies them
        return self

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 2:
            self.mode.enter_context(self.simulation.counting())

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index == 2:
            self.mode.close()
            self.reads = self.simulation.reads.copy()


# Each gives the most reads. transformers looks once at the attention mask in every forward pass.
TRAININGS = {
    "finetune text": lambda use, trainer: (finetune("sst2", use("base"), "out", data=use("glue"), trainer=trainer), 1),
    "finetune molecules": lambda use, trainer: (
        finetune(
            "n",
            use("gnn")["base"],
            "out",
            train=use("assays"),
            labels=["has_s", "share"],
            fingerprints=False,
            trainer=trainer,
        ),
        0,
    ),
    "pretrain": lambda use, trainer: (pretrain("out", train=use("assays"), layers=2, width=8, trainer=trainer), 0),
    "gmerge": lambda use, trainer: (gmerge(**use("gnn"), out="out", steps=4, batch_size=8, trainer=trainer), 0),
    "align": lambda use, trainer: (align(use("merged"), "out", data=use("glue"), examples=20, trainer=trainer), 4),
    "align language models": lambda use, trainer: (
        align(merge(**use("small"), out="merged"), "out", examples=10, trainer=trainer),
        3 * 3,  # for each task, its scored positions are counted too
    ),
}


@pytest.mark.parametrize("name", TRAININGS)
def test_a_training_step_seldom_reads_back(merged, gnn, simulation, request, name):
    counter = CountsAStep(simulation)
    _, most = TRAININGS[name](request.getfixturevalue, {"max_steps": 4, "callbacks": [counter]})
    assert counter.reads.total() <= most, counter.reads


def test_no_network_fetches_kernels_from_the_hub(bert):
    assert not load(bert["experts"]["two"])["two"].use_kernels
