"""Shares batches among ranks, and gathers their outputs."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pytorch_lightning import Trainer
from torch import Tensor

from lightning_merge.defaults import INFERENCE_BATCH
from lightning_merge.tasks.examples import Examples, Outputs, stack_outputs
from lightning_merge.training.ranks import Ranks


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


def gather_outputs(ranks: Ranks, own: Iterable[Outputs], count: int) -> Tensor:
    """All ranks' outputs in the rows' order. A row that two ranks computed counts once; one that none did is NaN."""
    pieces = [piece for share in ranks.on_all(lambda: list(own)) for piece in share]
    return stack_outputs(pieces, count)
