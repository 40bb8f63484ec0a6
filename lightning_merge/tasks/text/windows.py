"""Texts of any length, for the heads that answer with places in the text. A long text is read in overlapping windows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_merge.errors import require
from lightning_merge.tables.columns import Inputs
from lightning_merge.tables.table import BROKEN_TEXT, is_broken_text
from lightning_merge.tasks.examples import PADDING, Examples
from lightning_merge.tasks.text.tokens import ROW_FIELD, TOKENIZING, Tokens

MAX_CHARACTERS = 100_000

_OVERLAP = 0.25  # of the room that a window has for the text


class Places(NamedTuple):
    """Some of an input's tokens, each with the characters that it stands for."""

    windows: np.ndarray
    positions: np.ndarray
    offsets: np.ndarray  # (tokens, 2), into the input's last text


# Takes an input, its last text's tokens, and the other tokens of its first window. Returns those that get an output.
Chooser = Callable[[Inputs, Places, Places], Places]


class Windows(Examples):
    """An input's last text is split over windows, and its first, if it has two, is repeated in each."""

    padded = True

    def __init__(self, tokenizer: Any, inputs: Sequence[Inputs], max_length: int, choose: Chooser) -> None:
        require(tokenizer.is_fast, "This tokenizer cannot give a token's place in the text. Save a tokenizer.json.")
        self.inputs, self.errors = inputs, {}
        self._windows: list[range] = []
        self._places: list[Places | None] = []
        fields: dict[str, list[list[int]]] = {"input_ids": []}
        for index, texts in enumerate(inputs):
            encoded = _unusable(texts) or _encode(tokenizer, texts, max_length)
            first = len(fields["input_ids"])
            if isinstance(encoded, str):
                self.errors[index] = encoded
            else:
                for name in encoded.keys() - {"offset_mapping", "overflow_to_sample_mapping"}:
                    fields.setdefault(name, []).extend(encoded[name])
            self._windows.append(range(first, len(fields["input_ids"])))
            self._places.append(None if isinstance(encoded, str) else choose(texts, *_places(encoded, texts)))
        self.tokens = Tokens(fields, tokenizer.pad_token_id or 0, tokenizer.padding_side == "left")
        self.sizes = np.array([self.tokens.sizes[own].sum() for own in self._windows], dtype=np.int64)

    def pad_with(self, pad_id: int) -> None:
        self.tokens.pad_with(pad_id)

    def inference_batches(self, batch_size: int) -> list[list[int]]:
        """Of about `batch_size` windows, however many inputs those are."""
        order = sorted(self.usable(), key=lambda index: -self.sizes[index])
        counts = np.array([len(self._windows[index]) for index in order], dtype=np.int64)
        starts = np.flatnonzero(np.diff((np.cumsum(counts) - counts) // batch_size)) + 1
        return [part.tolist() for part in np.split(np.array(order), starts) if len(part)]

    def batch(self, indices: Sequence[int]) -> dict[str, Tensor]:
        batch = self.tokens.batch([window for index in indices for window in self._windows[index]])
        mask = batch["attention_mask"].numpy()
        origins = np.arange(len(mask)) * mask.shape[1] + mask.argmax(1)  # of each window's first real token
        places: Any = [self._places[index] for index in indices]
        table, first = np.full((len(indices), max(len(own.offsets) for own in places), 3), -1), 0
        for row, index, own in zip(table, indices, places, strict=True):
            row[: len(own.offsets)] = np.column_stack([origins[first + own.windows] + own.positions, own.offsets])
            first += len(self._windows[index])
        return batch | {ROW_FIELD: torch.from_numpy(table)}


def stitch(logits: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
    """A row for each input, which holds each chosen token's logits and then its two offsets."""
    table = batch[ROW_FIELD].to(logits.device)
    chosen = torch.cat([logits.float().flatten(0, 1)[table[:, :, 0]], table[:, :, 1:]], dim=2)
    return chosen.masked_fill(table[:, :, :1] < 0, PADDING).flatten(1)


def unstitch(outputs: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The logits (rows, tokens, width) and the offsets (rows, tokens, 2) in rows from `stitch`."""
    tokens = outputs.unflatten(1, (-1, width + 2))
    return tokens[:, :, :width], tokens[:, :, width:].long()


def _unusable(texts: Inputs) -> str | None:
    if any(map(is_broken_text, texts)):
        return BROKEN_TEXT
    if not all(text.strip() for text in texts):
        return "the text is empty"
    return f"the text has over {MAX_CHARACTERS:,} characters" if sum(map(len, texts)) > MAX_CHARACTERS else None


def _encode(tokenizer: Any, texts: Inputs, max_length: int) -> Any:
    """The tokenizer's windows, or why there are none."""
    texts = tuple(text.strip() for text in texts)
    with TOKENIZING:
        repeated = len(tokenizer.tokenize(texts[0])) if len(texts) == 2 else 0
        room = max_length - repeated - tokenizer.num_special_tokens_to_add(pair=len(texts) == 2)
        if room < 2:
            return f"the first text leaves no room for the second in {max_length} tokens"
        encoded = tokenizer(
            *texts,
            truncation="only_second" if len(texts) == 2 else True,
            max_length=max_length,
            stride=int(_OVERLAP * room),
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
            return_attention_mask=False,
        )
    return encoded if len(texts) - 1 in encoded.sequence_ids(0) else "the text is empty"


def _places(encoded: Any, texts: Inputs) -> tuple[Places, Places]:
    """Each token of the last text once, from the window where it is furthest from an edge. Then the other tokens."""
    last, stripped = len(texts) - 1, len(texts[-1]) - len(texts[-1].lstrip())
    inside = [np.flatnonzero([owner == last for owner in each.sequence_ids]) for each in encoded.encodings]
    overlap = int(_OVERLAP * len(inside[0]))
    kept = [
        own[overlap // 2 * (number > 0) : len(own) - (overlap - overlap // 2) * (number < len(inside) - 1)]
        for number, own in enumerate(inside)
    ]
    offsets = [np.array(every)[own] + stripped for every, own in zip(encoded["offset_mapping"], kept, strict=True)]
    windows = np.repeat(np.arange(len(kept)), list(map(len, kept)))
    others = np.setdiff1d(np.arange(len(encoded["input_ids"][0])), inside[0])
    return (
        Places(windows, np.concatenate(kept), np.concatenate(offsets)),
        Places(np.zeros_like(others), others, np.full((len(others), 2), -1)),
    )
