"""How much memory an alignment needs, and how it can keep within a budget."""

from collections.abc import Iterable
from typing import Any

from lightning_merge import defaults
from lightning_merge.errors import require
from lightning_merge.merging.schedule import PROCESS_BYTES
from lightning_merge.reporting import format_bytes
from lightning_merge.serving.samples import TOKENS_CACHED
from lightning_merge.settings import parse_bytes
from lightning_merge.specs import Role, TensorSpec
from lightning_merge.tasks.text.dialogue import TOKENS_AT_ONCE

_SLACK = 1.5  # what the allocator holds, over the activations that autograd saves
_MARGIN = 1.25  # measured peaks are up to 15% above the sum of the parts
_WRITER_BYTES = 1_000_000_000
_PROBING_TOKENS = 1200  # balancing probes holds about as much as training on this many tokens


def must_be_lean(
    max_memory: int | str | None, backbone: Iterable[TensorSpec], tasks: int, batch_size: int, longest: int
) -> bool:
    """Whether Adam, with every task's activations, is over the budget. Refuses if DistilModule's lean mode is too.

    `longest` is the most tokens in an input.
    """
    if max_memory is None:
        return False
    budget, specs = parse_bytes(max_memory, "--max_memory"), [spec for spec in backbone if spec.tied_to is None]
    weights = sum(spec.size for spec in specs)
    linear = [spec for spec in specs if spec.role is Role.LINEAR]
    widths = [sum(spec.shape) for spec in linear]  # of a layer's input and output together
    trained, one_batch = sum(spec.size for spec in linear), _SLACK * batch_size * longest * sum(widths)
    running_expert = _SLACK * max(_PROBING_TOKENS * sum(widths), 2 * defaults.INFERENCE_BATCH * longest * max(widths))
    # The merged model and one expert. The allocator keeps much of what comes before training, so that counts to the end.
    before = 4 * 2 * weights + max(4 * running_expert, _WRITER_BYTES)
    # Lean training adds a gradient, and the copy that Lightning makes to save a checkpoint. Adam's moments are copied too.
    training = 2 * trained + one_batch, 6 * trained + tasks * one_batch
    lean, full = (PROCESS_BYTES + _MARGIN * (before + 4 * values) for values in training)
    _require_room(budget, lean, ", or align with a smaller --batch_size")
    return full > budget


def tokens_that_fit(
    max_memory: int | str | None, backbone: Iterable[TensorSpec], config: Any, rank: int, longest: int
) -> int | None:
    """How many tokens a language model can train on at once. Refuses if that is under `longest`, the most in an input."""
    if max_memory is None:
        return None
    budget, specs = parse_bytes(max_memory, "--max_memory"), [spec for spec in backbone if spec.tied_to is None]
    widths = sum(sum(spec.shape) for spec in specs if spec.role is Role.LINEAR and not spec.per_token)
    config = config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    keys = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) / heads
    # A model as stored and in float32, and the corrections with their gradients, Adam's moments and a checkpoint's copies.
    fixed = 1.5 * sum(spec.size for spec in specs) + 7 * rank * widths
    fixed += 2 * config.num_hidden_layers * keys * TOKENS_CACHED  # sampling's keys and values: the allocator keeps them
    scoring, per_token = 4 * config.vocab_size * TOKENS_AT_ONCE, _SLACK * widths + 4 * config.vocab_size
    _require_room(budget, PROCESS_BYTES + _MARGIN * 4 * (fixed + max(scoring, longest * per_token)))
    return int(((budget - PROCESS_BYTES) / (_MARGIN * 4) - fixed) / per_token)


def _require_room(budget: int, needed: float, otherwise: str = "") -> None:
    require(
        needed <= budget,
        f"--max_memory is {format_bytes(budget)}, but aligning this model needs {format_bytes(needed + 5e6)}. "
        f"Raise the budget{otherwise}.",
    )
