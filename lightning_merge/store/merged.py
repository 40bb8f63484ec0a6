"""Reads a merged model's folder."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors.torch import save
from torch import Tensor

from lightning_merge.checkpoints.checkpoint import TASK_FILE, Checkpoint
from lightning_merge.checkpoints.layout import HEAD_FILE, HEADS, MERGE_FILE
from lightning_merge.checkpoints.opening import open_checkpoint
from lightning_merge.checkpoints.side_files import copy_files, has_vocabulary, patch_tokenizer, tokenizer_files
from lightning_merge.checkpoints.source import Source, find_source
from lightning_merge.checkpoints.tensor_files import ADAPTER_NAMES, Weights
from lightning_merge.errors import UserError, require, unknown
from lightning_merge.ownership import is_scores_file
from lightning_merge.settings import check_task_name
from lightning_merge.specs import Role, TensorSpec
from lightning_merge.storage import read_record, write_record
from lightning_merge.store.model_card import model_card
from lightning_merge.store.residuals import read_residual, task_weight

if TYPE_CHECKING:
    from lightning_merge.checkpoints.hf.architecture import Architecture


def is_merged(path: str | Path) -> bool:
    return (Path(path).expanduser() / MERGE_FILE).exists()


def describe_input(checkpoint: Checkpoint, digest: str) -> dict[str, Any]:
    described = {"source": checkpoint.source.label, "revision": checkpoint.source.revision, "hash": digest}
    return described | ({"needs_base": True} if checkpoint.needs_base else {})


def write_head(folder: Path, task: str, expert: Checkpoint, names: Iterable[str]) -> None:
    (folder / HEADS / task).mkdir(parents=True, exist_ok=True)
    (folder / HEADS / task / HEAD_FILE).write_bytes(save({name: expert.read(name) for name in names}))
    if expert.task is not None:
        write_record(folder / HEADS / task / TASK_FILE, expert.task)


def write_description(folder: Path, record: Mapping[str, Any]) -> None:
    write_record(folder / MERGE_FILE, record)
    (folder / "README.md").write_text(model_card(record), encoding="utf-8")


class MergedFolder:
    def __init__(self, path: str | Path, trust_remote_code: bool = False) -> None:
        self.path = Path(path).expanduser()
        require(self.path.exists(), f"{path} does not exist. Give the folder that 'lightning-merge merge' wrote.")
        require(is_merged(path), f"{path} has no {MERGE_FILE}. Give the folder that 'lightning-merge merge' wrote.")
        self.record = read_record(self.path / MERGE_FILE)
        self.tasks = [check_task_name(task) for task in self.record["experts"]]
        self.trust_remote_code = trust_remote_code
        self.backbone: Checkpoint = open_checkpoint(self.path, trust_remote_code=trust_remote_code)

    @property
    def is_routed(self) -> bool:
        """Whether the residuals are mixed for each input, rather than chosen by task."""
        return self.record["config"]["method"]["name"] == "twin"

    def files(self) -> list[Path]:
        return list(self.path.rglob("*"))

    def own_files(self) -> dict[str, Path]:
        """The model's files by their names in its folder, without scores, which would not describe a changed copy."""
        paths = [
            path for path in self.files() if path.is_file() and not (path.suffix == ".json" and is_scores_file(path))
        ]
        names = (path.relative_to(self.path).as_posix() for path in paths)
        return {name: self.path / name for name in names if not name.startswith(".")}

    def head(self, task: str) -> "Head":
        if task not in self.tasks:
            raise unknown("task", task, self.tasks)
        return Head(self, task)

    def open_base(self, moved_to: str | None = None) -> Checkpoint:
        return self._open_input(self.record["base"], moved_to, None)

    def find_expert(self, task: str, moved_to: str | None = None) -> Source:
        return find_source(moved_to or _reference(self.record["experts"][task]))

    def open_expert(self, task: str, moved_to: str | None = None, base_moved_to: str | None = None) -> Checkpoint:
        """The very expert that was merged."""
        entry = self.record["experts"][task]
        needs_base = self.find_expert(task, moved_to).weights.name in ADAPTER_NAMES or entry.get("needs_base")
        return self._open_input(entry, moved_to, self.open_base(base_moved_to) if needs_base else None)

    def _open_input(self, entry: Mapping[str, Any], moved_to: str | None, base: Checkpoint | None) -> Checkpoint:
        checkpoint = open_checkpoint(moved_to or _reference(entry), base, self.trust_remote_code)
        require(checkpoint.digest() == entry["hash"], f"{checkpoint} does not hold the weights that were merged.")
        return checkpoint


