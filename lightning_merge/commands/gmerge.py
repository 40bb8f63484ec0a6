import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_merge.errors import require
from lightning_merge.methods import MethodChoice, build_method
from lightning_merge.methods.base import MergeMethod
from lightning_merge.outputs import OutputFolder
from lightning_merge.ownership import OutputKind
from lightning_merge.reporting import note
from lightning_merge.settings import build, named_values, require_positive

if TYPE_CHECKING:
    from lightning_merge.checkpoints.checkpoint import Checkpoint


def gmerge(
    experts: list[str] | dict[str, str],
    out: str,
    base: str | None = None,
    method: MethodChoice = "task_arithmetic",
    *,
    model: str | None = None,
    data: str | None = None,
    files: list[str] | dict[str, str] | None = None,
    others: str = "mean",
    rank: int = 5,
    steps: int = 250,
    lr: float = 0.01,
    batch_size: int = 32,
    md_weight: float = 1.0,
    twd_weight: float = 1.0,
    router: dict[str, Any] | None = None,
    seed: int = 0,
    checkpoint_every: int = 100,
    trainer: dict[str, Any] | None = None,
    overwrite: bool = False,
) -> Path:
    """Merge molecular experts, and train a small routed adapter for each without labels (G-Merging).

    Args:
        experts: One NAME=PATH per expert.
        out: The folder to write. After a kill, the same command continues from its last checkpoint.
        base: The encoder that the experts were fine-tuned from.
        method: The coarse merge. Task arithmetic's scale defaults to 0.88 (GCN) or 1.6 (GIN) over the number of experts.
        model: In place of --base, a G-Merging model to add the experts to. Its encoder and adapters stay as they are.
        data: The root of the built-in tasks' files. By default $LIGHTNING_MERGE_DATA, or else a download.
        files: NAME=FILE gives a task's molecules, in place of its training split.
        others: What the tensors that the method leaves out get: base, mean or sum.
        rank: Each adapter's inner width.
        steps: Training steps for each adapter.
        lr: Adam's first learning rate, which decays to zero.
        batch_size: Molecules per task and step on each device.
        md_weight: The weight of the L1 loss between molecule embeddings. 0 turns it off.
        twd_weight: The weight of the TWD loss between atom states. 0 turns it off.
        router: enabled, temperature and top_k.
        seed: Seeds the adapters and the order of molecules.
        checkpoint_every: Steps between the checkpoints that a killed run continues from.
        trainer: Arguments of Lightning's Trainer.
        overwrite: Replace the model at --out, or an unfinished run with other settings.
    """
    from lightning_merge.checkpoints.checkpoint import files_of
    from lightning_merge.checkpoints.opening import open_checkpoint, open_experts
    from lightning_merge.checkpoints.pretrained import resolve_pretrained
    from lightning_merge.checkpoints.side_files import copy_files
    from lightning_merge.gmerging.module import GMergingModule
    from lightning_merge.gmerging.output import write_gmerged
    from lightning_merge.models.adapters import Router
    from lightning_merge.serving.molecule import load_encoder
    from lightning_merge.store.merged import MergedFolder
    from lightning_merge.tasks.catalog import data_root, unlabelled_inputs
    from lightning_merge.tasks.molecules.examples import Molecules
    from lightning_merge.training.run import TrainingRun, graph_accelerator

    require_positive(rank=rank, steps=steps, lr=lr, batch_size=batch_size, checkpoint_every=checkpoint_every)
    require((base is None) != (model is None), "Give --base for a new model, or --model to add experts to one.")
    earlier = MergedFolder(model) if model else None
    require(earlier is None or "gmerging" in earlier.record, f"--model {model} has no adapters. Start from --base.")
    origin: Any = earlier.backbone if earlier else open_checkpoint(resolve_pretrained(str(base), data))
    require(origin.modality == "molecule", f"{origin} is not a molecular GNN. For text, use merge.")
    opened: dict[str, Any] = open_experts(experts, origin)
    origin.layout(opened)
    for name, expert in opened.items():
        require("head.weight" in expert.specs, f"Expert '{name}' ({expert}) has no head. Give the fine-tuned model.")
        taken = [task.casefold() for task in earlier.tasks] if earlier else []
        require(
            name.casefold() not in taken,
            f"{model} already has a task '{name}'. Name the new one apart, as in new={expert}.",
        )
    routing = build(Router, {**(earlier.record["gmerging"]["router"] if earlier else {}), **(router or {})}, "router")
    given, root = named_values(files, "files", list(opened)), data_root(data)
    sources = [*(earlier.files() if earlier else ()), *files_of([origin, *opened.values()]), *given.values()]
    folder = OutputFolder(out, OutputKind.MERGED, overwrite, sources)
    rows = {
        name: unlabelled_inputs(name, "molecule", expert.task, given.get(name), root) for name, expert in opened.items()
    }
    rows = {name: each.sample(steps * batch_size, seed) for name, each in rows.items()}
    molecules = {
        name: Molecules.encode([smiles for (smiles,) in each.inputs], cache=True) for name, each in rows.items()
    }
    for name, each in molecules.items():
        each.report(f"The molecules of '{name}'")
    settings: dict[str, Any] = {"rank": rank, "steps": steps, "lr": lr, "batch_size": batch_size, "seed": seed}
    settings |= {"md_weight": md_weight, "twd_weight": twd_weight}
    run = TrainingRun(folder, trainer, max_epochs=1, accelerator=graph_accelerator())
    # The coarse merge takes a moment, so each rank makes its own.
    with tempfile.TemporaryDirectory() as scratch:
        coarse: Any = earlier or MergedFolder(_merge_coarsely(origin, opened, method, others, Path(scratch) / "coarse"))
        encoders = {name: load_encoder(expert) for name, expert in opened.items()}
        module = GMergingModule(load_encoder(coarse.backbone), encoders, molecules, **settings)
        identity = {
            "inputs": [coarse.backbone.digest(), {name: expert.digest() for name, expert in opened.items()}],
            "molecules": [each.fingerprint() for each in rows.values()],
            "settings": settings,
        }

        def write(staged: Path) -> None:
            copy_files(coarse.own_files(), staged)
            write_gmerged(staged, module, opened, asdict(routing), settings)

        run.fit(module, None, identity, write, seed, checkpoint_every)
    note(f"Wrote {out}. Next: lightning-merge evaluate --model {out}")
    return Path(out).expanduser()


def _merge_coarsely(base: Any, experts: dict[str, "Checkpoint"], method: MethodChoice, others: str, out: Path) -> Path:
    from lightning_merge.gmerging.module import coarse_method
    from lightning_merge.merging.run import MergeRun

    method = coarse_method(method, base.network["conv"], len(experts))
    require(
        build_method(method).stores == MergeMethod.stores,
        "Adapters need one merged encoder, and this method keeps one per task.",
    )
    MergeRun(
        base.source.pinned, {name: each.source.pinned for name, each in experts.items()}, out, method, others=others
    ).run_alone()
    return out
