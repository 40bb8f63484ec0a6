"""The span of a passage that answers a question, or none. It is read and scored as SQuAD is."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lightning_merge.errors import require
from lightning_merge.tables.columns import Inputs
from lightning_merge.tables.labels import Cells, bad_cell, is_number, number_in
from lightning_merge.tables.lists import parse_nested
from lightning_merge.tables.table import Table
from lightning_merge.tasks.examples import PADDING
from lightning_merge.tasks.metrics import Metric, same_answers
from lightning_merge.tasks.modality import Modality
from lightning_merge.tasks.rows import Rows
from lightning_merge.tasks.task import Score, Task
from lightning_merge.tasks.text.windows import Places, Windows, stitch, unstitch

LONGEST_ANSWER = 30  # in tokens

_NO_ANSWER = (0, 0)


class Span(Task):
    """A row's targets are the (start, end) characters of each right answer. Its first output stands for no answer."""

    objective = "span"
    head = "QuestionAnswering"
    per_token = True
    reads_pairs = True
    problem_type = None
    usual_inputs = (("question", "context"),)
    usual_labels = ("answers", "answer", "label")
    metrics: ClassVar[dict[str, Metric]] = {
        "f1": lambda outcomes, _: outcomes[:, 1].mean(),
        "exact_match": lambda outcomes, _: outcomes[:, 0].mean(),
    }

    @classmethod
    def from_config(cls, name: str, modality: Modality, config: Any) -> Self:
        return cls(name, modality, labels=("answers",))

    @classmethod
    def recognises(cls, inputs: Sequence[Inputs], columns: Sequence[Cells]) -> bool:
        values = (parse_nested(cell) for _, cell in columns[0])
        answers = (value[0] if isinstance(value, list) else value for value in values if value)
        return len(columns) == 1 and len(inputs[0]) == 2 and any(isinstance(each, dict) for each in answers)

    @property
    def output_names(self) -> tuple[str, ...]:
        return "start", "end"

    def parse_targets(self, table: Table, inputs: list[Inputs], columns: Sequence[Cells]) -> Tensor:
        rows = []
        for (_, passage), (line, cell) in zip(inputs, columns[0], strict=True):
            try:
                rows.append([_locate(text, start, passage) for text, start in _listed(cell) if text] or [_NO_ANSWER])
            except ValueError:
                problem = f"is not in '{self.inputs[1]}'. The inputs are the question and then its passage."
                raise bad_cell(table, self.labels[0], line, cell, problem) from None
            except (KeyError, TypeError, AttributeError):
                problem = 'is no answer. Give its text, or {"text": [...], "answer_start": [...]}.'
                raise bad_cell(table, self.labels[0], line, cell, problem) from None
        require(any(row != [_NO_ANSWER] for row in rows), f"{table.path} has no answer in '{self.labels[0]}'.")
        most = max(map(len, rows))
        return torch.tensor([(row * most)[:most] for row in rows]).flatten(1).float()

    def encode(self, inputs: Sequence[Inputs], tokenizer: Any, max_length: Any, training: bool = False) -> Windows:
        return Windows(tokenizer, inputs, max_length, _all_tokens)

    def logits(self, output: Any) -> Tensor:
        return torch.stack([output.start_logits, output.end_logits], dim=2)

    def per_row(self, logits: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        return stitch(logits, batch)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.label_losses(outputs, targets).mean()

    def label_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Of the first answer's start and end. One softmax runs over all of a passage's windows."""
        logits, offsets = unstitch(outputs, 2)
        inside = (offsets[:, :, 1] > targets[:, :1]) & (offsets[:, :, 0] < targets[:, 1:2])
        first = inside.int().argmax(1)  # 0, which is no answer, if no token is inside
        last = (inside * torch.arange(inside.shape[1], device=inside.device)).amax(1)
        return functional.cross_entropy(logits, torch.stack([first, last], dim=1), reduction="none")

    def answers(self, outputs: Tensor, inputs: Sequence[Inputs], probabilities: bool = False) -> list[Any]:
        """The best span's text and offsets. The text is empty if no answer is more likely."""
        logits, offsets = unstitch(outputs, 2)
        chances = logits.log_softmax(1)
        starts, ends = chances.masked_fill(offsets[:, :, :1] < 0, PADDING).unbind(2)
        best_ends, lengths = (
            functional.pad(ends, (0, LONGEST_ANSWER - 1), value=PADDING).unfold(1, LONGEST_ANSWER, 1).max(2)
        )
        totals = starts + best_ends
        totals[:, 0] = chances[:, 0].sum(1)
        answers = []
        for (_, passage), own, total, length in zip(inputs, offsets, totals, lengths, strict=True):
            first = int(total.argmax())
            start, end = (int(own[first, 0]), int(own[first + length[first], 1])) if first else _NO_ANSWER
            text = passage[start:end].lstrip()  # some tokenizers count a word's leading space
            answer = {"text": text, "start": end - len(text), "end": end}
            answers.append(answer | ({"probability": float(total[first].exp())} if probabilities else {}))
        return answers

    def answer_columns(self, probabilities: bool = False) -> tuple[str, ...]:
        return "prediction", "start", "end", *["probability"] * probabilities

    def describe_targets(self, targets: Tensor, inputs: Inputs) -> list[str]:
        return list(dict.fromkeys(inputs[1][start:end] for start, end in targets.long().view(-1, 2).tolist()))

    def outcomes(self, outputs: Tensor, rows: Rows) -> Tensor:
        """Exact match and F1, against the nearest right answer."""
        from torchmetrics.functional.text import squad

        found = []
        for answer, targets, inputs in zip(self.answers(outputs, rows.inputs), rows.targets, rows.inputs, strict=True):
            truth: Any = {"answers": {"text": self.describe_targets(targets, inputs)}, "id": ""}
            scores = squad({"prediction_text": answer["text"], "id": ""}, truth)
            found.append([scores["exact_match"], scores["f1"]])
        return torch.tensor(found) / 100

    def score(self, outputs: Tensor, targets: Tensor) -> Score:
        return Score(100 * float(self.metrics[self.metric](outputs, targets)))

    def measures(self, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
        def figures(rows: Tensor) -> dict[str, float]:
            return {name: 100 * float(metric(rows, targets)) for name, metric in self.metrics.items()}

        groups = {"has an answer": outputs[targets[:, 1] > 0], "has none": outputs[targets[:, 1] == 0]}
        classes = {name: figures(rows) | {"support": len(rows)} for name, rows in groups.items() if len(rows)}
        return {**figures(outputs), "classes": classes}

    def differs(self, outputs: Tensor, experts: Tensor, inputs: Sequence[Inputs]) -> Tensor:
        pairs = zip(self.answers(outputs, inputs), self.answers(experts, inputs), strict=True)
        return torch.tensor([ours["text"] != theirs["text"] for ours, theirs in pairs])

    def agreement(self, ours: Sequence[Tensor], experts: Sequence[Tensor]) -> float:
        """Over the answers' starts and ends."""
        return same_answers(*((each.argmax(0) for each in side) for side in (ours, experts)))


def _listed(cell: str) -> list[tuple[str, object]]:
    """Each answer's text, and where it is said to start."""
    value = parse_nested(cell)
    if isinstance(value, dict) and isinstance(value["text"], list):
        starts = value.get("answer_start") or [0] * len(value["text"])
        return list(zip(value["text"], starts, strict=False))
    entries: list[Any] = [cell] if value is None else [value] if isinstance(value, dict) else value
    return [
        (each["text"], each.get("answer_start", 0)) if isinstance(each, dict) else (str(each), 0) for each in entries
    ]


def _locate(text: str, said: object, passage: str) -> tuple[int, int]:
    """Offsets often drift by a few characters, as files change their line ends."""
    near = number_in(str(said)) if is_number(str(said)) else 0
    places = (match.start() for match in re.finditer(f"(?={re.escape(text.strip())})", passage))
    start = min(places, key=lambda place: abs(place - near))
    return start, start + len(text.strip())


def _all_tokens(_: Inputs, passage: Places, others: Places) -> Places:
    """The question's tokens are never an answer, and training must teach the head that."""
    return Places(*map(np.concatenate, zip(others, passage, strict=True)))
