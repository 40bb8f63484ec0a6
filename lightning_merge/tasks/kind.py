"""What every kind of task says about its network: the head, its inputs and outputs, and what align matches of it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import Tensor

from lightning_merge.tables.columns import Inputs
from lightning_merge.tasks.examples import Examples
from lightning_merge.tasks.modality import Modality


@dataclass(frozen=True)
class Kind(ABC):
    """One task's head. `Task` adds labels, a loss, scores and answers."""

    name: str
    modality: Modality
    inputs: tuple[str, ...] = ()  # the columns that it reads, if they are known

    objective: ClassVar[str]  # the kind's name in --objective and task.json
    head: ClassVar[str] = (
        "SequenceClassification"  # transformers builds it by AutoModelFor + this. Empty if it has none
    )
    per_token: ClassVar[bool] = False  # whether it answers for each token, rather than for the whole input
    generates: ClassVar[bool] = False  # whether it writes text, which `predict` does not do
    longest: ClassVar[int] = 512  # the default limit on an input's tokens
    reads_pairs: ClassVar[bool | None] = None  # where every task of the kind does, or none
    usual_inputs: ClassVar[tuple[tuple[str, ...], ...]] = ()  # columns to look for, before the modality's

    @classmethod
    def from_config(cls, name: str, modality: Modality, config: Any) -> Self | None:
        """The task that a model with this kind's `head` and no task.json has, or None if it is of another kind."""
        return None  # several kinds share one head, so each must claim its own

    @property
    def widths(self) -> tuple[int, ...]:
        """How many texts an input may have."""
        if self.inputs:
            return (len(self.inputs),)
        return (1, 2) if self.reads_pairs is None else (1 + self.reads_pairs,)

    @property
    def input_choices(self) -> list[tuple[str, ...]]:
        """The columns under which a table may hold its inputs, in order of preference."""
        choices = self.inputs, *self.usual_inputs, *self.modality.usual_inputs
        return [each for each in dict.fromkeys(choices) if len(each) in self.widths]

    def read_inputs(self, cells: Inputs) -> Inputs:
        """What a table's input cells stand for."""
        return cells

    def encode(
        self, inputs: Sequence[Inputs], tokenizer: Any, max_length: int | None, training: bool = False
    ) -> Examples:
        return self.modality.encode(inputs, tokenizer, max_length, cache=training)

    def logits(self, output: Any) -> Tensor:
        """The head's raw outputs, from what the transformers model returns."""
        return output.logits

    def per_row(self, logits: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        """One row of outputs for each input of a batch from `encode`."""
        return logits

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
