"""What depends on whether a network reads text or molecules."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from lightning_merge.devices import choose_device
from lightning_merge.errors import require
from lightning_merge.tables.columns import Inputs
from lightning_merge.tasks.examples import Examples
from lightning_merge.tasks.rows import Rows, Split

HELD_OUT_SHARE = 0.1


class Modality(ABC):
    """A type of input. It owns how inputs are named, encoded, batched and split."""

    name: ClassVar[str]  # as task.json and checkpoints give it
    lr: ClassVar[float]  # the default for training a whole network
    runs_on_mps: ClassVar[bool] = True
    refusals: ClassVar[dict[str, str]] = {}  # for each command that cannot take its models, why not
    default_inputs: ClassVar[tuple[str, ...]] = ()  # the input columns, where --inputs is not given
    usual_inputs: ClassVar[tuple[tuple[str, ...], ...]] = ()  # more columns that predict and evaluate look for
    has_tokens: ClassVar[bool] = False  # whether its tasks may answer with parts of their inputs
    answer_column: ClassVar[str | None] = None  # predict's name for a single answer. None means the label's name

    @abstractmethod
    def check_columns(self, inputs: Sequence[str], labels: Sequence[str]) -> None:
        """Refuses a number of input or label columns that its experts cannot take."""

    @abstractmethod
    def choose_objective(self, asked: str | None, numbers: set[str], columns: int) -> str:
        """The kind of a user's task, from --objective or else from the distinct numbers in its label `columns`."""

    @abstractmethod
    def encode(
        self, inputs: Sequence[Inputs], tokenizer: Any = None, max_length: int | None = None, cache: bool = False
    ) -> Examples:
        """Inputs as the network takes them. One that cannot be encoded keeps its place, with an error."""

    @abstractmethod
    def split(self, rows: Rows, held_out: Sequence[Split], task: str) -> dict[Split, Rows]:
        """Divides rows into train and the `held_out` splits, with no seed, so that related inputs stay together."""

    def device(self, requested: str = "auto") -> str:
        return choose_device(requested, self.runs_on_mps)

    def require_command(self, command: str, model: object) -> None:
        require(command not in self.refusals, f"{model} is a {self.name} model. {self.refusals.get(command)}")
