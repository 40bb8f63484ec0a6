"""Edits probes until an expert gives each of its classes about equally often.

Some experts put nearly all random words in one class. A head that is refitted on such probes learns the wrong threshold.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_merge.defaults import INFERENCE_BATCH
from lightning_merge.tasks.text.tokens import Tokens

_ROUNDS = 5
_CANDIDATES = 3000
_EDITED_SHARE = 0.3  # of a probe's tokens, in each round
_PULL = 3.0  # of the gradient, in standard deviations over candidates, against a token's log probability


def even_out(answers: Sequence[int], classes: int) -> dict[int, int]:
    """The probes to change, each with its new class. The others already fill their class's share."""
    room = np.bincount(np.arange(len(answers)) % classes, minlength=classes)
    surplus = []
    for index, answer in enumerate(answers):
        if room[answer]:
            room[answer] -= 1
        else:
            surplus.append(index)
    return dict(zip(surplus, np.repeat(np.arange(classes), room).tolist(), strict=True))


def steer(network: Any, probes: Tokens, wanted: Mapping[int, int], chances: np.ndarray, seed: int) -> None:
    """Redraws tokens in place, favouring those that the gradient says would give a probe its `wanted` class."""
    generator = torch.Generator().manual_seed(seed)
    every = torch.from_numpy(chances)
    likeliest, candidates = every.topk(min(_CANDIDATES, int(every.count_nonzero())))
    table = network.get_input_embeddings().weight.detach()[candidates]
    pending = sorted(wanted, key=lambda index: probes.sizes[index])
    for _ in range(_ROUNDS):
        batches, pending = [pending[at : at + INFERENCE_BATCH] for at in range(0, len(pending), INFERENCE_BATCH)], []
        for indices in batches:
            batch = probes.batch(indices)
            missed, gradient = _misses_and_gradient(network, batch, torch.tensor([wanted[index] for index in indices]))
            ids, real = batch["input_ids"], batch["attention_mask"].bool()
            ordinary = real & torch.isin(ids, every.nonzero())  # special tokens have no chance
            edited = ordinary & missed[:, None] & (torch.rand(ids.shape, generator=generator) < _EDITED_SHARE)
            if edited.any():
                gains = (gradient[edited] @ table.T).cpu()
                gains = (gains - gains.mean(1, keepdim=True)) / gains.std(1, correction=0, keepdim=True).clamp(
                    min=1e-30
                )
                drawn = torch.multinomial((likeliest.log() + _PULL * gains).softmax(1), 1, generator=generator)
                ids[edited] = candidates[drawn[:, 0]]
            for row in missed.nonzero()[:, 0].tolist():
                probes.fields["input_ids"][indices[row]] = ids[row, real[row]].tolist()
                pending.append(indices[row])


def _misses_and_gradient(network: Any, batch: Mapping[str, Tensor], wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Which probes miss their class, and the gradient of its log probability in each token's embedding."""
    embedded: list[Tensor] = []

    def as_leaf(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()  # some models add to it in place

    wanted = wanted.to(network.device)
    with network.get_input_embeddings().register_forward_hook(as_leaf), torch.enable_grad():
        logits = network(**{name: value.to(network.device) for name, value in batch.items()}).logits
        [gradient] = torch.autograd.grad(logits.log_softmax(1).gather(1, wanted[:, None]).sum(), embedded[0])
    # Some models pad their input further.
    return (logits.argmax(1) != wanted).cpu(), gradient[:, : batch["input_ids"].shape[1]]
