"""How much memory an alignment needs, and whether Adam's state fits in a budget."""

from collections.abc import Iterable

from lightning_merge import defaults
from lightning_merge.errors import require
from lightning_merge.merging.schedule import PROCESS_BYTES
from lightning_merge.reporting import format_bytes
from lightning_merge.settings import parse_bytes
from lightning_merge.specs import Role, TensorSpec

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
    require(
        lean <= budget,
        f"--max_memory is {format_bytes(budget)}, but aligning this model needs {format_bytes(lean + 5e6)}. "
        "Raise the budget, or align with a smaller --batch_size.",
    )
    return full > budget
