"""A GNN encoder with a head, and perhaps an adapter, for each task."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from lightning_merge.checkpoints.gnn import ADAPTER_FILE, GnnCheckpoint
from lightning_merge.checkpoints.task_record import TaskRecord, fingerprint_file
from lightning_merge.devices import full_precision
from lightning_merge.errors import require
from lightning_merge.models.adapters import Adapter, AdapterMixture, Router
from lightning_merge.models.gnn import Encoder
from lightning_merge.models.graphs import GraphBatch
from lightning_merge.models.kernel import FingerprintKernel
from lightning_merge.models.screening import Environments
from lightning_merge.serving.model import SWITCHING, MultiTaskModel
from lightning_merge.settings import build
from lightning_merge.store.head import Head
from lightning_merge.store.merged import MergedFolder
from lightning_merge.tables.columns import Inputs
from lightning_merge.tasks.examples import Examples
from lightning_merge.tasks.kinds.binary import Binary
from lightning_merge.tasks.molecules.examples import Molecules
from lightning_merge.tasks.molecules.modality import MOLECULES
from lightning_merge.tasks.registry import task_from_record
from lightning_merge.tasks.task import Task

_SCREENED_ATOMS = 2000  # for each row of the batch size


def load_encoder(checkpoint: GnnCheckpoint, dropout: float = 0.0) -> Encoder:
    encoder = Encoder(**checkpoint.network, dropout=dropout)
    encoder.load_state_dict({name: checkpoint.read(name) for name, spec in checkpoint.specs.items() if not spec.head})
    return encoder


def _task(name: str, outputs: int, record: TaskRecord | None, origin: object) -> Task:
    """A head without a record is taken for Hu et al.'s, whose outputs are assays."""
    labels = tuple(f"output_{index}" for index in range(outputs))
    return task_from_record(record, origin) if record else Binary(name, MOLECULES, MOLECULES.default_inputs, labels)


def _bounded(task: Task) -> dict[str, float]:
    """The half-width of each label that has an interval."""
    widths = task.calibration["half_width"] if task.calibration else []
    return {label: width for label, width in zip(task.labels, widths, strict=False) if width is not None}


