"""The work of `finetune`: one expert, trained into a folder that a killed run continues from."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.errors import require
from lightning_merge.experts.cross_validation import cross_validated
from lightning_merge.experts.module import ExpertModule
from lightning_merge.outputs import OutputFolder
from lightning_merge.ownership import OutputKind
from lightning_merge.tasks.molecules.modality import MOLECULES
from lightning_merge.tasks.text.modality import TEXT
from lightning_merge.training.run import TrainingRun


def _text_module() -> type[ExpertModule]:
    from lightning_merge.experts.text import TextExpertModule

    return TextExpertModule


def _molecule_module() -> type[ExpertModule]:
    from lightning_merge.experts.molecule import MoleculeExpertModule

    return MoleculeExpertModule


_MODULE_CLASSES = {TEXT.name: _text_module, MOLECULES.name: _molecule_module}


def train_expert(
    task: str,
    base: Checkpoint,
    folder: OutputFolder,
    trainer: Mapping[str, Any],
    checkpoint_every: int,
    folds: int | None = None,
    **options: Any,
) -> None:
    module, data = _MODULE_CLASSES[base.modality]().for_task(task, base, **options)
    run = TrainingRun(folder, trainer, **module.trainer_defaults(trainer))
    module.best_file = folder.staging / "best.safetensors"
    identity = {**module.provenance, "task": module.task.to_record(), "rows": data.fingerprints}

    def train_fold(fold: int, out: Path) -> None:
        train_expert(
            task,
            base,
            OutputFolder(out, OutputKind.EXPERT, False),
            trainer,
            checkpoint_every,
            fold=(fold, folds),
            **options,
        )

    if not folds:
        return run.fit(
            module,
            data,
            identity,
            partial(module.write_expert, training=module.provenance),
            data.seed,
            checkpoint_every,
        )
    require(
        folds > 1 and module.task.files and not module.modality.has_tokens,
        "--folds takes 2 or more, for your own table of molecules.",
    )
    require(module.task.files.keys() == {"train"}, "--folds makes its own splits. Leave out --validation and --test.")
    require(run.trainer.world_size == 1, "--folds runs on one device.")
    key = xxhash.xxh32_hexdigest(
        json.dumps([identity, folds, trainer], default=lambda value: type(value).__name__).encode()
    )
    with cross_validated(folder.path, folds, key, train_fold) as scores:
        write = partial(module.write_expert, training=module.provenance | {"cross_validation": scores})
        run.fit(module, data, identity, write, data.seed, checkpoint_every)
