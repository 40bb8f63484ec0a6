"""The one interface behind which every kind of checkpoint looks the same."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from torch import Tensor

from lightning_merge.checkpoints.scanning import Scanner, format_digest
from lightning_merge.checkpoints.source import Source
from lightning_merge.checkpoints.task_record import TaskRecord, read_task_record
from lightning_merge.checkpoints.tensor_files import Weights
from lightning_merge.specs import ALL_ROWS, TensorSpec


class Checkpoint:
    """Tensors by canonical name, read on demand."""

    # ‖expert − base‖ / ‖base‖ beyond which an expert probably has another base.
    usual_distance = 0.3
    modality = "text"  # the name of the Modality that its network reads
    needs_base = False  # whether it takes its config or some tensors from the base
    watcher: Scanner | None = None  # sees the rows that a merge reads

    def __init__(self, source: Source, weights: Weights) -> None:
        self.source, self.weights = source, weights
        self.specs: dict[str, TensorSpec] = {}
        self.keys: dict[str, str] = {}  # canonical name → key on disk
        self.task: TaskRecord | None = (weights.description or {}).get("task") or read_task_record(source.folder)

    def __str__(self) -> str:
        return self.source.label

    @property
    def is_plain(self) -> bool:
        """Whether `specs` and `keys` are all that it takes to read it, and follow from its configs and its tensors' shapes."""
        return False

    def files(self) -> list[Path]:
        """What an output must not replace: the weights, and whatever lies beside them, such as the tokenizer."""
        folder = self.source.folder
        beside = [path for path in folder.iterdir() if not path.is_dir()] if self.source.is_folder else []
        return [self.source.weights, *{stored.file.path for stored in self.weights.tensors.values()}, *beside]

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        """A new tensor in the stored dtype and orientation."""
        return self.weights.read(self.keys[name], rows)

    def read_watched(self, name: str, rows: slice) -> Tensor:
        tensor = self.read(name, rows)
        if self.watcher is not None and type(self).parts is Checkpoint.parts:  # other parts are not these rows
            self.watcher.see(name, rows, tensor)
        return tensor

    def prefetch(self, name: str) -> None:
        if name in self.keys:
            self.weights.prefetch(self.keys[name])

    def factors(self, name: str) -> tuple[Tensor, Tensor] | None:
        """(up, down) if this tensor is the base's plus up @ down, as (out, in)."""
        return None

    def parts(self, name: str) -> Iterator[Tensor]:
        """All the stored data behind a tensor, in small pieces."""
        return (self.read(name, rows) for rows in self.specs[name].row_blocks())

    def scanner(self, owner: str) -> Scanner:
        return Scanner(self.specs, self.parts, f"{owner} ({self})")

    def stored_names(self) -> list[str]:
        return [name for name, spec in self.specs.items() if spec.tied_to is None]

    def digest(self) -> str:
        """Identifies the weights, whatever their files and keys are called."""
        return format_digest(sum(map(self.scanner("The model").hash_of, self.stored_names())))


def files_of(checkpoints: Iterable[Checkpoint | None]) -> list[Path]:
    return [path for each in checkpoints if each is not None for path in each.files()]
