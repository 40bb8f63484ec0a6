"""One vocabulary for a merged model, when experts added tokens or padded their embeddings."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_merge.checkpoints.hf.transformer import TransformerCheckpoint
from lightning_merge.errors import UserError, warn

_FIX = "Experts must agree on token ids: add all new tokens to the base's tokenizer before fine-tuning."


class Vocabulary:
    """Checks that an id means one token in every input, so that rows line up."""

    def __init__(self, base: TransformerCheckpoint, experts: Mapping[str, TransformerCheckpoint]) -> None:
        self.inputs = [base, *experts.values()]
        owners = ["the base", *(f"expert '{task}'" for task in experts)]
        vocabularies: list[dict[str, int]] = [
            each.tokenizer.get_vocab() if each.tokenizer is not None else {} for each in self.inputs
        ]
        # How many tokens each input knows, or None without a tokenizer.
        self.sizes = [max(tokens.values()) + 1 if tokens else None for tokens in vocabularies]
        if any(tokens and tokens != vocabularies[0] for tokens in vocabularies[1:]):
            _check_ids(dict(zip(owners, vocabularies, strict=True)))

    def common_rows(self, name: str) -> int | None:
        """How many leading rows mean the same in every input. None if the tokenizers cannot explain the shapes."""
        rows = [checkpoint.specs[name].rows for checkpoint in self.inputs]
        known = self.sizes[0]
        if len(set(rows)) == 1 and (known is None or all((size or 0) <= known for size in self.sizes)):
            return rows[0]
        if known is None or min(rows) < min(known, rows[0]):
            return None
        if any(size is None and count > rows[0] for size, count in zip(self.sizes, rows, strict=True)):
            return None
        return min(known, rows[0])

    def extra_rows(self, name: str, start: int) -> Tensor:
        """A new token's row is the mean over the experts that have the token. Padding is the first input's to have it."""
        tails = [checkpoint.read(name, slice(start, None)).float() for checkpoint in self.inputs]
        rows = tails[0].new_zeros(max(map(len, tails)), *tails[0].shape[1:])
        for tail in reversed(tails):
            rows[: len(tail)] = tail
        total, owners = torch.zeros_like(rows), torch.zeros(len(rows), *[1] * (rows.ndim - 1))
        for tail, size in zip(tails[1:], self.sizes[1:], strict=True):
            owned = tail[: max(0, (size or 0) - start)]
            total[: len(owned)] += owned
            owners[: len(owned)] += 1
        return torch.where(owners > 0, total / owners.clamp(min=1), rows)

    def tokenizer_source(self) -> TransformerCheckpoint:
        """The input whose tokenizer the merged model gets: the largest.

        Among equals, that is an expert's if it brings a chat template or all experts changed it alike, and else the base's.
        """
        largest = max(size or 0 for size in self.sizes)
        candidates = [each for each, size in zip(self.inputs, self.sizes, strict=True) if (size or 0) == largest]
        if self.inputs[0].leads and candidates[0] is self.inputs[0]:
            return self.inputs[0]
        base_template = _template(self.inputs[0].tokenizer)
        retrained = [each for each in candidates if _template(each.tokenizer) not in (None, base_template)]
        first, *others = (tokenizer_settings(each.tokenizer) for each in self.inputs[1:])
        agreed = first not in (None, tokenizer_settings(self.inputs[0].tokenizer)) and all(
            each == first for each in others
        )
        donor = (retrained or [each for each in candidates if agreed and each is self.inputs[1]] or candidates)[0]
        if any(_template(each.tokenizer) not in (None, _template(donor.tokenizer)) for each in self.inputs[1:]):
            warn(
                f"The experts have different chat templates. The merged model gets that of {donor}; export gives each its own."
            )
        return donor


def _check_ids(vocabularies: Mapping[str, Mapping[str, int]]) -> None:
    token_at: dict[int, tuple[str, str]] = {}
    id_of: dict[str, tuple[int, str]] = {}
    for owner, tokens in vocabularies.items():
        for token, index in tokens.items():
            other, other_owner = token_at.setdefault(index, (token, owner))
            if other != token and other_owner != owner:
                raise UserError(f"Token id {index} is {other!r} in {other_owner}, but {token!r} in {owner}. {_FIX}")
            other_index, other_owner = id_of.setdefault(token, (index, owner))
            if other_index != index:
                raise UserError(f"{token!r} has id {other_index} in {other_owner}, but {index} in {owner}. {_FIX}")


def _template(tokenizer: Any) -> Any:
    return getattr(tokenizer, "chat_template", None)


def tokenizer_settings(tokenizer: Any) -> tuple[Any, ...] | None:
    """What, beside the vocabulary, decides the ids that a text gets."""
    if tokenizer is None:
        return None
    sample = tokenizer.tokenize("Some Cased Text, café 42")
    sides = tokenizer.padding_side, tokenizer.truncation_side
    special = {name: token for name, token in tokenizer.special_tokens_map.items() if name != "pad_token"}
    return len(tokenizer), special, sides, _template(tokenizer), sample
