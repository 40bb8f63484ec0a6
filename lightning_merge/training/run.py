"""What every training command shares: one output folder, progress, TensorBoard, and resuming after a kill."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from pytorch_lightning import Callback, LightningDataModule, LightningModule, Trainer
from pytorch_lightning.loggers import TensorBoardLogger

from lightning_merge import defaults
from lightning_merge.outputs import OutputFolder
from lightning_merge.reporting import note, progress
from lightning_merge.storage import writing
from lightning_merge.training.launch import build_trainer
from lightning_merge.training.ranks import Ranks

RESUME_FILE = "last.ckpt"


class TrainingRun:
    """Trains into a staging folder, which the same command finds again if this one is killed."""

    def __init__(self, folder: OutputFolder, settings: Mapping[str, Any] | None, **trainer_defaults: Any) -> None:
        self.folder, self.settings = folder, dict(settings or {})
        self.model_folder = folder.staging / "model"
        if "max_steps" in self.settings:
            trainer_defaults["max_epochs"] = -1
        self.trainer = build_trainer(
            self.settings,
            logger=TensorBoardLogger(self.model_folder, name="logs", version="", default_hp_metric=False),
            default_root_dir=self.model_folder,
            enable_checkpointing=bool(self.settings.get("callbacks"))
            and "Checkpoint" in str(self.settings["callbacks"]),
            enable_model_summary=False,
            enable_progress_bar=False,
            num_sanity_val_steps=0,
            log_every_n_steps=10,
            **trainer_defaults,
        )

    def fit(
        self,
        module: LightningModule,
        data: LightningDataModule | None,
        identity: Mapping[str, Any],
        write: Callable[[Path], None],
        seed: int,
        checkpoint_every: int = defaults.CHECKPOINT_EVERY,
    ) -> None:
        """Trains, then has rank zero `write` the result. Only a run with the same `identity` is continued."""
        trainer = self.trainer
        trainer.callbacks += [_Seeds(seed), _Progress(), _Resume(self.folder.staging, checkpoint_every)]  # type: ignore[attr-defined]
        identity = {**identity, "trainer settings": _describe(self.settings)}
        try:
            with writing(self.folder.path):
                if trainer.is_global_zero:
                    self.folder.acquire()
                    self.folder.claim(identity, RESUME_FILE)
                    self.model_folder.mkdir(exist_ok=True)
                # Under torchrun, a rank can get here before rank zero has removed another run's checkpoint.
                resume = self.folder.staging / RESUME_FILE
                resumes = self.folder.continues(identity) and resume.exists()
                if resumes:
                    note(f"Continuing from {resume}.")
                trainer.fit(module, datamodule=data, ckpt_path=resume if resumes else None, weights_only=True)
            Ranks.of(trainer).on_first(lambda: self._publish(write))
        finally:
            self.folder.release()

    def _publish(self, write: Callable[[Path], None]) -> None:
        with writing(self.folder.path):
            write(self.model_folder)
            (self.model_folder / "logs" / "hparams.yaml").unlink(missing_ok=True)
        self.folder.publish(self.model_folder)


def _describe(settings: Mapping[str, Any]) -> dict[str, Any]:
    plain = (str, int, float, bool, list, dict, type(None))
    kept = {key: value for key, value in settings.items() if key not in ("callbacks", "logger", "plugins")}
    return {key: value if isinstance(value, plain) else type(value).__name__ for key, value in kept.items()}


class _Seeds(Callback):
    """Dropout depends on the step alone, so a resumed run ends with the weights of an uninterrupted one."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        place = f"{self.seed} {trainer.current_epoch} {batch_idx} {trainer.global_rank}"
        torch.manual_seed(xxhash.xxh32_intdigest(place.encode()))


class _Progress(Callback):
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        total = trainer.estimated_stepping_batches
        self.bar = progress("Training", total=total if 0 < total < float("inf") else None, initial=trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step % 10 == 0:
            self.bar.set_postfix(
                {name: float(value) for name, value in list(trainer.callback_metrics.items())[:3]}, refresh=False
            )
        self.bar.update(trainer.global_step - self.bar.n)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.close()


class _Resume(Callback):
    def __init__(self, folder: Path, every: int) -> None:
        self.folder, self.every = folder, every

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        stepped = (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        # An epoch's last batch is saved with the epoch, after its validation.
        if stepped and trainer.global_step % self.every == 0 and batch_idx + 1 < trainer.num_training_batches:
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        with writing(self.folder):
            trainer.save_checkpoint(self.folder / "next.ckpt", weights_only=False)
            if trainer.is_global_zero:
                shutil.move(self.folder / "next.ckpt", self.folder / RESUME_FILE)
