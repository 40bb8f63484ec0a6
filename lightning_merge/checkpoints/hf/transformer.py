"""A transformers checkpoint: a folder, a Hub model, a weight file or one of our Lightning checkpoints."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.checkpoints.hf.architecture import Architecture, Slot, model_class, read_config
from lightning_merge.checkpoints.hf.model_config import StoredConfig
from lightning_merge.checkpoints.side_files import (
    GENERATION_FILE,
    Files,
    has_vocabulary,
    other_files,
    sentence_files,
    tokenizer_files,
)
from lightning_merge.checkpoints.source import Source
from lightning_merge.checkpoints.tensor_files import Weights
from lightning_merge.errors import UserError, first_line, require
from lightning_merge.specs import ALL_ROWS, Role, TensorSpec
from lightning_merge.storage import read_json


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    """None if the folder has no vocabulary: transformers would make up an empty tokenizer."""
    if not has_vocabulary(folder):
        return None
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # tokenizers raises bare Exceptions
        raise UserError(f"The tokenizer in {folder} cannot be read: {first_line(error)}") from error


class TransformerCheckpoint(Checkpoint):
    stored_config: StoredConfig
    leads = False  # as a base: whether its tokenizer and generation settings win over the experts'

    def __init__(
        self, source: Source, weights: Weights, trust_remote_code: bool, base: "TransformerCheckpoint | None" = None
    ) -> None:
        super().__init__(source, weights)
        self.trust_remote_code, self.base = trust_remote_code, base
        self.config = self._find_config()
        self.architecture = Architecture(self.config, model_class(self.config, trust_remote_code), trust_remote_code)
        self.needs_base = base is not None and self.stored_config is base.stored_config and not weights.description
        self.unplaced: list[str] = []  # stored weights that the class has no place for
        self._fused_keys: dict[str, str] = {}  # the name of a fused tensor in memory → its key on disk
        self._transposed_stacks: set[str] = set()  # stacks whose last two axes are stored the other way round
        self._compared_values = False
        self._place_tensors()

    @property
    def is_plain(self) -> bool:
        is_special = self.trust_remote_code or type(self) is not TransformerCheckpoint
        return not (is_special or self._fused_keys or self._transposed_stacks or self._compared_values)

    def _find_config(self) -> PreTrainedConfig:
        """Sets `stored_config` too."""
        base, path = self.base, self.source.folder / "config.json"
        if self.weights.description is not None:
            config = AutoConfig.for_model(**self.weights.description["config"])
            self.stored_config = base.stored_config if base else StoredConfig(config.to_diff_dict(), config)
            return config
        if path.exists():
            raw = read_json(path)
            require(
                not raw.get("quantization_config"),
                f"{path} describes quantized weights. Use the unquantized checkpoint.",
            )
            self.stored_config = StoredConfig(raw, read_config(self.source.folder, self.trust_remote_code))
            return self.stored_config.parsed
        foreign = [key for key in self.weights.tensors if base is None or not base.architecture.knows(key)]
        if base is None or foreign:
            raise UserError(
                f"{self} is not a molecular GIN or GCN, and has no config.json beside it to say what "
                f"{', '.join(foreign[:3])} belong to. If it is a transformers model, save it with save_pretrained()."
            )
        self.stored_config = base.stored_config
        return base.config

    def _place_tensors(self) -> None:
        architecture = self.architecture
        slots = {**architecture.backbone, **architecture.slots}
        for key, stored in self.weights.tensors.items():
            if (name := architecture.find(key)) is not None:
                self._place(name, key, slots[name].spec)
            elif architecture.is_stale(key):
                continue
            elif (fused := architecture.fused.find(key)) is not None:
                self._check_stored(key, architecture.fused.shapes[fused], must_be_floating=True)
                self._fused_keys[fused] = key
            elif stored.dtype.is_floating_point:
                self.unplaced.append(key)
        for name, recipe in architecture.fused.recipes.items() if self._fused_keys else ():
            if name not in self.keys and self._fused_keys.keys() >= set(recipe.sources):
                dtype = self.weights.tensors[self._fused_keys[recipe.sources[0]]].dtype
                self.specs[name] = replace(slots[name].spec, dtype=dtype)
        self._resolve_ties(slots)

    def _place(self, name: str, key: str, expected: TensorSpec) -> None:
        require(name not in self.keys, f"{self} holds {name} twice, as {self.keys.get(name)} and {key}. Remove one.")
        shape = expected.shape
        if (
            expected.role is Role.STACK
            and self.weights.tensors[key].shape != shape
            and self.architecture.may_be_transposed(key)
        ):
            shape = (shape[0], shape[2], shape[1])
            self._transposed_stacks.add(name)
        self._check_stored(key, shape, expected.dtype.is_floating_point and expected.role is not Role.BUFFER)
        self.keys[name] = key

    def _check_stored(self, key: str, shape: tuple[int, ...], must_be_floating: bool) -> None:
        stored = self.weights.tensors[key]
        require(
            stored.dtype.is_floating_point or not must_be_floating,
            f"{stored.file.path} holds quantized weights ({key} is {stored.dtype}). Use the unquantized checkpoint.",
        )
        require(
            stored.shape == shape,
            f"{key} has shape {stored.shape} in {stored.file.path}, but {shape} by the config. "
            "The weights and config.json belong to different models.",
        )

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        if name in self.keys:
            tensor = super().read(name, rows)
            return tensor.mT.contiguous() if name in self._transposed_stacks else tensor
        piece = self.architecture.fused.read(name, lambda fused, at: self.weights.read(self._fused_keys[fused], at))
        return piece[rows].clone(memory_format=torch.contiguous_format)

    def _resolve_ties(self, slots: Mapping[str, Slot]) -> None:
        for name, slot in slots.items():
            if slot.spec.tied_to is not None and name in self.keys:
                self.keys.setdefault(slot.spec.tied_to, self.keys[name])
        for name, slot in slots.items():
            spec = slot.spec
            if spec.tied_to in self.keys:
                self.keys.setdefault(name, self.keys[spec.tied_to])
                # from_pretrained leaves two different stored tensors untied, whatever the config says.
                if not self._same_values(name, spec.tied_to, slot):
                    spec = replace(spec, tied_to=None)
            if name in self.keys:
                self.specs[name] = replace(spec, dtype=self.weights.tensors[self.keys[name]].dtype)

    def _same_values(self, name: str, other: str, slot: Slot) -> bool:
        if self.keys[name] == self.keys[other]:
            return True
        self._compared_values = True
        return all(torch.equal(self.read(name, rows), self.read(other, rows)) for rows in slot.spec.row_blocks())

    def missing(self, heads: bool) -> list[str]:
        """Tensors that the class needs and the files lack."""
        slots = self.architecture.slots.items()
        return [n for n, slot in slots if n not in self.specs and not slot.optional and (heads or not slot.spec.head)]

    def require_complete(self, heads: bool) -> None:
        for name in self.missing(heads):
            stored_as = (
                f" It holds {self.unplaced[0]}, which {self.architecture.class_name} does not have."
                if self.unplaced
                else ""
            )
            raise UserError(
                f"{self.source.weights} lacks {name}.{stored_as} Save the whole, unwrapped model with save_pretrained()."
            )

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.source.folder, self.trust_remote_code)

    def tokenizer_files(self) -> Files:
        """An expert without a vocabulary of its own was trained with the base's."""
        inherited = {} if self.base is None or has_vocabulary(self.source.folder) else self.base.tokenizer_files()
        return inherited | tokenizer_files(self.source.folder)

    def other_files(self) -> Files:
        inherited = {} if self.base is None else self.base.other_files()
        if self.base is not None and self.stored_config is not self.base.stored_config:
            inherited.pop(GENERATION_FILE, None)  # transformers makes one from the expert's own config
        return inherited | other_files(self.source.folder, self.trust_remote_code)

    def sentence_files(self) -> Files:
        """sentence-transformers' modules: its own, or the base's if it put no other head on the backbone."""
        own = sentence_files(self.source.folder)
        same_class = self.base is not None and self.base.architecture.class_name == self.architecture.class_name
        return own or (self.base.sentence_files() if self.base is not None and same_class else {})
