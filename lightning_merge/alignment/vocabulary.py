"""The words from which probes are written for one expert."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_WORD = re.compile(r" ?[^\W_]+|[.,?!-]|'[a-z]+")
_QUESTION_WORDS = (" What", " How", " Why", " Which", " Is", " Can", " Who", " Do", " Where")
_MOST_WORDS, _ZIPF_OFFSET = 6000, 300  # the likeliest words only, which makes the output layer cheap
_SHARPNESS = 4  # a word's weight is its embedding's movement, relative to a common word's, to this power
_LEAST_COVERAGE = 0.5

Sentence = list[int]  # places in a WriterVocabulary


class WriterVocabulary:
    """The writer's words that an expert trained on, each weighted by how far fine-tuning moved its embedding."""

    def __init__(
        self, words: Sequence[str], outputs: Tensor, tokenizer: Any, moved: Tensor, chances: np.ndarray
    ) -> None:
        """`words` and `outputs` are the writer's tokens and output embeddings. The rest are of the expert's tokens."""
        relative = (
            (moved / moved[moved > 0].quantile(0.97)).clamp(max=1).numpy() if moved.any() else np.ones(len(moved))
        )
        relative[tokenizer.all_special_ids] = 0  # such as the unknown token
        pieces = tokenizer(words, add_special_tokens=False)["input_ids"]
        weights = (
            np.array(
                [
                    relative[own].min() * 0.8 ** (len(own) - 1)
                    if own and max(own) < len(relative) and _WORD.fullmatch(word)
                    else 0
                    for own, word in zip(pieces, words, strict=True)
                ]
            )
            ** _SHARPNESS
        )
        # The share of the expert's tokens that are whole words of the writer's. It is low for another language.
        self.coverage = chances[list({own[0] for own in pieces if len(own) == 1 and own[0] < len(chances)})].sum()
        likeliest = np.argsort(-weights / (np.arange(len(weights)) + _ZIPF_OFFSET))[
            : min(_MOST_WORDS, np.count_nonzero(weights))
        ]
        self.ids, self.weights = torch.from_numpy(likeliest.copy()), torch.from_numpy(weights[likeliest]).float()
        self.words = [words[index] for index in likeliest]
        self.outputs = outputs[self.ids].cpu()
        self.directions = functional.normalize(self.outputs - self.outputs.mean(0), dim=1)
        self.content = self._where(lambda word: len(word) > 4 and word[0] == " ")
        self.ends, self.question_mark = self._where(lambda word: word in (".", "?", "!")), self._where("?".__eq__)
        self.question_words = self._where(_QUESTION_WORDS.__contains__)
        self.capitals = self._where(lambda word: word[0] == " " and word[1].isupper()) & ~self.question_words
        self.is_usable = self.coverage >= _LEAST_COVERAGE and bool(self.content.any())

    def _where(self, test: Callable[[str], bool]) -> Tensor:
        return torch.tensor([test(word) for word in self.words], dtype=torch.bool)

    def text(self, sentence: Sentence) -> str:
        return "".join(self.words[place] for place in sentence).strip()
