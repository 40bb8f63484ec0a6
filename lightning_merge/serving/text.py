"""transformers models that share one backbone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from lightning_merge.checkpoints.hf.architecture import Architecture
from lightning_merge.checkpoints.hf.transformer import TransformerCheckpoint
from lightning_merge.checkpoints.task_record import TaskRecord
from lightning_merge.errors import require
from lightning_merge.serving.model import SWITCHING, MultiTaskModel
from lightning_merge.store.head import TransformerHead
from lightning_merge.store.merged import MergedFolder
from lightning_merge.tables.columns import Inputs
from lightning_merge.tasks.kind import KINDS, Kind
from lightning_merge.tasks.registry import task_from_record
from lightning_merge.tasks.task import Task
from lightning_merge.tasks.text.modality import TEXT
from lightning_merge.tasks.text.tokens import DEFAULT_MAX_LENGTH, Tokens, length_limit


class TextModel(MultiTaskModel):
    """`model[task]` is that task's ordinary transformers model. The backbone's tensors exist once."""

    modality = TEXT

    def __init__(self) -> None:
        super().__init__()
        self.kinds: dict[str, Kind] = {}  # the tasks that `align` can fit
        self.networks = nn.ModuleList()
        self._tokenizers: dict[str, Any] = {}
        # Canonical name → the tensor's name in a network, and whether all tasks share it.
        self._places: dict[str, dict[str, tuple[str, bool]]] = {}

    @classmethod
    def of_merged(cls, merged: MergedFolder, router: Mapping[str, Any] | None = None) -> Self:
        model = cls()
        shared: dict[str, Tensor] = {}
        for task in merged.tasks:
            head = cast(TransformerHead, merged.head(task))
            state = {}
            for key, spec in head.specs().items():
                if head.is_shared(spec) and spec.name not in shared:
                    shared[spec.name] = head.read(spec)
                state[key] = shared[spec.name] if head.is_shared(spec) else head.read(spec)
            model._add(task, head.architecture, state, head.tokenizer, head.task, head.folder)
            names = {head.architecture.find(key): key for key in model[task].state_dict()}
            specs = [spec for spec in head.specs().values() if spec.name in names]
            model._places[task] = {spec.name: (names[spec.name], head.is_shared(spec)) for spec in specs}
        # One Parameter object per tensor, or .to(device) would copy the backbone for each task.
        parameters: dict[tuple[int, tuple[int, ...]], nn.Parameter] = {}
        for module in model.modules():
            for name, value in list(module.named_parameters(recurse=False)):
                setattr(module, name, parameters.setdefault((value.data_ptr(), tuple(value.shape)), value))
        return model

    @classmethod
    def of_expert(cls, name: str, expert: TransformerCheckpoint) -> Self:
        expert.require_complete(heads=True)
        slots = expert.architecture.slots
        state = {slots[each].key: expert.read(each) for each in expert.stored_names() if each in slots}
        tokenizer = expert.base.tokenizer if expert.tokenizer is None and expert.base else expert.tokenizer
        model = cls()
        model._add(name, expert.architecture, state, tokenizer, expert.task, expert.source.folder)
        return model

    @classmethod
    def task_of(cls, name: str, expert: TransformerCheckpoint) -> Task | None:
        kind = _kind(name, expert.architecture, expert.task, expert)
        return kind if isinstance(kind, Task) else None

    @classmethod
    def can_align(cls, name: str, expert: TransformerCheckpoint) -> bool:
        return not expert.config.is_encoder_decoder and _kind(name, expert.architecture, None, expert) is not None

    def _add(
        self,
        task: str,
        architecture: Architecture,
        state: Mapping[str, Tensor],
        tokenizer: Any,
        record: TaskRecord | None,
        folder: Path,
    ) -> None:
        config = architecture.config
        network = type(architecture.model).from_pretrained(
            None, config=config, state_dict=state, dtype=config.dtype or "auto"
        )
        if (folder / "generation_config.json").exists():
            network.generation_config = GenerationConfig.from_pretrained(folder)
        network.register_forward_pre_hook(partial(self._prepare, task), with_kwargs=True)
        network.register_forward_hook(self._release, always_call=True)
        self.tasks.append(task)
        self.networks.append(network)
        self._tokenizers[task] = tokenizer
        if (kind := _kind(task, architecture, record, folder)) is not None:
            self.kinds[task] = kind
        if isinstance(kind, Task):
            self.definitions[task] = kind
            if tokenizer is not None:
                self.definitions[task] = replace(kind, max_length=self.max_length(task))

    def _prepare(self, task: str, network: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> None:
        if self.before_task is not None:
            SWITCHING.acquire()
            self.before_task(task, {**dict(zip(("input_ids", "attention_mask"), inputs, strict=False)), **named})

    def _release(self, *_: Any) -> None:
        if self.before_task is not None:
            SWITCHING.release()

    def _tensors(self, task: str, shared: bool) -> dict[str, Tensor]:
        state = self[task].state_dict(keep_vars=True)
        return {name: state[key] for name, (key, is_shared) in self._places[task].items() if is_shared == shared}

    @property
    def backbone(self) -> dict[str, Tensor]:
        return {name: value for task in self.tasks for name, value in self._tensors(task, shared=True).items()}

    def head(self, task: str) -> dict[str, Tensor]:
        return self._tensors(task, shared=False)

    def features(self, task: str, batch: Mapping[str, Tensor]) -> Tensor:
        network = self[task]
        names = ("input_ids", "attention_mask", "token_type_ids")
        inputs = {name: batch[name].to(network.device) for name in names if batch.get(name) is not None}
        mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))[:, :, None]
        return (network.base_model(**inputs)[0] * mask).sum(1) / mask.sum(1)

    def real_rows(self, layer_input: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        real = batch["attention_mask"].bool()
        return layer_input[real] if layer_input.shape[:-1] == real.shape else layer_input.flatten(0, -2)

    def __getitem__(self, task: str) -> Any:
        return self.networks[self.index(task)]

    def tokenizer(self, task: str) -> Any:
        self.index(task)
        return self._tokenizers[task]

    def _require_tokenizer(self, task: str) -> Any:
        require(self.tokenizer(task) is not None, f"Task '{task}' has no tokenizer. Save one into the model's folder.")
        return self.tokenizer(task)

    def max_length(self, task: str) -> int:
        """The length that the expert was trained with or, if that is not recorded, the network's limit up to 512."""
        recorded = self.definitions[task].max_length if task in self.definitions else None
        return recorded or min(length_limit(self._require_tokenizer(task), self[task]), DEFAULT_MAX_LENGTH)

    def encode(self, task: str, inputs: Sequence[Inputs]) -> Tokens:
        config = self[task].config
        tokens = TEXT.encode(inputs, self._require_tokenizer(task), self.max_length(task))
        # A decoder finds its last real token by this id.
        if config.pad_token_id is None:
            config.pad_token_id = self.tokenizer(task).eos_token_id
        tokens.pad_id = config.pad_token_id or 0
        return tokens

    def outputs(self, task: str, batch: Mapping[str, Tensor]) -> Tensor:
        network = self[task]
        return self.kinds[task].logits(network(**{name: value.to(network.device) for name, value in batch.items()}))


def _kind(name: str, architecture: Architecture, record: TaskRecord | None, origin: object) -> Kind | None:
    """From task.json or, for an expert from elsewhere, from its class and config. None if no kind has its head."""
    if record is not None and "objective" in record:
        return task_from_record(record, origin)
    kinds = (kind for kind in KINDS.values() if architecture.class_name.endswith(f"For{kind.head}"))
    return next(filter(None, (kind.from_config(name, TEXT, architecture.config) for kind in kinds)), None)
