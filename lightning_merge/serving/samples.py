"""Text that a language model writes itself, with its own probabilities for each token. It needs no data and no prompt."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from lightning_merge.defaults import INFERENCE_BATCH
from lightning_merge.errors import require
from lightning_merge.reporting import progress
from lightning_merge.tasks.examples import Examples
from lightning_merge.tasks.text.dialogue import TOKENS_AT_ONCE, Encoded, ScoredTokens, chat_ids, predicted
from lightning_merge.tasks.text.tokens import length_limit, network_inputs

_LIKELIEST, _DRAWN = 64, 192  # tokens whose probabilities are kept: the likeliest, and a draw from the rest
_TEXT_TOKENS, _QUESTION_TOKENS, _ANSWER_TOKENS = 24, 24, 56
_PILOT_TEXTS, _PILOT_TOKENS, _WARM_UP_TOKENS = 32, 48, 8
_AT_ONCE = 64
LONGEST_SAMPLE = 128  # with a usual chat template
TOKENS_CACHED = _AT_ONCE * LONGEST_SAMPLE
_PLACEHOLDER = "\ue000"


def write_samples(network: Any, tokenizer: Any, count: int, seed: int, enough_tokens: float = math.inf) -> ScoredTokens:
    """A chat model writes a user's message and then its answer, through its template. Any other writes plain text."""
    require(tokenizer is not None, "A language model needs its tokenizer to write samples. Save one into its folder.")
    rows: list[Encoded] = []
    with torch.random.fork_rng([network.device] if network.device.type == "cuda" else []):
        torch.manual_seed(seed)
        for start in progress("Sampling", range(0, count, _AT_ONCE), leave=False):
            if sum(len(ids) for ids, _ in rows) >= enough_tokens:
                break
            size = min(_AT_ONCE, count - start)
            rows += (
                _conversations(network, tokenizer, size)
                if tokenizer.chat_template
                else _texts(network, tokenizer, size, [ids for ids, _ in rows])
            )
    return ScoredTokens(rows)


def _ends(network: Any, tokenizer: Any) -> list[int]:
    named = network.generation_config.eos_token_id
    return [
        each for each in (*(named if isinstance(named, list) else [named]), tokenizer.eos_token_id) if each is not None
    ]


@torch.no_grad()
def _continue(network: Any, tokenizer: Any, prompts: Sequence[list[int]], most: int) -> list[list[int]]:
    """At temperature 1, whatever the model's generation config prefers, up to and with an end token."""
    batch = ScoredTokens([(ids, [True] * len(ids)) for ids in prompts], pad_left=True).batch(range(len(prompts)))
    ends, length = _ends(network, tokenizer), batch["input_ids"].shape[1]
    plain = {
        "temperature": 1.0,
        "top_k": 0,
        "top_p": 1.0,
        "repetition_penalty": 1.0,
        "num_beams": 1,
        "max_length": None,
    }
    written = network.generate(
        **network_inputs(batch, network.device),
        **plain,
        do_sample=True,
        max_new_tokens=max(1, min(most, length_limit(tokenizer, network) - length)),
        eos_token_id=ends or None,
        pad_token_id=ends[0] if ends else 0,
    )
    return [
        own[: next((place + 1 for place, token in enumerate(own) if token in ends), None)]
        for own in written[:, length:].tolist()
    ]


def _joined(prompt: list[int], written: list[int]) -> Encoded:
    return prompt + written, [False] * len(prompt) + [True] * len(written)


def _texts(network: Any, tokenizer: Any, count: int, earlier: list[list[int]]) -> list[Encoded]:
    """If the tokenizer puts no token before a text, fine-tuning saw none. Then a text starts with a word that the model wrote."""
    starts = (tokenizer.bos_token_id, network.config.get_text_config().bos_token_id, *_ends(network, tokenizer), 0)
    start = next(each for each in starts if each is not None)
    prompts = [[start]] * count
    if tokenizer("a")["input_ids"][0] != start:
        prompts = _openings(
            tokenizer, earlier or _continue(network, tokenizer, [[start]] * _PILOT_TEXTS, _PILOT_TOKENS), count
        )
    return list(map(_joined, prompts, _continue(network, tokenizer, prompts, _TEXT_TOKENS)))


