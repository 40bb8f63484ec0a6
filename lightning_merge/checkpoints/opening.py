"""Opens the paths and Hub ids that a user gives as checkpoints."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.checkpoints.gnn import GnnCheckpoint, GnnLayout, is_gnn
from lightning_merge.checkpoints.layout import HEADS, MERGE_FILE, RESIDUALS, Layout
from lightning_merge.checkpoints.pretrained import resolve_pretrained
from lightning_merge.checkpoints.source import find_source
from lightning_merge.checkpoints.tensor_files import ADAPTER_NAMES, Weights
from lightning_merge.errors import UserError, require, warn
from lightning_merge.settings import check_task_name

Experts = Sequence[str | Path] | Mapping[str, str | Path]


def locate(reference: str | Path, data: str | None = None) -> Checkpoint:
    """A checkpoint's files, before its tensors have names. `data` is a root with the pretrained molecular encoders."""
    source = find_source(resolve_pretrained(reference, data))
    return Checkpoint(source, Weights(source.weights))


def open_checkpoint(
    reference: str | Path, base: Checkpoint | None = None, trust_remote_code: bool = False, data: str | None = None
) -> Checkpoint:
    return interpret(locate(reference, data), base, trust_remote_code)


def interpret(located: Checkpoint, base: Checkpoint | None, trust_remote_code: bool) -> Checkpoint:
    """Names the tensors by their architecture, which for a transformer takes seconds of imports."""
    source, weights = located.source, located.weights
    if is_gnn(weights):
        return GnnCheckpoint(source, weights)

    from lightning_merge.checkpoints.hf.lora import LoraCheckpoint
    from lightning_merge.checkpoints.hf.text_only import TextOnlyCheckpoint, is_text_only
    from lightning_merge.checkpoints.hf.transformer import TransformerCheckpoint

    text_base = base if isinstance(base, TransformerCheckpoint) else None
    if source.weights.name not in ADAPTER_NAMES:
        full = TransformerCheckpoint(source, weights, trust_remote_code, text_base)
        return TextOnlyCheckpoint(full, text_base) if text_base and is_text_only(full, text_base) else full
    if text_base is None:
        raise UserError(f"{located} is a LoRA adapter, and a full model is needed here. Give it to merge as an expert.")
    return LoraCheckpoint(source, weights, text_base)


def layout_of(base: Checkpoint, experts: Mapping[str, Checkpoint]) -> Layout:
    """How a merge of `experts` over `base` is stored. Refuses experts that do not fit."""
    if isinstance(base, GnnCheckpoint):
        return GnnLayout(base, experts)

    from lightning_merge.checkpoints.hf.transformer_layout import TransformerLayout

    return TransformerLayout(base, experts)  # type: ignore[arg-type]


def require_single_model(checkpoint: Checkpoint) -> None:
    """As an input, a merged model would be only its backbone: what it keeps for each task would vanish."""
    folder = checkpoint.source.folder
    if checkpoint.source.is_folder and (folder / MERGE_FILE).exists():
        own = [path for path in folder.glob(f"{HEADS}/*/*.safetensors") if Weights(path).tensors]
        require(
            not own and not (folder / RESIDUALS).exists(),
            f"{checkpoint} is a merged model, and its tasks' heads would be lost. Merge its experts again with the new ones, "
            f"export one of its tasks and give that, or give {checkpoint.source.weights} to use only its backbone.",
        )


def split_names(entries: Experts) -> list[tuple[str | None, str]]:
    """(name, reference) for entries written as NAME=REFERENCE or REFERENCE."""
    if isinstance(entries, Mapping):
        return [(check_task_name(str(name)), str(reference)) for name, reference in entries.items()]
    pairs: list[tuple[str | None, str]] = []
    for entry in map(str, [entries] if isinstance(entries, str | Path) else entries):
        name, equals, reference = entry.partition("=")
        # Training runs leave folders such as runs/lr=1e-4.
        named = equals and not Path(entry).expanduser().exists()
        pairs.append((check_task_name(name), reference) if named else (None, entry))
    return pairs


def open_experts(experts: Experts, base: Checkpoint | None, trust_remote_code: bool = False) -> dict[str, Checkpoint]:
    return {name: interpret(each, base, trust_remote_code) for name, each in locate_experts(experts).items()}


def locate_experts(experts: Experts) -> dict[str, Checkpoint]:
    opened: dict[str, Checkpoint] = {}
    for name, reference in split_names(experts):
        expert = locate(reference)
        require_single_model(expert)
        name = check_task_name(name or (expert.task or {}).get("name") or expert.source.default_name)
        for other_name, other in opened.items():
            # Names that differ only in case would share a folder on macOS and Windows.
            require(
                other_name.casefold() != name.casefold(),
                f"Two experts are named '{name}': {other} and {expert}. Name them apart, as in a={other} b={expert}.",
            )
            if other.source.weights.resolve() == expert.source.weights.resolve():
                warn(f"Experts '{other_name}' and '{name}' are the same checkpoint, which will count twice.")
        opened[name] = expert
    require(opened, "Give at least one expert, as in --experts cola=DIR.")
    return opened
