"""Scores a model's task on one device or many."""

from typing import Any

from pytorch_lightning import LightningModule, Trainer
from torch import Tensor

from lightning_merge.reporting import progress
from lightning_merge.serving.model import MultiTaskModel
from lightning_merge.tasks.examples import Examples, Outputs
from lightning_merge.training.batches import Batch, Steps, gather_outputs, inference_steps
from lightning_merge.training.ranks import Ranks


class ScoringModule(LightningModule):
    def __init__(self, model: MultiTaskModel, task: str, examples: Examples) -> None:
        super().__init__()
        self.model, self.task, self.examples = model, task, examples
        self.outputs: list[Outputs] = []

    def predict_dataloader(self) -> Steps:
        steps = inference_steps(self.trainer, self.examples)
        self._bar = progress(f"Scoring {self.task}", total=len(steps), leave=False)
        return steps

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> Any:
        self.outputs.append((batch.indices, self.model.outputs(self.task, batch.inputs).cpu()))
        self._bar.update()
        return batch_idx

    def on_predict_end(self) -> None:
        self._bar.close()


def compute_outputs(trainer: Trainer, model: MultiTaskModel, task: str, examples: Examples) -> Tensor:
    module = ScoringModule(model, task, examples)
    trainer.predict(module)
    return gather_outputs(Ranks.of(trainer), module.outputs, len(examples))
