"""Texts as token ids."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lightning_merge.tables.columns import Inputs
from lightning_merge.tables.table import BROKEN_TEXT, is_broken_text
from lightning_merge.tasks.examples import Examples

DEFAULT_MAX_LENGTH = 512
ROW_FIELD = "rows"  # in a batch, which of its sequences and tokens belong to each input, if that is not one each
_CHARACTERS_PER_TOKEN = 100
TOKENIZING = threading.Lock()  # a tokenizer keeps its truncation setting between calls, and tasks share one


class Tokens(Examples):
    """Token ids, padded batch by batch."""

    padded = True

    def __init__(self, fields: dict[str, list[list[int]]], pad_id: int, pad_left: bool = False) -> None:
        self.fields, self.pad_id, self._pad_left = fields, pad_id, pad_left
        self.sizes = np.array([len(ids) for ids in fields["input_ids"]], dtype=np.int64)
        self.errors = dict.fromkeys(np.flatnonzero(self.sizes == 0).tolist(), "the text is empty")

    @classmethod
    def encode(cls, tokenizer: Any, inputs: Sequence[Inputs], max_length: int) -> "Tokens":
        # No token is this long, so the cut only saves tokenizing what would be dropped anyway.
        most = _CHARACTERS_PER_TOKEN * max_length
        broken = {index for index, texts in enumerate(inputs) if any(map(is_broken_text, texts))}
        columns = [
            ["" if index in broken else text.strip()[:most] for index, text in enumerate(column)]
            for column in zip(*inputs, strict=True)
        ]
        with TOKENIZING:
            fields = (
                dict(tokenizer(*columns, return_attention_mask=False, verbose=False)) if inputs else {"input_ids": []}
            )
            long = [index for index, ids in enumerate(fields["input_ids"]) if len(ids) > max_length]
            if long:
                cut = tokenizer(
                    *([column[index] for index in long] for column in columns), truncation=True, max_length=max_length
                )
                for name, values in fields.items():
                    for index, ids in zip(long, cut[name], strict=True):
                        values[index] = ids
        tokens = cls(fields, tokenizer.pad_token_id or 0, tokenizer.padding_side == "left")
        tokens.truncated = len(long)
        tokens.errors |= {
            index: "the text is empty" for index, texts in enumerate(inputs) if not "".join(texts).strip()
        }
        tokens.errors |= dict.fromkeys(broken, BROKEN_TEXT)
        return tokens

    def pad_with(self, pad_id: int) -> None:
        self.pad_id = pad_id

    def batch(self, indices: Sequence[int]) -> dict[str, torch.Tensor]:
        sizes = self.sizes[list(indices)]
        mask = np.arange(sizes.max()) < sizes[:, None]
        mask = mask[:, ::-1] if self._pad_left else mask
        batch = {"attention_mask": torch.from_numpy(mask.astype(np.int64))}
        for name, values in self.fields.items():
            padded = np.full(mask.shape, self.pad_id if name == "input_ids" else 0, dtype=np.int64)
            padded[mask] = np.concatenate([values[index] for index in indices])
            batch[name] = torch.from_numpy(padded)
        return batch


class SeparateTexts(Examples):
    """Inputs whose texts each go through the network alone."""

    padded = True

    def __init__(self, tokenizer: Any, inputs: Sequence[Inputs], max_length: int) -> None:
        self.tokens = Tokens.encode(tokenizer, [(text,) for texts in inputs for text in texts], max_length)
        self._width = len(inputs[0]) if inputs else 1
        self.sizes, self.truncated = self.tokens.sizes.reshape(-1, self._width).max(1), self.tokens.truncated
        self.errors = {index // self._width: error for index, error in self.tokens.errors.items()}

    def pad_with(self, pad_id: int) -> None:
        self.tokens.pad_with(pad_id)

    def batch(self, indices: Sequence[int]) -> dict[str, torch.Tensor]:
        texts = [index * self._width + place for index in indices for place in range(self._width)]
        return self.tokens.batch(texts) | {ROW_FIELD: torch.arange(len(texts)).view(-1, self._width)}


def network_inputs(batch: Mapping[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
    return {name: value.to(device) for name, value in batch.items() if name != ROW_FIELD}


def length_limit(tokenizer: Any, network: Any) -> int:
    """The most tokens that a network takes."""
    positions = getattr(network.config.get_text_config(), "max_position_embeddings", None)
    # RoBERTa and its kin start counting positions after the padding id.
    embeddings = getattr(getattr(network.base_model, "embeddings", None), "position_embeddings", None)
    if positions and getattr(embeddings, "padding_idx", None) is not None:
        positions -= embeddings.padding_idx + 1  # type: ignore[union-attr]
    return positions or min(tokenizer.model_max_length, DEFAULT_MAX_LENGTH)
