"""The layout of a merged transformers model."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.checkpoints.hf.side_file_sources import TOKEN_IDS, SideFileSources
from lightning_merge.checkpoints.hf.transformer import TransformerCheckpoint
from lightning_merge.checkpoints.hf.vocabulary import Vocabulary
from lightning_merge.checkpoints.layout import HEADS, Layout
from lightning_merge.errors import UserError, require, warn
from lightning_merge.storage import write_json

# Settings that make another architecture without changing any shape.
_MUST_MATCH = ("model_type", "num_attention_heads")


class TransformerLayout(Layout):
    base: TransformerCheckpoint
    experts: Mapping[str, TransformerCheckpoint]

    def __init__(self, base: TransformerCheckpoint, experts: Mapping[str, Checkpoint]) -> None:
        super().__init__(base, experts)
        for task, expert in experts.items():
            require(
                isinstance(expert, TransformerCheckpoint),
                f"Expert '{task}' ({expert}) is not a transformers model, and the base ({base}) is.",
            )
            self._check_fit(task)
        self.head_is_shared = self._shares_head()
        slots = base.architecture.slots if self.head_is_shared else base.architecture.backbone
        self.vocabulary = Vocabulary(base, self.experts)
        self._common_rows: dict[str, int] = {}
        inputs = [base, *self.experts.values()]
        names = [name for name in slots if name in base.specs]
        tied = {name for name in names if all(name in each.specs and each.specs[name].tied_to for each in inputs)}
        self.unties = any(base.specs[name].tied_to and name not in tied for name in names)
        for name in names:
            if self.unties or name not in tied:
                self._share(name, slots[name].key)
        require(
            self.shared, f"{base} has no weights that transformers' {base.architecture.backbone_class.__name__} uses."
        )
        for task in experts:
            self.heads[task] = self._head_names(task)
        self.pooler = [
            name for name, slot in base.architecture.backbone.items() if slot.in_pooler and name in self.shared
        ]
        self.sources = SideFileSources(base, self.experts, self.vocabulary.tokenizer_source())

    def _check_fit(self, task: str) -> None:
        base, expert = self.base, self.experts[task]
        for name, spec in base.specs.items():
            if name in expert.specs and not spec.head:
                start = 1 if spec.per_token else 0
                if expert.specs[name].shape[start:] != spec.shape[start:]:
                    raise self.shape_error(task, name)
        for key in _MUST_MATCH:
            ours, theirs = (getattr(each.config.get_text_config(), key, None) for each in (base, expert))
            require(
                ours == theirs,
                f"{key} is {theirs} in expert '{task}' ({expert}), but {ours} in the base ({base}). "
                f"That is another architecture. {self._example(task)}",
            )
        for checkpoint, other in ((expert, base), (base, expert)):
            checkpoint.require_complete(heads=checkpoint is expert)
            for name, slot in checkpoint.architecture.slots.items():
                if not slot.spec.head and not slot.optional and name not in other.architecture.backbone:
                    raise self.shape_error(task, name)
        if expert.unplaced:
            warn(
                f"Expert '{task}' ({expert}) stores {', '.join(expert.unplaced[:4])}, which its class "
                f"{expert.architecture.class_name} does not use. They are left out of the merged model."
            )

    def _example(self, task: str) -> str:
        name = next((name for name in self.base.specs if name not in self.experts[task].specs), None)
        return str(self.shape_error(task, name)) if name else "Every expert must be fine-tuned from --base."

    def _shares_head(self) -> bool:
        base = self.base
        model = base.architecture.model
        if base.missing(heads=True) or any(
            e.architecture.class_name != base.architecture.class_name for e in self.experts.values()
        ):
            return False
        if model.get_output_embeddings() is not None or not any(spec.head for spec in base.specs.values()):
            return True
        # Equal shapes do not make two classifiers the same. Equal, named labels do.
        labels = base.config.id2label
        named = any(label != f"LABEL_{index}" for index, label in labels.items())
        return named and all(e.config.id2label == labels and e.task is None for e in self.experts.values())

    def _share(self, name: str, key: str) -> None:
        spec = replace(self.base.specs[name], tied_to=None)
        having = {task: expert for task, expert in self.experts.items() if name in expert.specs}
        unlike = next((task for task, expert in having.items() if expert.specs[name].shape != spec.shape), None)
        common = self.vocabulary.common_rows(name) if spec.per_token and len(having) == len(self.experts) else None
        if common is not None:
            self._common_rows[name] = common
            rows = max(each.specs[name].rows for each in (self.base, *having.values()))
            spec = replace(spec, shape=(rows, *spec.shape[1:]))
        elif unlike is not None:
            hint = " If it added tokens, save the tokenizers beside both models." if spec.per_token else ""
            raise UserError(f"{self.shape_error(unlike, name)}{hint}")
        self.shared[name], self.keys[name] = spec, key

    def _head_names(self, task: str) -> list[str]:
        """What the expert's class needs and the merged weights do not give it."""
        expert = self.experts[task]
        names = []
        for name, slot in expert.architecture.slots.items():
            if name not in expert.specs or expert.specs[name].tied_to is not None:
                continue
            if name not in self.shared or any(name not in each.specs for each in self.experts.values()):
                require(
                    not slot.spec.per_token or self.vocabulary_size in (None, slot.spec.rows),
                    f"Expert '{task}' keeps its own {name} for {slot.spec.rows} tokens, but the merged vocabulary has "
                    f"{self.vocabulary_size}. Resize that expert's embeddings to match.",
                )
                names.append(name)
        return names

    @cached_property
    def is_generative(self) -> bool:
        return self.head_is_shared and self.base.architecture.model.can_generate()

    @property
    def vocabulary_size(self) -> int | None:
        return next((self.shared[name].rows for name in self._common_rows), None)

    def merged_rows(self, name: str) -> int:
        return self._common_rows.get(name, self.shared[name].rows)

    def extra_rows(self, name: str) -> Tensor | None:
        start = self.merged_rows(name)
        return self.vocabulary.extra_rows(name, start) if start < self.shared[name].rows else None

    def write_files(self, folder: Path, dtype: torch.dtype) -> None:
        sources = self.sources
        config = self._config(sources.config, dtype)
        architecture = self.base.architecture
        config.architectures = [
            architecture.class_name if self.head_is_shared else architecture.backbone_class.__name__
        ]
        for key in TOKEN_IDS:
            if hasattr(sources.generation.config, key):
                setattr(config, key, getattr(sources.generation.config, key))
        write_json(folder / "config.json", sources.config.stored_config.patched(config))
        sources.write_shared_files(folder)
        for task, expert in self.experts.items():
            write_json(folder / HEADS / task / "config.json", expert.stored_config.patched(self._config(expert, dtype)))
            sources.write_own_files(expert, folder / HEADS / task)

    def _config(self, checkpoint: TransformerCheckpoint, dtype: torch.dtype) -> PreTrainedConfig:
        config = copy.deepcopy(checkpoint.config)
        config.dtype = dtype
        config.architectures = [checkpoint.architecture.class_name]
        for name in list(self._common_rows)[:1]:
            if checkpoint.specs[name].rows != self.shared[name].rows:
                config.get_text_config().vocab_size = self.vocabulary_size
        if self.unties or any(spec.tied_to and name in self.shared for name, spec in checkpoint.specs.items()):
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        return config
