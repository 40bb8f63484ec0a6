"""Builds Trainers."""

import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy

from lightning_merge.errors import UserError, first_line, require
from lightning_merge.settings import build

# Ranks that finish early wait for the slowest, which can take far longer than the default 30 minutes.
_PATIENCE = timedelta(days=7)


def build_trainer(settings: Mapping[str, Any] | None, **defaults: Any) -> Trainer:
    """A Trainer from the user's `settings` over our `defaults`."""
    settings = dict(settings or {})
    chosen = {"devices": 1, **defaults, **settings}
    if "strategy" not in settings and (chosen["devices"] not in (1, "1") or chosen.get("num_nodes", 1) != 1):
        defaults["strategy"] = DDPStrategy(timeout=_PATIENCE)
    _check_slurm_request()
    try:
        trainer = build(Trainer, settings, "trainer", **{"devices": 1, **defaults})
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UserError(f"Lightning cannot run with these settings: {first_line(error)}") from error
    _check_slurm_tasks(trainer)
    return trainer


def _check_slurm_request() -> None:
    tasks = os.environ.get("SLURM_NTASKS", "1")
    require(
        tasks == "1"
        or "SLURM_NTASKS_PER_NODE" in os.environ
        or not SLURMEnvironment.detect()
        or TorchElasticEnvironment.detect(),
        f"This SLURM job has --ntasks={tasks}, and Lightning needs to know how many run on each node. "
        "Ask for --ntasks-per-node instead, with one task for each device.",
    )


def _check_slurm_tasks(trainer: Trainer) -> None:
    """Under SLURM, Lightning starts no processes itself. It would run with too few, or wait for them for ever."""
    wanted = trainer.num_devices * trainer.num_nodes
    if wanted == 1 or not isinstance(getattr(trainer.strategy, "cluster_environment", None), SLURMEnvironment):
        return
    tasks = int(os.environ["SLURM_NTASKS"])
    require(
        tasks == wanted,
        f"This SLURM job has {tasks} task{'s' * (tasks > 1)}, and the command needs {wanted}, one for each device. Ask for "
        f"--nodes={trainer.num_nodes} --ntasks-per-node={trainer.num_devices}, and start the command with srun.",
    )
    require(
        "SLURM_STEP_ID" in os.environ or "SLURM_STEPID" in os.environ,
        f"This SLURM job has {tasks} tasks, but only srun starts them. Put srun before the command.",
    )
