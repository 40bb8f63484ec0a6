"""Captures the activations that a task's head reads, and the logits that it gives."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_merge.alignment.refit import StateMap
from lightning_merge.checkpoints.hf.classes import class_for
from lightning_merge.defaults import INFERENCE_BATCH
from lightning_merge.errors import UserError, require
from lightning_merge.serving.text import TextModel
from lightning_merge.tasks.kind import Kind
from lightning_merge.tasks.text.tokens import Tokens


class Activations(NamedTuple):
    """Of one input: a row for the sequence, or one for each real token."""

    states: Tensor  # the input of the head's first linear layer
    logits: Tensor


def join(activations: Sequence[Activations]) -> Activations:
    return Activations(*map(torch.cat, zip(*activations, strict=True)))


class HeadInput(NamedTuple):
    """The head's first linear layer. A hook captures its input, to compare merged and expert activations."""

    kind: Kind
    layer: str  # its name, which is the same in the merged model and in the expert

    @classmethod
    def find(cls, model: TextModel, task: str) -> "HeadInput":
        """The first linear layer to run that belongs to this task alone."""
        network, kind = model[task], model.definitions.get(task)
        is_standard = kind is not None and type(network) is class_for(f"AutoModelFor{kind.head}", network.config)
        if kind is None or kind.generates or not is_standard or network.config.is_encoder_decoder:
            raise UserError(
                f"align cannot fit '{task}', a {type(network).__name__}. It fits classifiers and regressors of sequences or tokens, "
                "and question answering, on encoders and decoders. Merge without that expert."
            )
        owned, called = {id(value) for value in model.head(task).values()}, []
        with torch.no_grad(), ExitStack() as hooks:
            for name, layer in network.named_modules():
                if isinstance(layer, nn.Linear) and id(layer.weight) in owned:
                    hooks.enter_context(layer.register_forward_pre_hook(lambda *_, name=name: called.append(name)))
            network(**model.tokens(task, [("a",)]).batch([0]))
        require(
            called, f"align cannot fit '{task}': its head was merged with the others', so it has no layer of its own."
        )
        return cls(kind, called[0])

    def capture(
        self, network: Any, batch: Mapping[str, Tensor], correction: StateMap | None = None, to_host: bool = False
    ) -> list[Activations]:
        """Runs a batch. With a `correction`, the head gets the states after that map."""
        batch = {name: value.to(network.device) for name, value in batch.items()}
        captured: list[Tensor] = []

        def hook(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            captured.append(inputs[0] if correction is None else correction(inputs[0]))
            return captured[-1]

        with network.get_submodule(self.layer).register_forward_pre_hook(hook):
            logits = self.kind.logits(network(**batch))
        states, logits, real = (
            each.cpu() if to_host else each
            for each in (captured[0].float(), logits.float(), batch["attention_mask"].bool())
        )
        if self.kind.per_token:
            counts = real.sum(1).tolist()
            return list(map(Activations, states[real].split(counts), logits[real].split(counts)))
        if states.ndim == 3:  # a decoder's head reads every token, and answers from the last
            states = states.take_along_dim(real.cumsum(1).argmax(1)[:, None, None], dim=1)[:, 0]
        return list(map(Activations, states.split(1), logits.split(1)))

    @torch.no_grad()
    def capture_all(self, network: Any, tokens: Tokens, indices: Sequence[int]) -> list[Activations]:
        found = {}
        order = sorted(indices, key=lambda index: tokens.sizes[index])
        for start in range(0, len(order), INFERENCE_BATCH):
            batch = order[start : start + INFERENCE_BATCH]
            for index, each in zip(batch, self.capture(network, tokens.batch(batch), to_host=True), strict=True):
                found[index] = Activations(each.states.clone(), each.logits.clone())
        return [found[index] for index in indices]
