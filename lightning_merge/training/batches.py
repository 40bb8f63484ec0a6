"""Batches for training and for selecting a checkpoint."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pytorch_lightning import LightningDataModule, Trainer
from torch import Tensor

from lightning_merge.tasks.examples import INFERENCE_BATCH, Examples


class Batch(NamedTuple):
    inputs: Any
    targets: Tensor | None
    indices: tuple[int, ...]


class Steps:
    """One rank's batches. Not a DataLoader, so that no Trainer shards them a second time."""

    def __init__(self, count: int, make: Callable[[], Iterator[Any]]) -> None:
        self._count, self._make = count, make

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        return self._make()


def rank_share(batches: Sequence[Any], trainer: Trainer) -> list[Any]:
    """Every rank gets equally many, or DDP would hang. The last ones may repeat the first."""
    count = math.ceil(len(batches) / trainer.world_size)
    return [batches[(step * trainer.world_size + trainer.global_rank) % len(batches)] for step in range(count)]


def epoch_steps(trainer: Trainer, batches_of: Callable[[int], Sequence[Any]], make: Callable[[Any], Any]) -> Steps:
    """The training batches of each epoch, less those that a resumed run has already seen."""

    def remaining() -> Iterator[Any]:
        seen = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        yield from map(make, rank_share(batches_of(trainer.current_epoch), trainer)[seen:])

    return Steps(len(rank_share(batches_of(0), trainer)), remaining)


def inference_steps(trainer: Trainer, examples: Examples, batch_size: int = INFERENCE_BATCH) -> Steps:
    batches = rank_share(examples.inference_batches(batch_size), trainer)
    return Steps(len(batches), lambda: (Batch(examples.batch(indices), None, tuple(indices)) for indices in batches))


class ExpertDataModule(LightningDataModule):
    """Training and selection examples of one task, text or molecules, each with its targets."""

    def __init__(
        self, train: tuple[Examples, Tensor], selection: tuple[Examples, Tensor], batch_size: int, seed: int
    ) -> None:
        super().__init__()
        self.train, self.selection, self.batch_size, self.seed = train, selection, batch_size, seed

    def train_dataloader(self) -> Steps:
        assert self.trainer is not None
        examples, targets = self.train
        return epoch_steps(
            self.trainer,
            lambda epoch: examples.training_batches(self.batch_size, [self.seed, epoch]),
            lambda indices: Batch(examples.batch(indices), targets[indices], tuple(indices)),
        )

    def val_dataloader(self) -> Steps:
        assert self.trainer is not None
        return inference_steps(self.trainer, self.selection[0])
