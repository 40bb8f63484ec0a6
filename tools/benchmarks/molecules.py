"""Message passing, TWD and the router, on Tox21 batches. Needs $LIGHTNING_MERGE_DATA, or downloads Tox21."""

import os
import random
import tempfile
from functools import cache, partial
from pathlib import Path

import torch

from benchmarks.measure import LIGHTNING_MERGE, command_cost, seconds
from lightning_merge.models.adapters import Adapter, AdapterMixture, Router
from lightning_merge.models.gnn import Encoder, Predictor
from lightning_merge.models.twd import ITERATIONS, twd
from lightning_merge.reporting import format_bytes, print_table
from lightning_merge.storage import read_json
from lightning_merge.tasks.catalog import BUILT_IN, data_root, load_splits
from lightning_merge.tasks.molecules.examples import Molecules
from tests.molecules import reference

BATCHES = 10


@cache
def tox21(batch_size: int) -> tuple[list, list]:
    """The same batches, as ours and as PyG's."""
    root = data_root(None)
    smiles = [each for (each,) in load_splits(BUILT_IN["tox21"].task(root), root, ["train"])["train"].inputs]
    molecules = Molecules.encode(smiles, cache=True)
    batches = molecules.training_batches(batch_size, [0])[:BATCHES]
    return [molecules.batch(each) for each in batches], [
        reference.pyg_batch([smiles[i] for i in each]) for each in batches
    ]


def per_batch(work, batches: list) -> float:
    return 1000 * seconds(lambda: [work(batch) for batch in batches]) / len(batches)


def training_step(forward, optimizer: torch.optim.Optimizer, batch) -> None:
    optimizer.zero_grad()
    forward(batch).square().mean().backward()
    optimizer.step()


def training() -> None:
    rows = []
    for conv in ("gcn", "gin"):
        ours, theirs = Predictor(12, conv, dropout=0.5), reference.Network(12, conv, dropout=0.5)
        forwards = lambda graphs, ours=ours: ours.head(ours.pooled(graphs)), theirs
        times = [
            per_batch(partial(training_step, forward, torch.optim.Adam(model.parameters(), fused=True)), batches)
            for forward, model, batches in zip(forwards, (ours, theirs), tox21(32), strict=True)
        ]
        rows.append((conv, f"{times[1]:.1f}", f"{times[0]:.1f}", f"{times[1] / times[0]:.1f}"))
    print_table("A training step on 32 molecules, in ms", ["network", "MessagePassing", "ours", "times as fast"], rows)


def transport() -> None:
    ours, theirs = tox21(32)
    states = [[torch.randn(len(graphs.atoms), 300, requires_grad=side == 0) for side in (0, 1)] for graphs in ours]
    solvers = {
        "edge list": lambda n: twd(states[n][:1], states[n][1:], ours[n]),
        "dense, log domain": lambda n: reference.dense_log_twd(*states[n], theirs[n], ITERATIONS),
        "dense, scaling": lambda n: reference.dense_twd(*states[n], theirs[n], ITERATIONS),
        "dense, scaling, plan held fixed": lambda n: reference.dense_twd(
            *states[n], theirs[n], ITERATIONS, through_plan=False
        ),
    }
    times = {
        name: per_batch(lambda n, solve=solve: solve(n).sum().backward(), range(BATCHES))
        for name, solve in solvers.items()
    }
    print_table(
        f"TWD of 32 molecules, forward and backward, {ITERATIONS} iterations",
        ["Sinkhorn", "ms", "times the edge list's"],
        [(name, f"{time:.2f}", f"{time / times['edge list']:.1f}") for name, time in times.items()],
    )


@torch.inference_mode()
def routing() -> None:
    rows = []
    batches, _ = tox21(64)
    for conv in ("gcn", "gin"):
        encoder, adapters = Encoder(conv).eval(), [Adapter(5, 300, 5).eval() for _ in range(8)]
        expert = per_batch(encoder.pooled, batches)
        for name, router in (("own adapter", Router(enabled=False)), ("routed", Router())):
            time = per_batch(partial(AdapterMixture(adapters, router), encoder, task=0), batches)
            rows.append((conv, name, f"{time:.1f}", f"{time / expert:.2f}"))
    print_table("Inference on 64 molecules, 8 adapters", ["network", "model", "ms", "times one expert's"], rows)


def all_kernels() -> None:
    training()
    transport()
    routing()


def prediction() -> None:
    """The whole predict command, for every task of the molecular model in $MODEL, with any router off."""
    if "MODEL" not in os.environ:
        return print("Set MODEL to a merged molecular model's folder to time predict.")
    root, model = data_root(None), os.environ["MODEL"]
    sets = (BUILT_IN[name].training_rows(BUILT_IN[name].task(root), root) for name in ("hiv", "muv"))
    smiles = [each for rows in sets for (each,) in rows.inputs]
    random.Random(0).shuffle(smiles)
    router = ["--router.enabled", "false"] if "gmerging" in read_json(Path(model) / "merge.json") else []
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for count in (10_000, 100_000):
            file = Path(scratch) / f"{count}.smi"
            file.write_text("\n".join(smiles[:count]))
            files = ["--input", file, "--output", file.with_suffix(".csv")]
            cost = command_cost([*LIGHTNING_MERGE, "predict", "--model", model, *files, *router])
            rows.append((count, f"{cost.seconds:.0f}", f"{count / cost.seconds:.0f}", format_bytes(cost.peak_bytes)))
    print_table("predict on HIV and MUV molecules", ["molecules", "seconds", "a second", "peak memory"], rows)
