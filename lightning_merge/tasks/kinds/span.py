"""The span of a passage that answers a question. Such experts are merged and aligned, but trained elsewhere."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from lightning_merge.tasks.kind import Kind
from lightning_merge.tasks.metrics import same_answers
from lightning_merge.tasks.modality import Modality


class Span(Kind):
    objective = "span"
    head = "QuestionAnswering"
    per_token = True
    reads_pairs = True

    @classmethod
    def from_config(cls, name: str, modality: Modality, config: Any) -> Self:
        return cls(name, modality)

    def logits(self, output: Any) -> Tensor:
        return torch.stack([output.start_logits, output.end_logits], dim=2)

    def agreement(self, ours: Sequence[Tensor], experts: Sequence[Tensor]) -> float:
        """Over the answers' starts and ends."""
        return same_answers(*((each.argmax(0) for each in side) for side in (ours, experts)))
