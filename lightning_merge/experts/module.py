"""Fine-tuning one expert, and keeping its best weights."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule
from safetensors import safe_open
from safetensors.torch import load_model, save_model
from torch import Tensor, nn

from lightning_merge.checkpoints.checkpoint import TASK_FILE
from lightning_merge.checkpoints.tensor_files import LIGHTNING_KEY
from lightning_merge.storage import FORMAT_VERSION, staged_file, write_record
from lightning_merge.tasks.metrics import score
from lightning_merge.tasks.task import Task
from lightning_merge.training.batches import Batch
from lightning_merge.training.ranks import Ranks

Outputs = tuple[Sequence[int], Tensor]


def gather_outputs(ranks: Ranks, own: Iterable[Outputs], count: int) -> Tensor:
    """All ranks' outputs in the rows' order. A row that two ranks computed counts once; one that none did is NaN."""
    pieces = [piece for share in ranks.on_all(lambda: list(own)) for piece in share]
    outputs = torch.full((count, pieces[0][1].shape[1]), torch.nan)
    for indices, values in pieces:
        outputs[list(indices)] = values.float()
    return outputs


class ExpertModule(LightningModule):
    """Trains `model` on `task`, with an ExpertDataModule. `best_file`, if set, keeps the best weights so far."""

    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model, self.task = model.train(), task
        self.best_file: Path | None = None
        self._outputs: list[Outputs] = []

    def describe_network(self) -> dict[str, Any]:
        """The config from which a reader rebuilds the network."""
        raise NotImplementedError

    def write_network(self, folder: Path) -> None:
        raise NotImplementedError

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        assert batch.targets is not None
        loss = self.task.loss(self(batch.inputs), batch.targets)
        self.log("train/loss", loss, batch_size=len(batch.indices))
        return loss

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        if self.global_step == self.trainer.max_steps:
            self.trainer.should_stop = True  # makes Lightning validate the last weights, even in mid-epoch

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._outputs.append((batch.indices, self(batch.inputs).cpu()))

    def on_validation_epoch_end(self) -> None:
        _, targets = self.trainer.datamodule.selection  # type: ignore[attr-defined]
        ranks = Ranks.of(self.trainer)
        outputs = gather_outputs(ranks, self._outputs, len(targets))
        seen = sorted(
            {index for share in ranks.on_all(lambda: [i for i, _ in self._outputs]) for each in share for index in each}
        )
        self._outputs = []
        outputs, targets = outputs[seen], targets[seen]
        value, loss = score(self.task, outputs, targets).value, float(self.task.loss(outputs, targets))
        self.log_dict({f"selection/{self.task.metric}": value, "selection/loss": loss})
        if not self.trainer.sanity_checking:
            # The loss breaks ties, and decides when the selection rows hold one class and so have no score.
            # It also decides for measured values: a correlation cannot see that they are all off by the same amount.
            merit = 0.0 if math.isnan(value) or self.task.mean else value
            ranks.on_first(lambda: self._keep_if_best(merit, loss, value))

    def best(self) -> dict[str, float]:
        if self.best_file is None or not self.best_file.exists():
            return {}
        return {
            key: float(value)
            for key, value in safe_open(self.best_file, "pt").metadata().items()
            if key.startswith("best_")
        }

    def _keep_if_best(self, merit: float, loss: float, value: float) -> None:
        best = self.best()
        if self.best_file is not None and (not best or (merit, -loss) > (best["best_merit"], -best["best_loss"])):
            facts = {"best_merit": merit, "best_loss": loss, "best_score": value, "best_step": self.global_step}
            with staged_file(self.best_file) as staged:
                save_model(self.model, str(staged), {key: repr(each) for key, each in facts.items()})

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        description = {
            "format_version": FORMAT_VERSION,
            "config": self.describe_network(),
            "task": self.task.to_record(),
        }
        checkpoint[LIGHTNING_KEY] = description

    def write_expert(self, folder: Path, training: dict[str, Any]) -> None:
        """Writes the best weights, or the last if nothing was validated."""
        best = self.best()
        if best:
            load_model(self.model, str(self.best_file))
            value = best["best_score"]
            training = {
                **training,
                "step": int(best["best_step"]),
                "selection_score": None if math.isnan(value) else value,
            }
        if self.task.mean:
            # Folded into the head, so that the expert predicts in the labels' units wherever it is loaded.
            last = [module for module in self.model.modules() if isinstance(module, nn.Linear)][-1]
            if last.bias is not None and last.out_features == len(self.task.mean):
                last.weight.data *= last.weight.new_tensor(self.task.spread)[:, None]
                last.bias.data = self.task.values(last.bias.data)
                self.task = replace(self.task, mean=(), spread=())
        self.write_network(folder)
        write_record(folder / TASK_FILE, {**self.task.to_record(), "training": training})
