"""A class for each token, as in named-entity recognition. Such experts are merged and aligned, but trained elsewhere."""

from collections.abc import Sequence

from torch import Tensor

from lightning_merge.tasks.kind import Kind
from lightning_merge.tasks.metrics import same_answers


class TokenTags(Kind):
    objective = "tokens"
    head = "TokenClassification"
    per_token = True
    reads_pairs = False

    def agreement(self, ours: Sequence[Tensor], experts: Sequence[Tensor]) -> float:
        return same_answers(*((each.argmax(1) for each in side) for side in (ours, experts)))
