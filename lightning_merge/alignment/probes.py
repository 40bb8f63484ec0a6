"""Probes: synthetic inputs that stand in for an expert's training data."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lightning_merge.alignment.drafts import LONGEST_SENTENCE
from lightning_merge.alignment.random_probes import movement, random_probes, token_chances
from lightning_merge.alignment.writer import Writer
from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.errors import UserError, warn
from lightning_merge.serving.text import TextModel
from lightning_merge.specs import Role, TensorSpec
from lightning_merge.tasks.kind import Kind
from lightning_merge.tasks.text.tokens import Tokens

DEFAULT_WRITER, NO_WRITER = "distilbert/distilgpt2", "none"
LONGEST_PROBE = 2 * LONGEST_SENTENCE + 4  # with its special tokens
_FEWEST_TOKENS = 5000  # a smaller vocabulary is not of a language's words


class Probes(NamedTuple):
    tokens: Tokens
    chances: np.ndarray  # of each token, for editing the probes
    writer: str | None  # the model that wrote them. None for random tokens


class ProbeMaker:
    """Has `writer` write sentences where they suit the expert, and draws random tokens elsewhere."""

    def __init__(self, model: TextModel, base: Checkpoint, writer: str | None = None) -> None:
        self.model, self.base, self._reference = model, base, writer
        self._embeddings = [
            spec for spec in base.specs.values() if spec.role is Role.EMBEDDING and spec.tied_to is None
        ]

    @cached_property
    def _writer(self) -> Writer | None:
        if self._reference == NO_WRITER:
            return None
        try:
            return Writer(self._reference or DEFAULT_WRITER, next(self.model.parameters()).device)
        except UserError as error:
            if self._reference:
                raise
            warn(
                f"The probes will be random tokens, which align less well, because their writer cannot be opened. {error}"
            )
            return None

    def _movement(self, expert: Checkpoint, spec: TensorSpec) -> Tensor:
        return movement(self.base.read(spec.name), expert.read(spec.name))

    def _pair_share(self, kind: Kind, expert: Checkpoint) -> float:
        if kind.inputs or kind.reads_pairs is not None:
            return float(len(kind.inputs) == 2 if kind.inputs else bool(kind.reads_pairs))
        # BERT's embedding of the second segment moves only if training saw pairs. Without that sign, make both kinds.
        segments = [self._movement(expert, spec) for spec in self._embeddings if spec.rows == 2]
        return float(segments[0][1] > 0) if segments and segments[0][0] > 0 else 0.5

    def make(self, task: str, expert: Checkpoint, count: int, seed: int) -> Probes:
        kind, tokenizer = self.model.definitions[task], self.model.tokenizer(task)
        moved = self._movement(expert, next(spec for spec in self._embeddings if spec.per_token))
        chances, pair_share = token_chances(tokenizer, moved), self._pair_share(kind, expert)
        suits = not kind.per_token and (self._reference or len(tokenizer) >= _FEWEST_TOKENS)
        writer = self._writer if suits else None
        vocabulary = writer.vocabulary_for(tokenizer, moved, chances) if writer else None
        if writer is None or vocabulary is None or not vocabulary.is_usable:
            tokens = random_probes(tokenizer, chances, count, pair_share, self.model.max_length(task), seed)
            tokens.pad_id = self.model.pad_id(task)
            return Probes(tokens, chances, None)
        pairs = round(pair_share * count)
        parts = [
            self.model.tokens(task, writer.write(vocabulary, size, is_pair, seed + is_pair))
            for is_pair, size in ((False, count - pairs), (True, pairs))
            if size
        ]
        fields = {name: [each for part in parts for each in part.fields[name]] for name in parts[0].fields}
        return Probes(Tokens(fields, parts[0].pad_id, tokenizer.padding_side == "left"), chances, writer.source.label)
