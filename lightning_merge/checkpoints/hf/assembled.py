"""A model that is put together from others' layers, or has another vocabulary, without any of it being written."""

import copy
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from lightning_merge.checkpoints.hf.architecture import Architecture
from lightning_merge.checkpoints.hf.transformer import TransformerCheckpoint
from lightning_merge.checkpoints.side_files import Files, tokenizer_files
from lightning_merge.errors import UserError
from lightning_merge.specs import ALL_ROWS

_LAYER = re.compile(r"(.*?\.)(\d+)(\..*)")


def layer_of(name: str) -> tuple[str, int, str] | None:
    """What comes before a tensor's layer number, that number, and the rest."""
    match = _LAYER.fullmatch(name)
    return (match[1], int(match[2]), match[3]) if match else None


def layer_counts(checkpoint: TransformerCheckpoint) -> dict[str, int]:
    """The number of layers in each stack, by its prefix."""
    counts: dict[str, int] = {}
    for prefix, layer, _ in filter(None, map(layer_of, checkpoint.specs)):
        counts[prefix] = max(counts.get(prefix, 0), layer + 1)
    return counts


class Piece(NamedTuple):
    checkpoint: TransformerCheckpoint
    layers: range | None = None  # None is the whole model


class NewVocabulary(NamedTuple):
    tokenizer: Any
    folder: Path  # where it is saved
    size: int
    read: Callable[[TransformerCheckpoint, str, slice], Tensor]  # rows of one input's tensor, by the new ids


class AssembledCheckpoint(TransformerCheckpoint):
    """The pieces' layers in order. What comes before the layers is the first piece's, and what comes after is the last's."""

    def __init__(self, pieces: Sequence[Piece], vocabulary: NewVocabulary | None) -> None:
        self._first, self._pieces, self._vocabulary = pieces[0].checkpoint, pieces, vocabulary
        first = self._first
        self.source, self.weights, self.stored_config = first.source, first.weights, first.stored_config
        self.trust_remote_code, self.base, self.task, self.unplaced, self.keys = (
            first.trust_remote_code,
            first.base,
            None,
            [],
            {},
        )
        self._layers = [(piece.checkpoint, layer) for piece in pieces for layer in piece.layers or ()]
        self.config = self._config()
        self.architecture = Architecture(self.config, type(first.architecture.model), first.trust_remote_code)
        self.specs, self._origins, owner = {}, {}, first
        for name, slot in self.architecture.slots.items():
            own = name
            if self._layers and (place := layer_of(name)):
                checkpoint, layer = self._layers[place[1]]
                own, owner = f"{place[0]}{layer}{place[2]}", pieces[-1].checkpoint
            else:
                checkpoint = owner
            if own not in checkpoint.specs and slot.optional:
                continue
            spec = checkpoint.specs.get(own)
            start = 1 if slot.spec.per_token and vocabulary else 0
            if spec is None or spec.shape[start:] != slot.spec.shape[start:]:
                found = f"has shape {spec.shape}" if spec else "is absent"
                raise UserError(
                    f"{own} {found} in {checkpoint}, and {first} needs shape {slot.spec.shape}. Their layers cannot be stacked."
                )
            self._origins[name] = checkpoint, own
            self.specs[name] = replace(slot.spec, dtype=spec.dtype, tied_to=spec.tied_to)

    def _config(self) -> Any:
        config = copy.deepcopy(self._first.config)
        if self._vocabulary is not None:
            config.get_text_config().vocab_size = self._vocabulary.size
        if self._layers:
            for key, value in list(vars(config).items()):  # such as layer_types
                if isinstance(value, list) and len(value) == self._first.config.num_hidden_layers and "layer" in key:
                    setattr(config, key, [getattr(checkpoint.config, key)[layer] for checkpoint, layer in self._layers])
            config.num_hidden_layers = len(self._layers)
        return config

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        checkpoint, own = self._origins[self.specs[name].tied_to or name]
        if self._vocabulary is not None and self.specs[name].per_token:
            return self._vocabulary.read(checkpoint, own, rows)
        return checkpoint.read(own, rows)

    def prefetch(self, name: str) -> None:
        checkpoint, own = self._origins[name]
        checkpoint.prefetch(own)

    def files(self) -> list[Path]:
        return [path for piece in self._pieces for path in piece.checkpoint.files()]

    @property
    def tokenizer(self) -> Any:
        return self._vocabulary.tokenizer if self._vocabulary else self._first.tokenizer

    def tokenizer_files(self) -> Files:
        return tokenizer_files(self._vocabulary.folder) if self._vocabulary else self._first.tokenizer_files()

    def other_files(self) -> Files:
        return self._first.other_files()
