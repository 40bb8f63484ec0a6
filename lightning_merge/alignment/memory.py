"""How much memory an alignment needs, and whether Adam's state fits in a budget."""

from collections.abc import Iterable

from lightning_merge import defaults
from lightning_merge.errors import require
from lightning_merge.merging.schedule import PROCESS_BYTES
from lightning_merge.reporting import format_bytes
from lightning_merge.settings import parse_bytes
from lightning_merge.specs import Role, TensorSpec

_SLACK = 1.5  # what the allocator holds, over the activations that autograd saves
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
    one_batch = _SLACK * batch_size * longest * sum(widths)
    one_expert = weights + _SLACK * max(
        _PROBING_TOKENS * sum(widths), 2 * defaults.INFERENCE_BATCH * longest * max(widths)
    )
    trained = sum(spec.size for spec in linear)
    lean, full = (
        PROCESS_BYTES + 4 * (weights + max(one_expert, training))
        for training in (trained + one_batch, 3 * trained + tasks * one_batch)
    )
    require(
        lean <= budget,
        f"--max_memory is {format_bytes(budget)}, but aligning this model needs {format_bytes(lean + 5e6)}. "
        "Raise the budget, or align with a smaller --batch_size.",
    )
    return full > budget
