"""Probes of random tokens, drawn from those that an expert's weights show it trained on."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_merge.tasks.text.tokens import Tokens

_SEGMENT_TOKENS = (4, 16)
_ZIPF_OFFSET = 100


def movement(origin: Tensor, own: Tensor) -> Tensor:
    """How far each row of an embedding moved, apart from the shrinking that weight decay gives every row."""
    origin, change = origin.float(), own[: len(origin)].float() - origin[: len(own)].float()
    origin = origin[: len(change)]
    shrinking = (change * origin).sum(1, keepdim=True) / origin.square().sum(1, keepdim=True).clamp(min=1e-30)
    moved = (change - shrinking * origin).norm(dim=1)
    return torch.where(moved > 1e-5 * origin.norm(dim=1), moved, 0)  # less is rounding


def token_chances(tokenizer: Any, moved: Tensor) -> np.ndarray:
    """The chance of drawing each token.

    Movement says which tokens training saw, but under Adam it hardly grows with their count. Vocabularies list tokens
    roughly by frequency, so Zipf's law on their order supplies that.
    """
    size = min(len(tokenizer), len(moved))
    seen = moved[:size].double().numpy() ** 2
    special = [index for index in tokenizer.all_special_ids if index < size]
    seen[special] = 0
    if not seen.any():  # the embeddings were frozen
        words = [(piece or "").lstrip("Ġ▁") for piece in tokenizer.convert_ids_to_tokens(list(range(size)))]
        seen = np.array([len(word) > 1 and word.isascii() and word.isalpha() for word in words], dtype=float)
        seen = seen if seen.any() else np.ones(size)
        seen[special] = 0
    chances = seen / ((seen > 0).cumsum() + _ZIPF_OFFSET)
    return chances / chances.sum()


def random_probes(
    tokenizer: Any, chances: np.ndarray, count: int, pair_share: float, max_length: int, seed: int
) -> Tokens:
    """A pair's second segment is the first with a random share edited, so that pairs run from unrelated to identical."""
    random = np.random.default_rng(seed)
    cumulative = chances.cumsum()

    def draw(length: int | np.integer) -> np.ndarray:
        return np.searchsorted(cumulative, random.random(length) * cumulative[-1], side="right")

    templates = {pair: _template(tokenizer, pair) for pair in (False, True)}
    fields: dict[str, list[list[int]]] = {name: [] for name in templates[False][1]}
    for _ in range(count):
        pair = bool(random.random() < pair_share)
        places, template = templates[pair]
        longest = max(1, min(_SEGMENT_TOKENS[1], (max_length - places.count(None)) // (1 + pair)))
        first = draw(random.integers(min(_SEGMENT_TOKENS[0], longest), longest + 1))
        kept = random.random(len(first)) < random.random()
        second = [
            [token] if keep else draw(random.integers(3)).tolist()
            for token, keep in zip(first.tolist(), kept, strict=True)
        ]
        segments = first.tolist(), [token for piece in second for token in piece][:longest] or first[:1].tolist()
        for name, values in template.items():
            pieces = (
                [value] if place is None else segments[place] if name == "input_ids" else [value] * len(segments[place])
                for place, value in zip(places, values, strict=True)
            )
            fields[name].append([each for piece in pieces for each in piece])
    return Tokens(fields, tokenizer.pad_token_id or 0, tokenizer.padding_side == "left")


def _template(tokenizer: Any, pair: bool) -> tuple[list[int | None], dict[str, list[int]]]:
    """How the tokenizer lays out an input: each position's segment (None for a special token), and its ids."""
    encoded = tokenizer(*["a"] * (1 + pair), return_attention_mask=False)
    places = encoded.sequence_ids()
    kept = [index for index, place in enumerate(places) if place is None or place not in places[:index]]
    return [places[index] for index in kept], {
        name: [values[index] for index in kept] for name, values in encoded.items()
    }
