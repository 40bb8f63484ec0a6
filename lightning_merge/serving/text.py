"""transformers models that share one backbone."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from lightning_merge.checkpoints.hf.architecture import Architecture
from lightning_merge.checkpoints.hf.classes import class_for
from lightning_merge.checkpoints.hf.loading import load_network
from lightning_merge.checkpoints.hf.model_config import differences
from lightning_merge.checkpoints.hf.transformer import TransformerCheckpoint
from lightning_merge.checkpoints.side_files import Files, sentence_files
from lightning_merge.checkpoints.task_record import TaskRecord
from lightning_merge.errors import UserError, require
from lightning_merge.reporting import note
from lightning_merge.serving.model import SWITCHING, MultiTaskModel
from lightning_merge.serving.one_pass import OnePass
from lightning_merge.serving.pooling import Pooling
from lightning_merge.store.head import TransformerHead
from lightning_merge.store.merged import MergedFolder
from lightning_merge.tables.columns import Inputs
from lightning_merge.tasks.examples import Examples
from lightning_merge.tasks.registry import task_from_record
from lightning_merge.tasks.task import KINDS, Task
from lightning_merge.tasks.text.modality import TEXT
from lightning_merge.tasks.text.tokens import DEFAULT_MAX_LENGTH, Tokens, length_limit, network_inputs


class TextModel(MultiTaskModel):
    """`model[task]` is that task's ordinary transformers model. The backbone's tensors exist once."""

    modality = TEXT

    def __init__(self) -> None:
        super().__init__()
        self.networks = nn.ModuleList()
        self.poolings = nn.ModuleDict()  # of the tasks without a head, by their number
        self._groups: dict[str, int] = {}  # equal where the configs make the backbone compute the same
        self._passes: dict[tuple[str, ...], OnePass] = {}
        self._tokenizers: dict[str, Any] = {}
        # Canonical name → the tensor's name in a network, and whether all tasks share it.
        self._places: dict[str, dict[str, tuple[str, bool]]] = {}

    @classmethod
    def of_merged(cls, merged: MergedFolder, router: Mapping[str, Any] | None = None) -> Self:
        model = cls()
        shared: dict[str, Tensor] = {}
        apart = []  # the tasks with tensors of their own before the pooler, which can share no pass
        for task in merged.tasks:
            head = cast(TransformerHead, merged.head(task))
            state = {}
            for key, spec in head.specs().items():
                if head.is_shared(spec) and spec.name not in shared:
                    shared[spec.name] = head.read(spec)
                state[key] = shared[spec.name] if head.is_shared(spec) else head.read(spec)
            model._add(
                task, head.architecture, state, head.tokenizer, head.task, head.folder, sentence_files(head.folder)
            )
            names = {head.architecture.find(key): key for key in model[task].state_dict()}
            specs = [spec for spec in head.specs().values() if spec.name in names]
            model._places[task] = {spec.name: (names[spec.name], head.is_shared(spec)) for spec in specs}
            slots = head.architecture.backbone
            if any(name in slots and not slots[name].in_pooler for name in head.weights.tensors):
                apart.append(task)
        model._groups |= {task: -1 - number for number, task in enumerate(apart)}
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
        model._add(
            name, expert.architecture, state, tokenizer, expert.task, expert.source.folder, expert.sentence_files()
        )
        return model

    @classmethod
    def task_of(cls, name: str, expert: TransformerCheckpoint) -> Task | None:
        return _task(name, expert.architecture, expert.task, expert)

    @classmethod
    def task_of_head(cls, head: TransformerHead) -> Task | None:
        return _task(head.name, head.architecture, head.task, head.folder)

    @classmethod
    def can_align(cls, name: str, expert: TransformerCheckpoint) -> bool:
        task = _task(name, expert.architecture, None, expert)
        return not expert.config.is_encoder_decoder and task is not None and bool(task.head)

    def _add(
        self,
        task: str,
        architecture: Architecture,
        state: Mapping[str, Tensor],
        tokenizer: Any,
        record: TaskRecord | None,
        folder: Path,
        modules: Files,
    ) -> None:
        config = architecture.config
        network = load_network(type(architecture.model), config=config, state_dict=state, dtype=config.dtype or "auto")
        if (folder / "generation_config.json").exists():
            network.generation_config = GenerationConfig.from_pretrained(folder)
        network.register_forward_pre_hook(partial(self._prepare, task), with_kwargs=True)
        network.register_forward_hook(self._release, always_call=True)
        alike = (
            other for other in self.tasks if not differences(self[other].config, config, architecture.backbone_class)
        )
        self._groups[task] = next((self._groups[other] for other in alike), len(self.tasks))
        self.tasks.append(task)
        self.networks.append(network)
        self._tokenizers[task] = tokenizer
        definition = _task(task, architecture, record, folder)
        if definition is not None and not definition.head:
            definition = self._with_pooling(definition, modules)
        if definition is not None:
            self.definitions[task] = definition
            if tokenizer is not None:
                self.definitions[task] = replace(definition, max_length=self.max_length(task))

    def _with_pooling(self, task: Task, modules: Files) -> Task | None:
        try:
            pooling = self.poolings[str(self.index(task.name))] = Pooling(modules)
        except UserError as error:
            note(f"'{task.name}' can be exported but gives no embeddings here: {error}.")
            return None
        tokenizer = self.tokenizer(task.name)
        limit = tokenizer and min(tokenizer.model_max_length, length_limit(tokenizer, self[task.name]))
        return replace(task, max_length=pooling.max_length or limit)  # as sentence-transformers cuts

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

    def unshare(self, names: Collection[str]) -> list[Tensor]:
        """Moves a copy of each of these shared tensors into every task's head, and returns the copies."""
        copies: list[Tensor] = []
        for task, places in self._places.items():
            for name in (name for name in names if name in places and places[name][1]):
                key = places[name][0]
                module, _, leaf = key.rpartition(".")
                copies.append(nn.Parameter(self[task].get_parameter(key).detach().clone()))
                setattr(self[task].get_submodule(module), leaf, copies[-1])
                places[name] = key, False
        return copies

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
        """The length that the expert was trained with or, if that is not recorded, the network's limit up to its kind's."""
        recorded = self.definitions[task].max_length if task in self.definitions else None
        longest = self.definitions[task].longest if task in self.definitions else DEFAULT_MAX_LENGTH
        return recorded or min(length_limit(self._require_tokenizer(task), self[task]), longest)

    def encode(self, task: str, inputs: Sequence[Inputs]) -> Examples:
        if task not in self.definitions:
            return self.tokens(task, inputs)
        return self._padded(
            task, self.definitions[task].encode(inputs, self._require_tokenizer(task), self.max_length(task))
        )

    def tokens(self, task: str, inputs: Sequence[Inputs]) -> Tokens:
        """One sequence for each input, cut to the length limit, whatever the kind of task."""
        return self._padded(task, TEXT.encode(inputs, self._require_tokenizer(task), self.max_length(task)))

    def _padded(self, task: str, examples: Any) -> Any:
        examples.pad_with(self.pad_id(task))
        return examples

    def pad_id(self, task: str) -> int:
        config = self[task].config
        if config.pad_token_id is None:  # a decoder finds its last real token by this id
            config.pad_token_id = self._require_tokenizer(task).eos_token_id
        return config.pad_token_id or 0

    def encoding_of(self, task: str) -> Hashable:
        return id(self.tokenizer(task)), self.max_length(task), self.pad_id(task), type(self.definition(task)).encode

    def logits(self, task: str, inputs: Mapping[str, Tensor], network: Any = None) -> Tensor:
        """For each sequence. `network` stands in for the task's own."""
        logits = self.definition(task).logits((network or self[task])(**inputs))
        place = str(self.index(task))
        return self.poolings[place](logits, inputs["attention_mask"]) if place in self.poolings else logits

    def outputs(self, task: str, batch: Mapping[str, Tensor], network: Any = None) -> Tensor:
        return self.definition(task).per_row(
            self.logits(task, network_inputs(batch, self[task].device), network), batch
        )

    def one_pass(self, tasks: Sequence[str]) -> OnePass:
        groups: Mapping[str, Hashable] = self._groups if self.before_task is None else {task: task for task in tasks}
        return OnePass({task: self[task] for task in tasks}, {task: groups[task] for task in tasks})

    def runner_of(self, tasks: Sequence[str]) -> Callable[[Mapping[str, Any]], dict[str, Tensor]]:
        if (key := tuple(tasks)) not in self._passes:
            self._passes[key] = self.one_pass(tasks)

        def run(batches: Mapping[str, Any]) -> dict[str, Tensor]:
            networks = self._passes[key].networks()
            return {task: self.outputs(task, batch, networks[task]) for task, batch in batches.items()}

        return run


def _task(name: str, architecture: Architecture, record: TaskRecord | None, origin: object) -> Task | None:
    """From task.json or, for an expert from elsewhere, from its class and config. None if no kind has its head."""
    if record is not None and "objective" in record:
        return task_from_record(record, origin)
    config, cls = architecture.config, architecture.class_name

    def has_head(kind: type[Task]) -> bool:
        if kind.generates:  # such a class may be called otherwise, as GPT-2's is
            return (
                type(architecture.model) is class_for(f"AutoModelFor{kind.head}", config)
                and not config.is_encoder_decoder
            )
        return (
            cls.endswith(f"For{kind.head}")
            if kind.head
            else cls == architecture.backbone_class.__name__ and not config.is_encoder_decoder
        )

    return next(filter(None, (kind.from_config(name, TEXT, config) for kind in KINDS.values() if has_head(kind))), None)
