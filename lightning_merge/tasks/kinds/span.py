"""The span of a passage that answers a question. Such experts are merged and aligned, but trained elsewhere."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_merge.tasks.kind import Kind
from lightning_merge.tasks.metrics import same_answers


class Span(Kind):
    objective = "span"
    head = "QuestionAnswering"
    per_token = True
    reads_pairs = True

    def logits(self, output: Any) -> Tensor:
        return torch.stack([output.start_logits, output.end_logits], dim=2)

    def agreement(self, ours: Sequence[Tensor], experts: Sequence[Tensor]) -> float:
        """Over the answers' starts and ends."""
        return same_answers(*((each.argmax(0) for each in side) for side in (ours, experts)))