def _openings(tokenizer: Any, texts: list[list[int]], count: int) -> list[list[int]]:
    """Tokens from late in `texts`, where the model has found its subject, spelt as at the start of a text."""
    late = [token for ids in texts for token in ids[_WARM_UP_TOKENS:-1]] or [ids[0] for ids in texts]
    return [
        tokenizer(tokenizer.decode([late[place]]).strip(), add_special_tokens=False)["input_ids"][:1] or [late[place]]
        for place in torch.randint(len(late), (count,)).tolist()
    ]


def _conversations(network: Any, tokenizer: Any, count: int) -> list[Encoded]:
    opening = tokenizer.apply_chat_template([{"role": "user", "content": _PLACEHOLDER}], tokenize=False).partition(
        _PLACEHOLDER
    )[0]
    start = tokenizer(opening, add_special_tokens=False)["input_ids"] or _ends(network, tokenizer)[:1]
    questions = tokenizer.batch_decode(
        _continue(network, tokenizer, [start] * count, _QUESTION_TOKENS), skip_special_tokens=True
    )
    prompts = [chat_ids(tokenizer, [{"role": "user", "content": each.strip()}], open_turn=True) for each in questions]
    return list(map(_joined, prompts, _continue(network, tokenizer, prompts, _ANSWER_TOKENS)))


def _scored_logits(network: Any, batch: Mapping[str, Tensor]) -> Tensor:
    logits = network(**network_inputs(batch, network.device), use_cache=False).logits
    return logits[:, :-1][predicted(batch).to(logits.device)].float()


def _kept(logs: Tensor) -> Tensor:
    """Each row's likeliest tokens, and then others at even steps of their cumulative probability."""
    likeliest = logs.topk(min(_LIKELIEST, logs.shape[1] - 1)).indices
    cumulative = logs.exp().scatter_(1, likeliest, 0).cumsum_(1)
    steps = (torch.arange(_DRAWN, device=logs.device) + 0.5) / _DRAWN
    return torch.cat([likeliest, torch.searchsorted(cumulative, cumulative[:, -1:] * steps)], dim=1)


class TokenChances(NamedTuple):
    """Some of an expert's next tokens at each scored position of each input, and their log-probabilities.

    Counting all unlikely tokens as one would let another expert's favourites pass for them.
    """

    ids: dict[int, Tensor]
    logs: dict[int, Tensor]

    @classmethod
    @torch.no_grad()
    def of(cls, network: Any, tokens: Examples) -> Self:
        found = cls({}, {})
        for rows in progress("Running the expert", tokens.inference_batches(INFERENCE_BATCH), leave=False):
            batch = tokens.batch(rows)
            logs = _scored_logits(network, batch).log_softmax(1)
            ids, counts = _kept(logs), predicted(batch).sum(1).tolist()
            found.ids.update(zip(rows, ids.cpu().split(counts), strict=True))
            found.logs.update(zip(rows, logs.gather(1, ids).cpu().split(counts), strict=True))
        return found

    def divergences(self, network: Any, batch: Mapping[str, Tensor], rows: Sequence[int]) -> Tensor:
        """KL(expert ‖ network) at each scored position, in nats."""
        logits = _scored_logits(network, batch)
        ids, theirs = (torch.cat([each[row] for row in rows]).to(logits.device) for each in self)
        ours = logits.gather(1, ids) - logits.logsumexp(1, keepdim=True)
        gaps, chances = theirs - ours, theirs[:, :-_DRAWN].exp()
        rest = (1 - chances.sum(1)).clamp(min=0)
        return (chances * gaps[:, :-_DRAWN]).sum(1) + rest * gaps[:, -_DRAWN:].mean(1)

    @torch.no_grad()
    def divergence(self, network: Any, tokens: Examples, rows: Sequence[int]) -> float:
        """The mean over these inputs' tokens."""
        size = max(1, TOKENS_AT_ONCE // int(tokens.sizes.max()))
        batches = (rows[start : start + size] for start in range(0, len(rows), size))
        return max(0.0, float(torch.cat([self.divergences(network, tokens.batch(own), own) for own in batches]).mean()))
