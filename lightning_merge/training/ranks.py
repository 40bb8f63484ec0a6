"""Collective operations over all ranks, which also share a UserError among them."""

import atexit
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import torch.distributed

from lightning_merge.errors import SharedError, UserError

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

T = TypeVar("T")


@cache
def _leave_group_at_exit() -> None:
    """Lightning does this for NCCL only. Gloo's threads, if they outlive the interpreter, abort the process."""
    atexit.register(lambda: torch.distributed.is_initialized() and torch.distributed.destroy_process_group())


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1

    @classmethod
    def of(cls, trainer: "Trainer") -> "Ranks":
        if trainer.world_size > 1:
            _leave_group_at_exit()
        return cls(trainer.global_rank, trainer.world_size)

    def on_all(self, work: Callable[[], T]) -> list[T]:
        """Runs `work` on every rank and gives each all the results. A UserError on one is raised on all."""
        if self.count == 1:
            return [work()]
        try:
            outcome: Any = work()
        except UserError as error:
            outcome = error
        outcomes: list[Any] = [None] * self.count
        try:
            torch.distributed.all_gather_object(outcomes, outcome)
        except RuntimeError as error:
            raise UserError(
                f"Rank {self.index} lost contact with another rank, which has probably died. "
                "Finished work is kept: run the same command again to continue."
            ) from error
        for each in outcomes:
            if isinstance(each, UserError):
                raise SharedError(str(each))
        return outcomes

    def on_first(self, work: Callable[[], T]) -> T:
        """Runs `work` once, and gives every rank its result."""
        results: list[Any] = self.on_all(lambda: work() if self.index == 0 else None)
        return results[0]
