"""A language model. It is scored on every token of a text, on a prompt's completion, or on a conversation's answers."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from lightning_merge.errors import UserError, require
from lightning_merge.tables.columns import Inputs
from lightning_merge.tables.lists import parse_nested
from lightning_merge.tasks.metrics import Metric, same_answers
from lightning_merge.tasks.modality import Modality
from lightning_merge.tasks.task import Score, Task
from lightning_merge.tasks.text.dialogue import Chat, ScoredTokens, predicted


def _loss(outputs: Tensor, _: Tensor) -> Tensor:
    return outputs[:, 0].sum() / outputs[:, 1].sum().clamp(min=1)


class NextToken(Task):
    """It has no label column. A row's outputs are the sum of its tokens' losses, and their number."""

    objective = "next_token"
    head = "CausalLM"
    per_token = True
    generates = True
    longest = 2048
    problem_type = None
    usual_inputs = (("messages",), ("prompt", "completion"), ("text",))
    metrics: ClassVar[dict[str, Metric]] = {"loss": _loss}

    @classmethod
    def from_config(cls, name: str, modality: Modality, config: Any) -> Self:
        return cls(name, modality)

    @property
    def widths(self) -> tuple[int, ...]:
        return 1, 2

    @property
    def label_choices(self) -> list[tuple[str, ...]]:
        return [()]

    def with_labels(self, columns: Sequence[str]) -> Self:
        require(
            not columns,
            f"'{self.name}' is a language model, and reads no labels. Name a prompt and its completion with --inputs.",
        )
        return self

    def read_inputs(self, cells: Inputs) -> Inputs:
        """A conversation may also be split over a prompt and a completion."""
        lists: list[Any] = list(map(parse_nested, cells))
        if not all(isinstance(each, list) and each and isinstance(each[0], dict) for each in lists):
            require(
                "messages" not in self.inputs or not cells[0],
                f"'messages' must hold a list of messages, not {cells[0][:80]}",
            )
            return cells
        messages = [message for each in lists for message in each]
        for message in (
            each for each in messages if not isinstance(each, dict) or not {"role", "content"} <= each.keys()
        ):
            raise UserError(f"A message needs a 'role' and its 'content', and one is {json.dumps(message)[:80]}.")
        return (Chat.of("".join(cells), messages),)

    def encode(self, inputs: Sequence[Inputs], tokenizer: Any, max_length: Any, training: bool = False) -> ScoredTokens:
        return ScoredTokens.of_inputs(tokenizer, inputs, max_length, with_end=training)

    def per_row(self, logits: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        scored, wanted = predicted(batch).to(logits.device), batch["input_ids"][:, 1:].to(logits.device)
        losses = functional.cross_entropy(logits[:, :-1][scored].float(), wanted[scored], reduction="none")
        return torch.stack([losses.new_zeros(scored.shape).masked_scatter(scored, losses).sum(1), scored.sum(1)], dim=1)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _loss(outputs, targets)

    def label_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs[:, :1] / outputs[:, 1:]

    def score(self, outputs: Tensor, targets: Tensor) -> Score:
        return Score(float(_loss(outputs, targets)))

    def measures(self, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
        loss = float(_loss(outputs, targets))
        return {"loss": loss, "perplexity": math.exp(min(loss, 700)), "tokens": int(outputs[:, 1].sum())}

    def differs(self, outputs: Tensor, experts: Tensor, inputs: Sequence[Inputs]) -> Tensor:
        return super().differs(self.label_losses(outputs, outputs), self.label_losses(experts, experts), inputs)

    def answers(self, outputs: Tensor, inputs: Sequence[Inputs], probabilities: bool = False) -> list[Any]:
        """Each row's mean loss, for evaluate's disagreements."""
        return self.label_losses(outputs, outputs)[:, 0].tolist()

    def agreement(self, ours: Sequence[Tensor], experts: Sequence[Tensor]) -> float:
        return same_answers(*((each.argmax(1) for each in side) for side in (ours, experts)))
