"""The work of `finetune`: one expert, trained into a folder that a killed run continues from."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.experts.module import ExpertModule
from lightning_merge.outputs import OutputFolder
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
    task: str, base: Checkpoint, folder: OutputFolder, trainer: Mapping[str, Any], checkpoint_every: int, **options: Any
) -> None:
    module, data = _MODULE_CLASSES[base.modality]().for_task(task, base, **options)
    run = TrainingRun(folder, trainer, **module.trainer_defaults(trainer))
    module.best_file = folder.staging / "best.safetensors"
    identity = {**module.provenance, "task": module.task.to_record(), "rows": data.fingerprints}
    write = partial(module.write_expert, training=module.provenance)
    run.fit(module, data, identity, write, data.seed, checkpoint_every)
