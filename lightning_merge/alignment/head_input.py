"""What a task's head reads, and what it answers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from lightning_merge.alignment.refit import Readout
from lightning_merge.errors import UserError
from lightning_merge.tasks.examples import INFERENCE_BATCH, Tokens

_KINDS = ("SequenceClassification", "TokenClassification", "QuestionAnswering")


class Reading(NamedTuple):
    """One example: a row for the sequence, or one for each real token."""

    states: Tensor  # the input of the head's first linear layer
    logits: Tensor


def head_kind(task: str, network: Any) -> str:
    for kind in _KINDS:
        known = getattr(transformers, f"AutoModelFor{kind}")._model_mapping.get(type(network.config), None)
        if type(network) is known and not network.config.is_encoder_decoder:
            return kind
    raise UserError(
        f"align cannot fit '{task}', a {type(network).__name__}. It fits classifiers and regressors of sequences or tokens, "
        "and question answering, on encoders and decoders. Merge without that expert."
    )


def first_head_layer(task: str, network: Any, own: Mapping[str, Tensor], sample: Mapping[str, Tensor]) -> str:
    """The name of the first linear layer to run that belongs to this task alone."""
    owned, called = {id(value) for value in own.values()}, []
    layers = {
        name: layer
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Linear) and id(layer.weight) in owned
    }
    hooks = [
        layer.register_forward_pre_hook(lambda *_, name=name: called.append(name)) for name, layer in layers.items()
    ]
    with torch.no_grad():
        network(**sample)
    for hook in hooks:
        hook.remove()
    if not called:
        raise UserError(
            f"align cannot fit '{task}': its head was merged with the others', so it has no layer of its own."
        )
    return called[0]


class Tap(NamedTuple):
    """Where to listen in a task's network. The same place exists in its expert."""

    kind: str
    layer: str

    def read(self, network: Any, batch: Mapping[str, Tensor], readout: Readout | None = None) -> list[Reading]:
        """With a `readout`, the head gets the states through it."""
        batch = {name: value.to(network.device) for name, value in batch.items()}
        heard: list[Tensor] = []

        def listen(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            heard.append(inputs[0] if readout is None else readout(inputs[0]))
            return heard[-1]

        with network.get_submodule(self.layer).register_forward_pre_hook(listen):
            output = network(**batch)
        logits = (
            torch.stack([output.start_logits, output.end_logits], dim=2)
            if self.kind == "QuestionAnswering"
            else output.logits
        )
        readings = []
        for states, own, real in zip(heard[0].float(), logits.float(), batch["attention_mask"].bool(), strict=True):
            if self.kind != "SequenceClassification":
                readings.append(Reading(states[real], own[real]))
            else:  # a decoder's head reads every token, and answers from the last
                readings.append(Reading(states[None] if states.ndim == 1 else states[real][-1:], own[None]))
        return readings

    @torch.no_grad()
    def read_all(self, network: Any, tokens: Tokens, indices: Sequence[int]) -> list[Reading]:
        found = {}
        order = sorted(indices, key=lambda index: tokens.sizes[index])
        for start in range(0, len(order), INFERENCE_BATCH):
            batch = order[start : start + INFERENCE_BATCH]
            for index, reading in zip(batch, self.read(network, tokens.batch(batch)), strict=True):
                found[index] = Reading(reading.states.cpu().clone(), reading.logits.cpu().clone())
        return [found[index] for index in indices]

    def agreement(self, ours: Sequence[Reading], experts: Sequence[Reading]) -> float:
        """In percent: how often the answers are the same or, for numbers, their correlation."""
        if self.kind == "QuestionAnswering":
            answers = [torch.stack([each.logits.argmax(0) for each in side]) for side in (ours, experts)]
        elif ours[0].logits.shape[1] > 1:
            answers = [join(side).logits.argmax(1) for side in (ours, experts)]
        else:
            return 100 * float(
                torch.cat([join(ours).logits, join(experts).logits], dim=1).T.corrcoef()[0, 1].nan_to_num()
            )
        return 100 * float((answers[0] == answers[1]).float().mean())


def join(readings: Sequence[Reading]) -> Reading:
    return Reading(*map(torch.cat, zip(*readings, strict=True)))
