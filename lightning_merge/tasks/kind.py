"""The base class of every kind of task: its head, and what align matches of it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import Tensor

from lightning_merge.tasks.modality import Modality

KINDS: dict[str, type["Kind"]] = {}  # by objective


@dataclass(frozen=True)
class Kind(ABC):
    """One task's head. That is all that align needs. `Task` adds labels, a loss, scores and answers."""

    name: str
    modality: Modality
    inputs: tuple[str, ...] = ()  # the columns that it reads, if they are known

    objective: ClassVar[str]  # the kind's name in --objective and task.json
    head: ClassVar[str] = "SequenceClassification"  # transformers builds it by AutoModelFor + this
    per_token: ClassVar[bool] = False  # whether it answers for each token, rather than for the whole input
    reads_pairs: ClassVar[bool | None] = None  # where every task of the kind does, or none

    def __init_subclass__(cls) -> None:
        if "objective" in vars(cls):
            KINDS[cls.objective] = cls

    @classmethod
    def from_config(cls, name: str, modality: Modality, config: Any) -> Self | None:
        """The task that a model with this kind's `head` and no task.json has, or None if it is of another kind."""
        return cls(name, modality)

    def logits(self, output: Any) -> Tensor:
        """The head's raw outputs, from what the transformers model returns."""
        return output.logits

    @property
    def has_exclusive_classes(self) -> bool:
        """Whether each input has one class. align then edits its probes until the classes are equally common."""
        return False

    @abstractmethod
    def agreement(self, ours: Sequence[Tensor], experts: Sequence[Tensor]) -> float:
        """From 0 to 1, how alike two models answer. Each tensor holds one input's logits, (tokens or 1, outputs)."""


def label_names(config: Any) -> tuple[str, ...]:
    """What a transformers config calls its head's outputs."""
    return tuple(str(config.id2label[index]) for index in range(config.num_labels))
