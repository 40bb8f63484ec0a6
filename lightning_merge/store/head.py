"""One task's part of a merged model: its head, and with the backbone its whole network."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors.torch import save
from torch import Tensor

from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.checkpoints.layout import HEAD_FILE, HEADS
from lightning_merge.checkpoints.side_files import copy_files, has_vocabulary, patch_tokenizer, tokenizer_files
from lightning_merge.checkpoints.task_record import TASK_FILE, fingerprint_file, read_task_record
from lightning_merge.checkpoints.tensor_files import Weights
from lightning_merge.checkpoints.writer import WeightWriter
from lightning_merge.errors import UserError
from lightning_merge.reporting import progress
from lightning_merge.specs import Role, TensorSpec
from lightning_merge.storage import write_record
from lightning_merge.store.record import MergeRecord
from lightning_merge.store.residuals import read_residual, task_weight

if TYPE_CHECKING:
    from lightning_merge.checkpoints.hf.architecture import Architecture
    from lightning_merge.checkpoints.hf.transformer import TransformerCheckpoint


def write_head(folder: Path, task: str, expert: Checkpoint, names: Iterable[str]) -> None:
    (folder / HEADS / task).mkdir(parents=True, exist_ok=True)
    (folder / HEADS / task / HEAD_FILE).write_bytes(save({name: expert.read(name) for name in names}))
    if expert.task is not None:
        record = expert.task.copy()
        if calibration := record.get("calibration"):  # the expert's intervals do not hold for another network
            record["calibration"] = {**calibration, "half_width": [None] * len(calibration["half_width"])}
        write_record(folder / HEADS / task / TASK_FILE, record)
    if (fingerprints := fingerprint_file(expert.task, expert.source.folder)) is not None:
        copy_files({fingerprints.name: fingerprints}, folder / HEADS / task)


class Head:
    def __init__(self, model_folder: Path, backbone: Checkpoint, record: MergeRecord, name: str) -> None:
        self.model_folder, self.backbone, self.record, self.name = model_folder, backbone, record, name
        self.folder = model_folder / HEADS / name
        self.weights = Weights(self.folder / HEAD_FILE)
        self.task = read_task_record(self.folder)

    def specs(self) -> dict[str, TensorSpec]:
        """The tensors of this task's own model, by the keys that it would be saved with."""
        own = {
            name: TensorSpec(name, each.shape, each.dtype, Role.OTHER) for name, each in self.weights.tensors.items()
        }
        return self.backbone.specs | own

    def is_shared(self, spec: TensorSpec) -> bool:
        return spec.name not in self.weights.tensors

    def read(self, spec: TensorSpec) -> Tensor:
        return (self.backbone if self.is_shared(spec) else self.weights).read(spec.name).to(spec.dtype)

    def blocks(self, spec: TensorSpec) -> Iterator[Tensor]:
        """This task's own value of a tensor, in pieces."""
        if self.is_shared(spec) and spec.name in self.record.get("residuals", ()):
            residual = read_residual(self.model_folder, spec.name)
            return iter([task_weight(self.read(spec), residual, list(self.record["experts"]).index(self.name), spec)])
        source = self.backbone if self.is_shared(spec) else self.weights
        return (source.read(spec.name, rows) for rows in spec.row_blocks())

    def export(self, folder: Path, shard_bytes: int) -> None:
        """Writes this task's network as a plain single-task model."""
        specs = self.specs()
        writer = WeightWriter(folder, specs, shard_bytes)
        writer.create()
        for key, spec in progress("Exporting", specs.items()):
            writer.write(key, self.blocks(spec))
        writer.finish()
        shared = {"config.json": self.model_folder / "config.json"}
        shared |= {} if has_vocabulary(self.folder) else tokenizer_files(self.model_folder)
        own = {path.relative_to(self.folder).as_posix(): path for path in self.folder.rglob("*") if path.is_file()}
        copy_files({name: path for name, path in (shared | own).items() if name != HEAD_FILE}, folder)
        if self.task and self.task.get("max_length") and self.task.get("labels") and has_vocabulary(folder):
            patch_tokenizer(folder, {"model_max_length": self.task["max_length"]})


class TransformerHead(Head):
    """A head whose config says which transformers class it belongs to."""

    backbone: TransformerCheckpoint

    @cached_property
    def architecture(self) -> Architecture:
        from lightning_merge.checkpoints.hf.architecture import Architecture, model_class, read_config

        trust = self.backbone.trust_remote_code
        config = read_config(self.folder, trust)
        return Architecture(config, model_class(config, trust), trust)

    @cached_property
    def tokenizer(self) -> Any:
        from lightning_merge.checkpoints.hf.transformer import load_tokenizer

        own = load_tokenizer(self.folder, self.backbone.trust_remote_code)
        return own if own is not None else self.backbone.tokenizer

    def specs(self) -> dict[str, TensorSpec]:
        specs = {}
        for name, slot in self.architecture.slots.items():
            shared = self.backbone.specs.get(name)
            if name in self.weights.tensors:
                dtype = self.weights.tensors[name].dtype
            elif shared is not None and shared.tied_to is None:
                dtype = shared.dtype
            elif slot.optional or slot.spec.tied_to is not None:
                continue
            else:
                raise UserError(f"{self.model_folder} lacks {name} for task '{self.name}'. Merge again.")
            if dtype.is_floating_point and name in self.weights.tensors:
                dtype = self.architecture.config.dtype
            specs[slot.key] = replace(slot.spec, dtype=dtype)
        return specs
