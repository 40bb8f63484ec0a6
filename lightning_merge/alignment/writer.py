"""Probes that read like text: a small language model writes sentences from the words that an expert trained on."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from lightning_merge.alignment.drafts import LONGEST_SENTENCE, Draft, SecondDraft
from lightning_merge.alignment.vocabulary import Sentence, WriterVocabulary
from lightning_merge.checkpoints.hf.loading import load_network
from lightning_merge.checkpoints.source import find_source
from lightning_merge.errors import UserError, first_line
from lightning_merge.tables.columns import Inputs

_BATCH, _TEMPERATURE = 128, 0.9
_DAMAGED_SHARE = 0.3


class Writer:
    """A causal language model and its tokenizer."""

    def __init__(self, reference: str, device: torch.device) -> None:
        self.source = find_source(reference)
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(self.source.folder)
            self.network = load_network(AutoModelForCausalLM, self.source.folder, dtype=torch.float32).to(device).eval()
        except (OSError, ValueError) as error:
            raise UserError(f"--writer {reference} is not a causal language model: {first_line(error)}") from error
        self.words: list[str] = self.tokenizer.batch_decode([[index] for index in range(len(self.tokenizer))])

    def vocabulary_for(self, tokenizer: Any, moved: Tensor, chances: np.ndarray) -> WriterVocabulary:
        outputs = self.network.get_output_embeddings().weight.detach()
        return WriterVocabulary(self.words, outputs, tokenizer, moved, chances)

    def write(self, vocabulary: WriterVocabulary, count: int, pairs: bool, seed: int) -> list[Inputs]:
        """Some single sentences are damaged, so that a grammar expert gives both of its answers."""
        generator, random = torch.Generator().manual_seed(seed), np.random.default_rng(seed)
        rows: list[Inputs] = []
        for start in range(0, count, _BATCH):
            first = self._generate(Draft(vocabulary, min(_BATCH, count - start), generator))
            columns = [first, self._generate(SecondDraft(vocabulary, first, generator))] if pairs else [first]
            rows += zip(*([vocabulary.text(each) for each in column] for column in columns), strict=True)
        return (
            rows
            if pairs
            else [(damage(text, random) if random.random() < _DAMAGED_SHARE else text,) for (text,) in rows]
        )

    @torch.no_grad()
    def _generate(self, draft: Draft) -> list[Sentence]:
        vocabulary, device = draft.vocabulary, self.network.device
        sentences: list[Sentence] = [[] for _ in draft.lengths]
        unfinished, cache = torch.arange(len(sentences)), DynamicCache()
        ids = torch.tensor(self.tokenizer.encode("\n.", add_special_tokens=False)).expand(len(sentences), -1)
        for step in range(LONGEST_SENTENCE):
            states = self.network.base_model(ids.to(device), cache=cache, use_cache=True)[0][:, -1].cpu()
            logits = draft.guide(states @ vocabulary.outputs.T, unfinished, step)
            chosen = torch.multinomial((logits / _TEMPERATURE).softmax(1), 1, generator=draft.generator)[:, 0]
            draft.advance(unfinished, chosen)
            for row, place in zip(unfinished.tolist(), chosen.tolist(), strict=True):
                sentences[row].append(place)
            going_on = (~vocabulary.ends[chosen]).nonzero()[:, 0]
            if not len(going_on):
                break
            cache.batch_select_indices(going_on.to(device))
            unfinished, ids = unfinished[going_on], vocabulary.ids[chosen[going_on], None]
        return sentences


def damage(text: str, random: np.random.Generator) -> str:
    """Swaps, drops or repeats a word."""
    words = text.split()
    if len(words) > 3:
        at = int(random.integers(len(words) - 2))
        swapped, dropped, repeated = words[at : at + 2][::-1], words[at + 1 : at + 2], [*words[at : at + 2], words[at]]
        words[at : at + 2] = (swapped, dropped, repeated)[random.integers(3)]
    return " ".join(words)
