"""Training in which each step sees a batch of every task."""

from collections.abc import Iterator, Mapping
from itertools import count, islice

import xxhash
from pytorch_lightning import LightningModule
from torch import Tensor

from lightning_merge.tasks.examples import Examples
from lightning_merge.training.batches import Batch, Steps, epoch_steps


def task_seed(seed: int, task: str) -> int:
    return xxhash.xxh32_intdigest(f"{seed} {task}".encode())


class EveryTaskModule(LightningModule):
    """One epoch of `steps` batches, each {task: Batch}. A task's batches do not depend on the other tasks."""

    def __init__(
        self,
        examples: Mapping[str, Examples],
        steps: int,
        batch_size: int,
        seed: int,
        targets: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.examples, self.targets = examples, targets or {}
        self.steps, self.batch_size, self.seed = steps, batch_size, seed

    def rows_of(self, task: str) -> int:
        """In each of a task's batches."""
        return self.batch_size

    def _stream(self, task: str) -> Iterator[list[int]]:
        for epoch in count():
            yield from self.examples[task].training_batches(self.rows_of(task), [task_seed(self.seed, task), epoch])

    def _batch(self, task: str, indices: list[int]) -> Batch:
        return Batch(
            self.examples[task].batch(indices), self.targets[task][indices] if self.targets else None, tuple(indices)
        )

    def train_dataloader(self) -> Steps:
        steps = list(islice(zip(*map(self._stream, self.examples), strict=True), self.steps * self.trainer.world_size))
        return epoch_steps(
            self.trainer,
            lambda epoch: steps,
            lambda step: {task: self._batch(task, indices) for task, indices in zip(self.examples, step, strict=True)},
        )
