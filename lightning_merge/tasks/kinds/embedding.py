"""A vector for each text, from a model with no head. A pair's answer is the cosine of its two vectors."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from lightning_merge.errors import require
from lightning_merge.tables.columns import Inputs
from lightning_merge.tables.labels import Cells, is_yes_or_no, parse_binary, parse_numbers
from lightning_merge.tables.table import Table
from lightning_merge.tasks.metrics import Metric, pearson, spearman
from lightning_merge.tasks.modality import Modality
from lightning_merge.tasks.rows import Rows
from lightning_merge.tasks.task import Score, Task
from lightning_merge.tasks.text.tokens import ROW_FIELD, SeparateTexts

_SAME_FROM = 0.9  # the cosine between two models' vectors of one text
_QUERIES_AT_ONCE = 1024


def _recall(depth: int) -> Metric:
    return lambda outcomes, _: (outcomes[:, 1] * (outcomes[:, 0] <= depth)).sum() / outcomes[:, 1].sum()


_CORRELATIONS: dict[str, Metric] = {
    "spearman": lambda cosines, targets: spearman(cosines[:, 0], targets[:, 0]),
    "pearson": lambda cosines, targets: pearson(cosines[:, 0], targets[:, 0]),
}
_RECALLS = {f"recall_at_{depth}": _recall(depth) for depth in (1, 5, 10)}


class Embedding(Task):
    """With a label, a row is a pair and its similarity. Without, it is a query and a document that it should find."""

    objective = "embedding"
    head = ""
    usual_inputs = (("query", "document"), ("query", "positive"), ("anchor", "positive"), ("sentence1", "sentence2"))
    usual_labels = ("label", "score", "similarity")
    metrics: ClassVar[dict[str, Metric]] = _CORRELATIONS | _RECALLS

    @classmethod
    def from_config(cls, name: str, modality: Modality, config: Any) -> Self:
        return cls(name, modality, labels=("label",))

    @property
    def label_choices(self) -> list[tuple[str, ...]]:
        return [*super().label_choices, ()]

    def with_labels(self, columns: Sequence[str]) -> Self:
        require(
            len(self.inputs) == 2,
            f"'{self.name}' gives embeddings, which are scored on two columns: text and text_pair with a label, or query and document.",
        )
        return super().with_labels(columns) if columns else replace(self, labels=(), metric="recall_at_1")

    def parse_labels(self, table: Table, column: str, cells: Cells) -> list[float]:
        return (parse_binary if all(is_yes_or_no(cell) for _, cell in cells) else parse_numbers)(table, column, cells)

    def encode(
        self, inputs: Sequence[Inputs], tokenizer: Any, max_length: Any, training: bool = False
    ) -> SeparateTexts:
        return SeparateTexts(tokenizer, inputs, max_length)

    def logits(self, output: Any) -> Tensor:
        return output[0]  # the last states, which the model's own modules then pool

    def per_row(self, logits: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        return logits[batch[ROW_FIELD]].flatten(1)

    def label_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (_cosines(outputs) - targets).square()

    def outcomes(self, outputs: Tensor, rows: Rows) -> Tensor:
        """The pair's cosine. For a query, its document's rank among all documents, and the row's share of that query."""
        if self.labels:
            return _cosines(outputs)
        queries, documents = (functional.normalize(each, dim=1) for each in outputs.chunk(2, dim=1))
        distinct = {text: row for row, (_, text) in enumerate(rows.inputs)}
        places = {text: place for place, text in enumerate(distinct)}
        corpus, own = documents[list(distinct.values())], torch.tensor([places[text] for _, text in rows.inputs])
        ranks = []
        for block, wanted in zip(queries.split(_QUERIES_AT_ONCE), own.split(_QUERIES_AT_ONCE), strict=True):
            cosines = block @ corpus.T
            ranks.append((cosines >= cosines.gather(1, wanted[:, None])).sum(1))
        repeats = Counter(query for query, _ in rows.inputs)
        return torch.stack([torch.cat(ranks), torch.tensor([1 / repeats[query] for query, _ in rows.inputs])], dim=1)

    def score(self, outputs: Tensor, targets: Tensor) -> Score:
        if self.labels and len(targets.unique()) < 2:
            return Score(torch.nan, self.labels)
        return Score(100 * float(self.metrics[self.metric](outputs, targets)))

    def measures(self, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
        metrics = _CORRELATIONS if self.labels else _RECALLS
        return {name: 100 * float(metric(outputs, targets)) for name, metric in metrics.items()}

    def differs(self, outputs: Tensor, experts: Tensor, inputs: Sequence[Inputs]) -> Tensor:
        if len(inputs[0]) == 2:
            return super().differs(_cosines(outputs), _cosines(experts), inputs)
        return functional.cosine_similarity(outputs, experts) < _SAME_FROM

    def answer_columns(self, probabilities: bool = False) -> tuple[str, ...]:
        return ("prediction",)

    def answers(self, outputs: Tensor, inputs: Sequence[Inputs], probabilities: bool = False) -> list[Any]:
        return (_cosines(outputs)[:, 0] if len(inputs[0]) == 2 else outputs).tolist()

    def describe_targets(self, targets: Tensor, inputs: Inputs) -> Any:
        return float(targets) if self.labels else None


def _cosines(outputs: Tensor) -> Tensor:
    first, second = outputs.chunk(2, dim=1)
    return functional.cosine_similarity(first, second)[:, None]
