"""A recipe's `tokenizer`: one vocabulary, and every input's embeddings laid out by it."""

import copy
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_merge.checkpoints.hf.assembled import NewVocabulary
from lightning_merge.checkpoints.hf.transformer import TransformerCheckpoint
from lightning_merge.checkpoints.side_files import copy_files
from lightning_merge.errors import UserError, require
from lightning_merge.recipes.schema import Token, Tokenizer, TokenSource

Opener = Callable[[str], TransformerCheckpoint]


class VocabularyBuilder:
    """An input that lacks a token takes the recipe's source for it, or else the base's row, or else the mean of those that have it."""

    def __init__(
        self,
        asked: Tokenizer,
        inputs: Sequence[TransformerCheckpoint],
        base: TransformerCheckpoint | None,
        find: Opener,
    ) -> None:
        self._inputs, self._base, self._find = inputs, base, find
        require(asked.source != "base" or base, "The recipe's tokenizer comes from the base, so it needs 'base_model'.")
        donor = (base or inputs[0]) if asked.source in ("base", "union") else find(asked.source)
        for each in (donor, *inputs):
            require(each.tokenizer is not None, f"{each} has no tokenizer, which the recipe's 'tokenizer' needs.")
        self.donor, self._tokenizer = donor, copy.deepcopy(donor.tokenizer)
        added = self._add_union() if asked.source == "union" else 0
        added += self._tokenizer.add_tokens(
            [token for token in asked.tokens if token not in self._tokenizer.get_vocab()]
        )
        self._ids: dict[str, int] = self._tokenizer.get_vocab()
        self._count, multiple = max(self._ids.values()) + 1, asked.pad_to_multiple_of or 1
        self._size = -(-self._count // multiple) * multiple
        self._places = {id(each): self._places_in(each) for each in inputs}
        self._chosen = {self._ids[token]: self._source(token, own) for token, own in asked.tokens.items() if own.source}
        self._forced = [self._ids[token] for token, own in asked.tokens.items() if own.force]
        self._folder = Path(tempfile.mkdtemp())
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        if added:
            self._tokenizer.save_pretrained(self._folder)
        else:
            copy_files(donor.tokenizer_files(), self._folder)

    def build(self) -> NewVocabulary:
        return NewVocabulary(self._tokenizer, self._folder, self._size, self._read)

    def _add_union(self) -> int:
        added = 0
        for each in self._inputs:
            known = self._tokenizer.get_vocab()
            extra = [
                token for _, token in sorted(each.tokenizer.added_tokens_decoder.items()) if token.content not in known
            ]
            for token in sorted(each.tokenizer.get_vocab().keys() - known.keys() - {token.content for token in extra})[
                :1
            ]:
                raise UserError(
                    f"{each} splits words by another vocabulary than {self.donor}: it has {token!r}. A union can only take added "
                    "tokens. Name one model as the tokenizer's source."
                )
            added += self._tokenizer.add_tokens(extra)
        return added

    def _places_in(self, checkpoint: TransformerCheckpoint) -> Tensor:
        """For each new id, the input's row, or −1."""
        rows = min(spec.rows for spec in checkpoint.specs.values() if spec.per_token)
        pairs = [
            (self._ids[token], own)
            for token, own in checkpoint.tokenizer.get_vocab().items()
            if token in self._ids and own < rows
        ]
        new, old = torch.tensor(pairs).view(-1, 2).long().T
        return torch.full((self._size,), -1).index_copy(0, new, old)

    def _source(self, token: str, asked: Token) -> tuple[TransformerCheckpoint, int] | None:
        """A model and its row. None is a row of zeros."""
        source: Any = (
            asked.source
            if isinstance(asked.source, TokenSource)
            else TokenSource(kind="model_token", model=asked.source)
        )
        if source.kind == "zero":
            return None
        require(source.model, f"The recipe's token {token!r} needs the 'model' that it comes from.")
        checkpoint, wanted = self._find(source.model), source.token or token
        known = checkpoint.tokenizer.get_vocab() if checkpoint.tokenizer else {}
        row: Any = known.get(wanted) if source.token_id is None else source.token_id
        require(
            row in known.values(),
            f"{checkpoint} has no token {source.token_id or wanted!r}, which the recipe takes from it.",
        )
        return checkpoint, row

    def _own_rows(self, checkpoint: TransformerCheckpoint, name: str, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The rows, with zeros for a token that it lacks, and which it has. Runs of rows are read together."""
        places = self._places[id(checkpoint)][ids]
        has, found = places >= 0, torch.zeros(len(ids), *checkpoint.specs[name].shape[1:])
        wanted = places[has]
        runs = wanted.tensor_split((wanted.diff() != 1).nonzero()[:, 0] + 1) if len(wanted) else ()
        if runs:
            found[has] = torch.cat(
                [checkpoint.read(name, slice(int(run[0]), int(run[-1]) + 1)) for run in runs]
            ).float()
        return found, has

    def _stand_ins(self, name: str, ids: Tensor) -> Tensor:
        rows, owners = map(torch.stack, zip(*(self._own_rows(each, name, ids) for each in self._inputs), strict=True))
        found = (rows.sum(0).movedim(0, -1) / owners.sum(0).clamp(min=1)).movedim(-1, 0)
        if self._base is not None:
            own, has = self._own_rows(self._base, name, ids)
            found[has] = own[has]
        for place, token in enumerate(ids.tolist()):
            if token in self._chosen:
                source = self._chosen[token]
                found[place] = 0 if source is None else source[0].read(name, slice(source[1], source[1] + 1))[0]
        return found

    def _read(self, checkpoint: TransformerCheckpoint, name: str, rows: slice) -> Tensor:
        ids = torch.arange(self._size)[rows]
        found, has = self._own_rows(checkpoint, name, ids)
        is_padding = ids >= self._count
        replaced = ~is_padding & (~has | torch.isin(ids, torch.tensor(self._forced).long()))
        if replaced.any():
            found[replaced] = self._stand_ins(name, ids[replaced])
        if is_padding.any():  # the mean row, which never wins a softmax
            blocks = torch.arange(self._count).split(checkpoint.specs[name].block_rows)
            found[is_padding] = (
                sum(
                    self._read(checkpoint, name, slice(int(each[0]), int(each[-1]) + 1)).float().sum(0)
                    for each in blocks
                )
                / self._count
            )
        return found.to(checkpoint.specs[name].dtype)
