"""A class for each token, as in named-entity recognition. Such experts are merged and aligned, but trained elsewhere."""

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor

from lightning_merge.tasks.kind import Kind
from lightning_merge.tasks.metrics import same_answers
from lightning_merge.tasks.modality import Modality


class TokenTags(Kind):
    objective = "tokens"
    head = "TokenClassification"
    per_token = True
    reads_pairs = False

    @classmethod
    def from_config(cls, name: str, modality: Modality, config: Any) -> Self:
        return cls(name, modality)

    def agreement(self, ours: Sequence[Tensor], experts: Sequence[Tensor]) -> float:
        return same_answers(*((each.argmax(1) for each in side) for side in (ours, experts)))