class MoleculeModel(MultiTaskModel):
    modality = MOLECULES

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.heads = nn.ModuleList()
        self.adapters: AdapterMixture | None = None
        self.kernels: Any = nn.ModuleDict()  # of the tasks that have fingerprints, by their number

    @classmethod
    def of_merged(cls, merged: MergedFolder, router: Mapping[str, Any] | None = None) -> Self:
        assert isinstance(merged.backbone, GnnCheckpoint)
        model = cls(load_encoder(merged.backbone))
        heads = [merged.head(task) for task in merged.tasks]
        for head in heads:
            model._add(head.name, head.weights.tensors, head.weights.read, head.task, head.folder, head.folder)
        if "gmerging" in merged.record:
            for head in heads:
                require(
                    (head.folder / ADAPTER_FILE).exists(),
                    f"{head.folder / ADAPTER_FILE} is missing. Copy the model again.",
                )
            adapters = [Adapter.from_state(load_file(head.folder / ADAPTER_FILE)) for head in heads]
            model.adapters = AdapterMixture(
                adapters, build(Router, {**merged.record["gmerging"]["router"], **(router or {})}, "router")
            )
        return model

    @classmethod
    def of_expert(cls, name: str, expert: GnnCheckpoint) -> Self:
        model = cls(load_encoder(expert))
        model._add(name, expert.specs, expert.read, expert.task, expert, expert.source.folder)
        return model

    @classmethod
    def task_of(cls, name: str, expert: GnnCheckpoint) -> Task | None:
        head = expert.specs.get("head.weight")
        return _task(name, head.rows, expert.task, expert) if head else None

    @classmethod
    def task_of_head(cls, head: Head) -> Task | None:
        weight = head.weights.tensors.get("head.weight")
        return _task(head.name, weight.shape[0], head.task, head.folder) if weight else None

    def _add(
        self,
        task: str,
        names: Mapping[str, Any],
        read: Callable[[str], Tensor],
        record: TaskRecord | None,
        origin: object,
        folder: Path,
    ) -> None:
        require(
            "head.weight" in names,
            f"{origin} is an encoder without a head. Run 'lightning-merge finetune' on it first.",
        )
        weight = read("head.weight")
        head = nn.Linear(weight.shape[1], len(weight))
        head.load_state_dict({"weight": weight, "bias": read("head.bias")})
        self.tasks.append(task)
        self.heads.append(head)
        self.definitions[task] = _task(task, len(weight), record, origin)
        if (path := fingerprint_file(record, folder)) is not None:
            self.kernels[str(self.index(task))] = FingerprintKernel(load_file(path))

    def _kernel(self, task: str) -> FingerprintKernel | None:
        return getattr(self.kernels, str(self.index(task)), None)

    def __getitem__(self, task: str) -> Callable[[Any], Tensor]:
        """Takes a PyG Data or Batch, and returns the head's raw outputs, without any fingerprints or calibration."""
        self.index(task)
        return partial(self.network_outputs, task)

    @property
    def backbone(self) -> dict[str, Tensor]:
        return self.encoder.state_dict(keep_vars=True)

    def head(self, task: str) -> dict[str, Tensor]:
        return self.heads[self.index(task)].state_dict(prefix="head.", keep_vars=True)

    def features(self, task: str, batch: GraphBatch) -> Tensor:
        return self.encoder.pooled(batch.to(self.encoder.x_embedding1.weight.device))

    def per_item(self, values: Tensor, batch: GraphBatch) -> Tensor:
        return values[batch.molecule]

    def run_layers_per_item(self) -> None:
        self.encoder.first_layer_by_kind = False

    def joint_outputs(self, batches: Mapping[str, Any]) -> list[tuple[Tensor, Tensor]]:
        """One pass over all tasks' molecules, so that batch norm learns the statistics that it will be served with."""
        graphs = [batch.inputs for batch in batches.values()]
        pooled = self.encoder.pooled(GraphBatch.join(graphs)).split([len(each.sizes) for each in graphs])
        return [
            (self.heads[self.index(task)](own), batch.targets)
            for (task, batch), own in zip(batches.items(), pooled, strict=True)
        ]

    def encode(self, task: str, inputs: Sequence[Inputs]) -> Molecules:
        return MOLECULES.encode(inputs, form=self.definition(task).form, fingerprints=bool(self.kernels))

    def encoding_of(self, task: str) -> Hashable:
        return self.definition(task).form

    def _screens(self) -> bool:
        """Whether `screening` can run this model. It is for a CPU, and has no router, hooks or other precisions."""
        weight = self.encoder.x_embedding1.weight
        is_routed = self.adapters is not None and self.adapters.is_routed
        is_plain = weight.is_cpu and weight.dtype is torch.float32 and not torch.is_autocast_enabled("cpu")
        return is_plain and not (is_routed or self.before_task or self.encoder.training or torch.is_grad_enabled())

    def rows_at_once(self, examples: Examples, batch_size: int) -> int:
        """More molecules share more environments."""
        if not self._screens():
            return batch_size
        return max(
            batch_size, batch_size * _SCREENED_ATOMS // max(1, int(examples.sizes.sum() / max(1, len(examples))))
        )

    def runner_of(self, tasks: Sequence[str]) -> Callable[[Mapping[str, Any]], dict[str, Tensor]]:
        def run(batches: Mapping[str, Any]) -> dict[str, Tensor]:
            screens, distinct = self._screens(), {id(batch): batch for batch in batches.values()}
            if not screens and (self.adapters is not None or self.before_task is not None):
                return {task: self.outputs(task, batch) for task, batch in batches.items()}
            environments = {key: Environments.of(batch, self.encoder) for key, batch in distinct.items() if screens}

            @cache  # tasks without adapters share their pass
            def pooled(key: int, adapter: Adapter | None) -> Tensor:
                return environments[key].pooled(self.encoder, adapter) if screens else self.features("", distinct[key])

            outputs = {}
            for task, batch in batches.items():
                index = self.index(task)
                states = pooled(id(batch), self.adapters and self.adapters.adapters[index])
                outputs[task] = self._calibrated(task, self.heads[index](states), batch)
            return outputs

        return run

    def outputs(self, task: str, batch: Any) -> Tensor:
        return self._calibrated(task, self.network_outputs(task, batch), batch)

    def _calibrated(self, task: str, outputs: Tensor, batch: Any) -> Tensor:
        calibration, kernel = self.definition(task).calibration, self._kernel(task)
        if calibration is None:
            return outputs
        outputs = outputs.float()
        outputs = outputs * outputs.new_tensor(calibration["scale"]) + outputs.new_tensor(calibration["offset"])
        with full_precision(outputs.device):
            return (
                outputs
                if kernel is None
                else outputs + kernel(batch.morgan.to(outputs.device), batch.descriptors.to(outputs.device))
            )

    def domain_columns(self, task: str) -> list[str]:
        definition = self.definition(task)
        require(
            self._kernel(task) is not None,
            f"--domain needs the training molecules' fingerprints, and '{task}' has none. "
            "Train it with --fingerprints true, or choose another --task.",
        )
        bounded = _bounded(definition)
        return [*(f"{label}:{end}" for label in bounded for end in ("low", "high")), "similarity", "in_domain"]

    def domain(self, task: str, batch: Any, outputs: Tensor) -> list[dict[str, Any]]:
        kernel: Any = self._kernel(task)
        definition, bounded = self.definition(task), _bounded(self.definition(task))
        widths = torch.tensor([bounded.get(label, 0.0) for label in definition.labels])
        lows, highs = (definition.values(outputs + sign * widths).tolist() for sign in (-1, 1))
        nearest = kernel.tanimoto(batch.morgan.to(kernel.bits.device)).amax(1).clamp(max=1)
        rows = zip(lows, highs, nearest.tolist(), (nearest >= kernel.threshold).tolist(), strict=True)
        places, columns = list(map(definition.labels.index, bounded)), self.domain_columns(task)
        return [
            dict(zip(columns, [*(end[place] for place in places for end in (low, high)), *rest], strict=True))
            for low, high, *rest in rows
        ]

    def network_outputs(self, task: str, batch: Any) -> Tensor:
        index = self.index(task)
        batch = batch if isinstance(batch, GraphBatch) else GraphBatch.from_pyg(batch)
        batch = batch.to(self.encoder.x_embedding1.weight.device)
        with nullcontext() if self.before_task is None else SWITCHING:
            if self.before_task is not None:
                self.before_task(task, batch)
            pooled = self.encoder.pooled(batch) if self.adapters is None else self.adapters(self.encoder, batch, index)
        return self.heads[index](pooled)
