"""A fine-tune of only the language model of a multimodal base, seen as the whole model."""

import copy
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor
from transformers import PreTrainedConfig

from lightning_merge.checkpoints.hf.model_config import differences
from lightning_merge.checkpoints.hf.transformer import TransformerCheckpoint
from lightning_merge.errors import require
from lightning_merge.specs import ALL_ROWS


def is_text_only(expert: TransformerCheckpoint, base: TransformerCheckpoint) -> bool:
    text = base.config.get_text_config()
    return text is not base.config and expert.config.model_type == text.model_type != base.config.model_type


class TextOnlyCheckpoint(TransformerCheckpoint):
    base: TransformerCheckpoint

    def __init__(self, text: TransformerCheckpoint, base: TransformerCheckpoint) -> None:
        text.require_complete(heads=True)
        self._text = text
        self._names: dict[str, str] = {}  # canonical name in the whole model → in the language model
        super().__init__(text.source, text.weights, text.trust_remote_code, base)

    def _find_config(self) -> PreTrainedConfig:
        self.stored_config = self.base.stored_config
        config, own = copy.deepcopy(self.base.config), self._text.config
        text = config.get_text_config()
        for key in ("vocab_size", *differences(text, own, type(self._text.architecture.model))):
            setattr(text, key, getattr(own, key, None))
        return config

    def _place_tensors(self) -> None:
        self.unplaced = self._text.unplaced
        self.specs = dict(self.base.specs)
        for own, slot in self._text.architecture.slots.items():
            name = self.architecture.find_in_language_model(slot.key)
            require(
                name is not None or own not in self._text.specs,
                f"{self} fine-tunes the language model of {self.base}, whose class {self.architecture.class_name} has no "
                f"place for its {slot.key}. Give the language model alone as --base.",
            )
            if name is not None and own in self._text.specs:
                self._names[name] = own
        whole_name = {own: name for name, own in self._names.items()}
        for name, own in self._names.items():
            stored, spec = self._text.specs[own], self.architecture.slots[name].spec
            self.specs[name] = replace(
                spec, shape=stored.shape, dtype=stored.dtype, tied_to=whole_name.get(stored.tied_to or "")
            )

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        return self._text.read(self._names[name], rows) if name in self._names else self.base.read(name, rows)

    def parts(self, name: str) -> Iterator[Tensor]:
        return super().parts(name) if name in self._names else iter(())
