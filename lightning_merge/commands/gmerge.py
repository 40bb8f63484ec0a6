from inspect import signature
from pathlib import Path
from typing import Any

from lightning_merge import defaults
from lightning_merge.errors import UserError, require
from lightning_merge.methods import MethodChoice
from lightning_merge.outputs import OutputFolder
from lightning_merge.ownership import OutputKind
from lightning_merge.reporting import note
from lightning_merge.settings import require_positive
from lightning_merge.tables.objects import TableInput


def gmerge(
    experts: list[str] | dict[str, str] | None = None,
    out: str | None = None,
    base: str | None = None,
    method: MethodChoice = defaults.COARSE_METHOD,
    *,
    model: str | None = None,
    drop: list[str] | None = None,
    remerge: bool = False,
    data: str | None = None,
    files: list[str] | dict[str, TableInput] | None = None,
    others: str = defaults.COARSE_OTHERS,
    rank: int = defaults.ADAPTER_RANK,
    steps: int = defaults.ADAPTER_STEPS,
    lr: float = defaults.ADAPTER_LR,
    batch_size: int = defaults.TRAINING_BATCH,
    md_weight: float = defaults.LOSS_WEIGHT,
    twd_weight: float = defaults.LOSS_WEIGHT,
    refit: bool = True,
    router: dict[str, Any] | None = None,
    seed: int = 0,
    checkpoint_every: int = defaults.CHECKPOINT_EVERY,
    trainer: dict[str, Any] | None = None,
    overwrite: bool = False,
) -> Path:
    """Merge molecular experts, and train a small routed adapter for each without labels (G-Merging).

    Args:
        experts: One NAME=PATH per expert.
        out: The folder to write. After a kill, the same command continues from its last checkpoint.
        base: The encoder that the experts were fine-tuned from.
        method: The merge of the encoders, under the adapters. Task arithmetic's scale defaults to
            0.88 (GCN) or 1.6 (GIN) over the number of experts.
        model: In place of --base, an earlier G-Merging model. New experts are added to it, and its encoder and adapters stay
            as they are. Replacing or dropping a task implies --remerge.
        drop: With --model, the tasks to leave out.
        remerge: With --model, merge the encoder and train every adapter again, with the recorded settings.
        data: The root of the built-in tasks' files. By default $LIGHTNING_MERGE_DATA, or else a download.
        files: NAME=FILE gives a task's molecules, in place of its training split.
        others: How to merge the tensors that the method does not take: base, mean, sum or rows.
        rank: Each adapter's inner width.
        steps: Training steps for each adapter.
        lr: Adam's first learning rate, which decays to zero.
        batch_size: Molecules per task and step on each device.
        md_weight: The weight of the L1 loss between molecule embeddings. 0 turns it off.
        twd_weight: The weight of the optimal-transport (TWD) loss between atom states. 0 turns it off.
        refit: Refit each head to its adapted embeddings, without labels. false is the published method.
        router: enabled, temperature and top_k.
        seed: Seeds the adapters and the order of molecules.
        checkpoint_every: Steps between the checkpoints that a killed run continues from.
        trainer: Arguments of Lightning's Trainer.
        overwrite: Replace the model at --out, or an unfinished run with other settings.
    """
    from lightning_merge.gmerging.inputs import GMergingInputs
    from lightning_merge.gmerging.module import train_adapters
    from lightning_merge.gmerging.revision import revise

    if out is None:
        raise UserError("gmerge needs --out. See --help.")
    require(experts or model, "gmerge needs --experts. See --help.")
    require(model or not (drop or remerge), "--drop and --remerge need --model, the earlier model.")
    settings: dict[str, Any] = {"rank": rank, "steps": steps, "lr": lr, "batch_size": batch_size, "seed": seed}
    settings |= {"md_weight": md_weight, "twd_weight": twd_weight, "refit": refit}
    require_positive(checkpoint_every=checkpoint_every)
    if model and (revised := revise(model, base, experts, drop, remerge, router)):
        for name, value in (settings | {"method": method, "others": others}).items():
            require(
                value in (signature(gmerge).parameters[name].default, (revised.settings | revised.inputs)[name]),
                f"Merging --model again uses the settings that it recorded. To change --{name}, start from --base.",
            )
        inputs, settings = GMergingInputs(**revised.inputs, data=data, files=files), revised.settings
    else:
        inputs = GMergingInputs(experts or [], base, method, model, data, files, others, router)
    folder = OutputFolder(out, OutputKind.MERGED, overwrite, inputs.files)
    train_adapters(inputs, folder, settings, trainer, checkpoint_every)
    note(f"Wrote {out}. Next: lightning-merge evaluate --model {out}")
    return Path(out).expanduser()
