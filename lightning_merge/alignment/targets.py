"""One task's alignment inputs, and its expert's activations on them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_merge.alignment.balance import even_out, steer
from lightning_merge.alignment.head_input import Activations, HeadInput, join
from lightning_merge.alignment.refit import StateMap
from lightning_merge.tasks.text.tokens import Tokens

_HELD_OUT_EVERY = 5


@dataclass
class ExpertTargets:
    head_input: HeadInput
    tokens: Tokens  # its `errors` keep the held-out inputs from training
    training: list[int]
    held_out: list[int]
    expert: dict[int, Activations]

    @classmethod
    def of(cls, head_input: HeadInput, tokens: Tokens, expert_network: Any) -> "ExpertTargets":
        usable = tokens.usable()
        held_out = usable[::_HELD_OUT_EVERY]
        activations = dict(zip(usable, head_input.capture_all(expert_network, tokens, usable), strict=True))
        tokens.errors |= dict.fromkeys(held_out, "held out")
        return cls(head_input, tokens, tokens.usable(), held_out, activations)

    def balance(self, expert_network: Any, chances: np.ndarray, seed: int) -> None:
        """Edits the probes until a classifier gives each of its classes equally often."""
        wanted: dict[int, int] = {}
        for part in (self.training, self.held_out):
            changes = even_out(
                [int(self.expert[index].logits.argmax()) for index in part], self.expert[0].logits.shape[1]
            )
            wanted |= {part[place]: answer for place, answer in changes.items()}
        steer(expert_network, self.tokens, wanted, chances, seed)
        self.expert |= zip(wanted, self.head_input.capture_all(expert_network, self.tokens, list(wanted)), strict=True)

    def fit_map(self, network: Any, ridge: float, most: int | None = None) -> StateMap:
        """The map from `network`'s states to the expert's, fitted on the first `most` training inputs."""
        indices = self.training[:most]
        ours = join(self.head_input.capture_all(network, self.tokens, indices))
        wanted = join([self.expert[index] for index in indices])
        return StateMap.fit(
            ours.states, wanted.states, ridge, network.get_submodule(self.head_input.layer).bias is not None
        )

    def agreement(self, network: Any) -> float:
        """With the expert on the held-out inputs, in percent."""
        ours = self.head_input.capture_all(network, self.tokens, self.held_out)
        experts = [self.expert[index] for index in self.held_out]
        return 100 * self.head_input.kind.agreement(*([each.logits for each in side] for side in (ours, experts)))


def with_held_out(count: int) -> int:
    """How many inputs leave `count` to train on."""
    return count * _HELD_OUT_EVERY // (_HELD_OUT_EVERY - 1)
