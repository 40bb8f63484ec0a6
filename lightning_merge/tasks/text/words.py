"""A text's words: as a labelled file gives them, or else as BERT would split them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Self

import regex

# A Chinese character, a run of other letters and digits, or any other visible character.
_WORD = regex.compile(r"\p{Han}|[[\p{L}\p{N}\p{M}]--\p{Han}]+|\S", regex.V1)


class Words(str):
    """Words joined by spaces, which remember where each lies."""

    spans: list[tuple[int, int]]

    @classmethod
    def of(cls, words: Sequence[str]) -> Self:
        text = cls(" ".join(words))
        starts = accumulate((len(word) + 1 for word in words), initial=0)
        text.spans = [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]
        return text


def word_spans(text: str) -> list[tuple[int, int]]:
    return text.spans if isinstance(text, Words) else [match.span() for match in _WORD.finditer(text)]
