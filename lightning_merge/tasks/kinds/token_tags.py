"""A tag for each word, as in named-entity recognition. A word takes the tag of its first token."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from lightning_merge.errors import require
from lightning_merge.tables.columns import Inputs
from lightning_merge.tables.labels import Cells, bad_cell
from lightning_merge.tables.lists import parse_items, parse_nested
from lightning_merge.tables.table import Table
from lightning_merge.tasks.class_names import how_to_rename, takes_indices
from lightning_merge.tasks.kind import label_names
from lightning_merge.tasks.label_sets import holds_tags
from lightning_merge.tasks.metrics import Metric, class_measures, precision_recall_f1, same_answers
from lightning_merge.tasks.modality import Modality
from lightning_merge.tasks.rows import Rows
from lightning_merge.tasks.task import Score, Task
from lightning_merge.tasks.text.windows import Places, Windows, stitch, unstitch
from lightning_merge.tasks.text.words import Words, word_spans

MOST_TAGS = 1000

_OUTSIDE, _NO_TAG = "O", ("", "-100")
_PREFIXED = re.compile(r"([BIESLU])[-_](.+)|([BIES])")
_AS_SEQEVAL = {"L": "E", "U": "S"}

Entity = tuple[str, int, int]  # its type, first word and last word


def _f1(counts: Tensor, _: Tensor) -> float:
    return precision_recall_f1(*counts.unflatten(1, (-1, 3)).sum((0, 1)).tolist())["f1"] / 100


class TokenTags(Task):
    objective = "tokens"
    head = "TokenClassification"
    per_token = True
    reads_pairs = False
    problem_type = None
    usual_inputs = (("tokens",), ("words",))
    usual_labels = ("ner_tags", "tags", "labels", "label")
    metrics: ClassVar[dict[str, Metric]] = {"entity_f1": _f1, "accuracy": _f1}  # equal where each word is an entity

    @classmethod
    def from_config(cls, name: str, modality: Modality, config: Any) -> Self:
        return cls(name, modality, labels=("tags",)).with_tags(label_names(config))

    @classmethod
    def recognises(cls, inputs: Sequence[Inputs], columns: Sequence[Cells]) -> bool:
        return len(columns) == len(inputs[0]) == 1 and holds_tags(inputs, columns[0])

    def with_tags(self, tags: Sequence[str]) -> Self:
        has_entities = _OUTSIDE in tags or all(map(_PREFIXED.fullmatch, tags))
        return replace(self, classes=tuple(tags), metric="entity_f1" if has_entities else "accuracy")

    def with_classes(self, names: Sequence[str]) -> Self:
        return super().with_classes(names).with_tags(names)

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.classes

    def defined_by(self, table: Table, columns: Sequence[Cells]) -> Self:
        tags = {tag.strip() for _, cell in columns[0] for tag in parse_items(cell)}.difference(_NO_TAG)
        require(
            2 <= len(tags) <= MOST_TAGS,
            f"{table.path} has {len(tags)} different tags, and a tagger needs 2 to {MOST_TAGS}. Check --labels.",
        )
        return self.with_tags(sorted(tags, key=lambda tag: (tag != _OUTSIDE, len(tag) * tag.isdecimal(), tag)))

    def read_inputs(self, cells: Inputs) -> Inputs:
        """A labelled text's words are what its spaces separate."""
        return (Words.of(parse_items(cells[0])),) if self.labels or isinstance(parse_nested(cells[0]), list) else cells

    def parse_targets(self, table: Table, inputs: list[Inputs], columns: Sequence[Cells]) -> Tensor:
        rows = [(line, cell, [tag.strip() for tag in parse_items(cell)]) for line, cell in columns[0]]
        by_index = takes_indices(self, table, {tag for *_, tags in rows for tag in tags})
        meanings = {str(index): float(index) for index in range(self.outputs) if by_index}
        meanings |= dict.fromkeys(_NO_TAG, torch.nan) | {tag: float(index) for index, tag in enumerate(self.classes)}
        for (text,), (line, cell, tags) in zip(inputs, rows, strict=True):
            if tags and len(tags) != (words := len(word_spans(text))):
                raise bad_cell(
                    table,
                    self.labels[0],
                    line,
                    cell,
                    f"has {len(tags)} tags for {words} words. Give one for each word.",
                )
            for tag in (tag for tag in tags if tag not in meanings):
                known = ", ".join(self.classes[:20])
                raise bad_cell(table, self.labels[0], line, tag, f"is none of the tags {known}.{how_to_rename(self)}")
        targets = [torch.tensor([meanings[tag] for tag in tags or [""]]) for *_, tags in rows]
        return pad_sequence(targets, batch_first=True, padding_value=torch.nan)

    def encode(self, inputs: Sequence[Inputs], tokenizer: Any, max_length: Any, training: bool = False) -> Windows:
        return Windows(tokenizer, inputs, max_length, _first_tokens)

    def per_row(self, logits: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        return stitch(logits, batch)

    def label_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits, _ = unstitch(outputs, self.outputs)
        words = min(logits.shape[1], targets.shape[1])  # the rest of either is padding
        losses = functional.cross_entropy(logits[:, :words].mT, targets[:, :words].long(), reduction="none")
        return functional.pad(losses, (0, targets.shape[1] - words))

    @property
    def _chunk_tags(self) -> list[str]:
        """The tags as seqeval reads them. Without prefixes, a run of one tag is an entity if there is an O, or else each word."""
        plain = "I" if _OUTSIDE in self.classes else "S"
        matches = [(tag, _PREFIXED.fullmatch(tag) if self.metric == "entity_f1" else None) for tag in self.classes]
        return [
            f"{_AS_SEQEVAL.get(match[0][0], match[0][0])}-{match[2] or 'entity'}"
            if match
            else tag
            if tag == _OUTSIDE
            else f"{plain}-{tag}"
            for tag, match in matches
        ]

    def _entities(self, rows: Sequence[Tensor]) -> list[list[Entity]]:
        """In each row of tags' numbers."""
        from seqeval.metrics.sequence_labeling import get_entities

        tags = self._chunk_tags
        return [get_entities([tags[index] for index in row.long().tolist()]) for row in rows]

    @property
    def _types(self) -> list[str]:
        return list(dict.fromkeys(tag[2:] for tag in self._chunk_tags if tag != _OUTSIDE))

    def outcomes(self, outputs: Tensor, rows: Rows) -> Tensor:
        """For each type of entity: how many were found rightly, were found, and are there."""
        answers = unstitch(outputs, self.outputs)[0].argmax(2)
        labelled = [(~row.isnan()).nonzero()[:, 0] for row in rows.targets]
        sides = ([row[words] for row, words in zip(side, labelled, strict=True)] for side in (answers, rows.targets))
        place = {name: index for index, name in enumerate(self._types)}
        counts = np.zeros((len(outputs), len(place), 3))
        for row, found, truth in zip(counts, *map(self._entities, sides), strict=True):
            for column, entities in enumerate((set(found) & set(truth), found, truth)):
                np.add.at(row[:, column], [place[name] for name, *_ in entities], 1)
        return torch.from_numpy(counts).flatten(1)

    def score(self, outputs: Tensor, targets: Tensor) -> Score:
        return Score(100 * _f1(outputs, targets))

    def measures(self, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
        counts = outputs.unflatten(1, (-1, 3)).sum(0)
        overall = precision_recall_f1(*counts.sum(0).tolist())
        return {name: overall[name] for name in ("precision", "recall", "f1")} | class_measures(self._types, counts)

    def differs(self, outputs: Tensor, experts: Tensor, inputs: Sequence[Inputs]) -> Tensor:
        ours, theirs = (unstitch(each, self.outputs)[0].argmax(2) for each in (outputs, experts))
        return (ours != theirs).any(1)

    def agreement(self, ours: Sequence[Tensor], experts: Sequence[Tensor]) -> float:
        return same_answers(*((each.argmax(1) for each in side) for side in (ours, experts)))

    def answer_columns(self, probabilities: bool = False) -> tuple[str, ...]:
        return ("prediction",)

    def answers(self, outputs: Tensor, inputs: Sequence[Inputs], probabilities: bool = False) -> list[Any]:
        """A list of entities for each text."""
        logits, offsets = unstitch(outputs, self.outputs)
        chances, tags = logits.softmax(2).max(2)
        counts = (offsets[:, :, 0] >= 0).sum(1).tolist()
        found = self._entities([row[:count] for row, count in zip(tags, counts, strict=True)])
        rows = zip(inputs, found, chances, strict=True)
        return [_describe(entities, text, own if probabilities else None) for (text,), entities, own in rows]

    def describe_targets(self, targets: Tensor, inputs: Inputs) -> Any:
        words = (~targets.isnan()).nonzero()[:, 0]
        [entities] = self._entities([targets[words]])
        return _describe([(name, int(words[first]), int(words[last])) for name, first, last in entities], inputs[0])


def _describe(entities: Sequence[Entity], text: str, chances: Tensor | None = None) -> list[dict[str, Any]]:
    """An entity's probability is the mean of its words' `chances`."""
    spans, described = word_spans(text), []
    for name, first, last in entities:
        start, end = spans[first][0], spans[last][1]
        entity = {"label": name, "text": text[start:end], "start": start, "end": end}
        described.append(
            entity if chances is None else entity | {"probability": float(chances[first : last + 1].mean())}
        )
    return described


def _first_tokens(inputs: Inputs, tokens: Places, _: Places) -> Places:
    spans = np.array(word_spans(inputs[0]))
    first = np.searchsorted(tokens.offsets[:, 1], spans[:, 0], side="right").clip(max=len(tokens.offsets) - 1)
    return Places(tokens.windows[first], tokens.positions[first], spans)
