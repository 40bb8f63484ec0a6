"""One task's inputs, and what its expert makes of them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_merge.alignment.balance import even_out, steer
from lightning_merge.alignment.head_input import Reading, Tap, join
from lightning_merge.alignment.probes import make_probes, movement, token_chances
from lightning_merge.alignment.refit import Readout
from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.specs import Role
from lightning_merge.tasks.examples import Tokens

_HELD_OUT_EVERY = 5


@dataclass
class Lesson:
    tap: Tap
    tokens: Tokens  # its `errors` keep the held-out inputs from training
    training: list[int]
    held_out: list[int]
    expert: dict[int, Reading]

    @classmethod
    def of(cls, tap: Tap, tokens: Tokens, expert_network: Any) -> "Lesson":
        usable = tokens.usable()
        held_out = usable[::_HELD_OUT_EVERY]
        readings = dict(zip(usable, tap.read_all(expert_network, tokens, usable), strict=True))
        tokens.errors |= dict.fromkeys(held_out, "held out")
        return cls(tap, tokens, tokens.usable(), held_out, readings)

    def balance(self, expert_network: Any, chances: np.ndarray, seed: int) -> None:
        """Evens out a sequence classifier's answers to probes."""
        classes = self.expert[0].logits.shape[1]
        exclusive = expert_network.config.problem_type in (None, "single_label_classification")
        if self.tap.kind != "SequenceClassification" or classes == 1 or not exclusive:
            return
        wanted: dict[int, int] = {}
        for part in (self.training, self.held_out):
            changes = even_out([int(self.expert[index].logits.argmax()) for index in part], classes)
            wanted |= {part[place]: answer for place, answer in changes.items()}
        steer(expert_network, self.tokens, wanted, chances, seed)
        self.expert |= zip(wanted, self.tap.read_all(expert_network, self.tokens, list(wanted)), strict=True)

    def readout(self, network: Any, ridge: float, most: int | None = None) -> Readout:
        """Fitted on the first `most` training inputs."""
        indices = self.training[:most]
        ours, wanted = (
            join(self.tap.read_all(network, self.tokens, indices)),
            join([self.expert[index] for index in indices]),
        )
        return Readout.fit(ours.states, wanted.states, ridge, network.get_submodule(self.tap.layer).bias is not None)

    def agreement(self, network: Any) -> float:
        ours = self.tap.read_all(network, self.tokens, self.held_out)
        return self.tap.agreement(ours, [self.expert[index] for index in self.held_out])


def with_held_out(count: int) -> int:
    return count * _HELD_OUT_EVERY // (_HELD_OUT_EVERY - 1)


def probes_for(
    base: Checkpoint, expert: Checkpoint, kind: str, tokenizer: Any, count: int, max_length: int, seed: int
) -> tuple[Tokens, np.ndarray]:
    """The probes, and the chances that their tokens were drawn with."""
    embeddings = [spec for spec in base.specs.values() if spec.role is Role.EMBEDDING and spec.tied_to is None]
    words = next(spec.name for spec in embeddings if spec.per_token)
    chances = token_chances(tokenizer, movement(base.read(words), expert.read(words)))
    columns = (expert.task or {}).get("inputs")
    if columns or kind != "SequenceClassification":
        pair_share = float(len(columns) == 2 if columns else kind == "QuestionAnswering")
    else:
        # BERT's embedding of the second segment moves only if training saw pairs. Without that sign, make both kinds.
        segments = [movement(base.read(spec.name), expert.read(spec.name)) for spec in embeddings if spec.rows == 2]
        pair_share = float(segments[0][1] > 0) if segments and segments[0][0] > 0 else 0.5
    return make_probes(tokenizer, chances, count, pair_share, max_length, seed), chances