def _reference(entry: Mapping[str, Any]) -> str:
    return f"{entry['source']}@{entry['revision']}" if entry["revision"] else entry["source"]


class Head:
    """One task's part of a merged model."""

    def __init__(self, merged: MergedFolder, task: str) -> None:
        self.merged, self.name = merged, task
        self.folder = merged.path / HEADS / task
        self.weights = Weights(self.folder / HEAD_FILE)
        self.task: dict[str, Any] | None = None
        if (self.folder / TASK_FILE).exists():
            self.task = read_record(self.folder / TASK_FILE)

    @cached_property
    def architecture(self) -> "Architecture":
        from lightning_merge.checkpoints.hf.architecture import Architecture, model_class, read_config

        trust = self.merged.trust_remote_code
        config = read_config(self.folder, trust)
        return Architecture(config, model_class(config, trust), trust)

    @cached_property
    def tokenizer(self) -> Any:
        if self.merged.backbone.modality == "molecule":
            return None
        from lightning_merge.checkpoints.hf.transformer import load_tokenizer

        own = load_tokenizer(self.folder, self.merged.trust_remote_code)
        return own if own is not None else getattr(self.merged.backbone, "tokenizer", None)

    def write_side_files(self, folder: Path) -> None:
        """Everything but the weights that this task's own model needs."""
        shared = {"config.json": self.merged.path / "config.json"}
        shared |= {} if has_vocabulary(self.folder) else tokenizer_files(self.merged.path)
        own = {path.relative_to(self.folder).as_posix(): path for path in self.folder.rglob("*") if path.is_file()}
        copy_files({name: path for name, path in (shared | own).items() if name != HEAD_FILE}, folder)
        if self.task and self.task.get("max_length") and has_vocabulary(folder):
            patch_tokenizer(folder, {"model_max_length": self.task["max_length"]})

    def specs(self) -> dict[str, TensorSpec]:
        """The tensors of this task's own model, by the keys that it would be saved with."""
        if self.merged.backbone.modality == "molecule":
            own = {
                name: TensorSpec(name, shape, dtype, Role.OTHER)
                for name, (shape, dtype, _) in self.weights.tensors.items()
            }
            return self.merged.backbone.specs | own
        specs = {}
        for name, slot in self.architecture.slots.items():
            shared = self.merged.backbone.specs.get(name)
            if name in self.weights.tensors:
                dtype = self.weights.tensors[name].dtype
            elif shared is not None and shared.tied_to is None:
                dtype = shared.dtype
            elif slot.optional or slot.spec.tied_to is not None:
                continue
            else:
                raise UserError(f"{self.merged.path} lacks {name} for task '{self.name}'. Merge again.")
            if dtype.is_floating_point and name in self.weights.tensors:
                dtype = self.architecture.config.dtype
            specs[slot.key] = replace(slot.spec, dtype=dtype)
        return specs

    def is_shared(self, spec: TensorSpec) -> bool:
        return spec.name not in self.weights.tensors

    def blocks(self, spec: TensorSpec) -> Iterator[Tensor]:
        """This task's own value of a tensor, in pieces."""
        merged = self.merged
        if self.is_shared(spec) and spec.name in merged.record.get("residuals", ()):
            residual = read_residual(merged.path, spec.name)
            return iter([task_weight(self.read(spec), residual, merged.tasks.index(self.name), spec)])
        source = merged.backbone if self.is_shared(spec) else self.weights
        return (source.read(spec.name, rows) for rows in spec.row_blocks())

    def read(self, spec: TensorSpec) -> Tensor:
        return (self.merged.backbone if self.is_shared(spec) else self.weights).read(spec.name).to(spec.dtype)
