"""A language model's inputs as token ids, with the tokens that it is scored on."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from torch import Tensor

from lightning_merge.errors import UserError, first_line, require
from lightning_merge.tables.columns import Inputs
from lightning_merge.tables.table import BROKEN_TEXT, is_broken_text
from lightning_merge.tasks.text.tokens import ROW_FIELD, TOKENIZING, Tokens

TOKENS_AT_ONCE = 1024  # each has a logit for the whole vocabulary

Encoded = tuple[list[int], list[bool]]  # ids, and whether each is predicted


class Chat(str):
    """A conversation, as its JSON."""

    messages: list[dict[str, Any]]

    @classmethod
    def of(cls, text: str, messages: list[dict[str, Any]]) -> Self:
        chat = cls(text)
        chat.messages = messages
        return chat


class ScoredTokens(Tokens):
    """A batch's rows field marks the tokens to predict. Padding on the right needs no care in a decoder."""

    def __init__(self, rows: Sequence[Encoded], pad_id: int = 0, pad_left: bool = False) -> None:
        super().__init__(
            {"input_ids": [ids for ids, _ in rows], ROW_FIELD: [list(map(int, own)) for _, own in rows]},
            pad_id,
            pad_left,
        )
        self.errors |= {index: "it has no token to predict" for index, (_, own) in enumerate(rows) if not any(own[1:])}

    @classmethod
    def of_inputs(cls, tokenizer: Any, inputs: Sequence[Inputs], max_length: int, with_end: bool) -> Self:
        """`with_end` closes a text or a completion with the end token, so that training teaches the model to stop."""
        broken = {index for index, texts in enumerate(inputs) if any(map(is_broken_text, texts))}
        with TOKENIZING:
            rows = [
                ([], []) if index in broken else _encode(tokenizer, texts, with_end)
                for index, texts in enumerate(inputs)
            ]
        tokens = cls([(ids[:max_length], own[:max_length]) for ids, own in rows], tokenizer.pad_token_id or 0)
        tokens.truncated = sum(len(ids) > max_length for ids, _ in rows)
        tokens.errors |= dict.fromkeys(broken, BROKEN_TEXT)
        return tokens

    def inference_batches(self, batch_size: int) -> list[list[int]]:
        batches: list[list[int]] = []
        for index in sorted(self.usable(), key=lambda index: -self.sizes[index]):
            if not batches or len(batches[-1]) >= min(batch_size, TOKENS_AT_ONCE // self.sizes[batches[-1][0]]):
                batches.append([])
            batches[-1].append(index)
        return batches


def predicted(batch: Mapping[str, Tensor]) -> Tensor:
    """For each position but the last, whether the next token is scored."""
    return batch[ROW_FIELD][:, 1:].bool()


def chat_ids(tokenizer: Any, messages: Sequence[Any], open_turn: bool) -> list[int]:
    """With `open_turn`, up to where the assistant would start to answer."""
    require(
        tokenizer.chat_template,
        "These rows are conversations, and the model has no chat template. Give 'prompt' and 'completion'.",
    )
    try:
        text = tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=open_turn)
    except Exception as error:  # a template raises what it likes
        raise UserError(f"The model's chat template refuses a conversation: {first_line(error)}") from error
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _shared(first: list[int], second: list[int]) -> int:
    """How many leading ids are equal."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (one, other) in pairs if one != other), min(len(first), len(second)))


def _encode(tokenizer: Any, texts: Inputs, with_end: bool) -> Encoded:
    if isinstance(texts[0], Chat):
        messages = texts[0].messages
        ids = chat_ids(tokenizer, messages, open_turn=False)
        scored = np.zeros(len(ids), dtype=bool)
        for turn in (turn for turn, message in enumerate(messages) if message["role"] == "assistant" and turn):
            start, end = (
                _shared(ids, chat_ids(tokenizer, messages[: turn + done], not done)) for done in (False, True)
            )
            scored[start:end] = True
        return ids, scored.tolist()
    ids = tokenizer("".join(texts), verbose=False)["input_ids"]
    if with_end and ids and tokenizer.eos_token_id not in (None, ids[-1]):
        ids.append(tokenizer.eos_token_id)
    start = _shared(ids, tokenizer(texts[0], verbose=False)["input_ids"]) if len(texts) == 2 else 0
    return ids, [place >= start for place in range(len(ids))]
