from typing import Any

from lightning_merge.errors import require
from lightning_merge.outputs import OutputFolder
from lightning_merge.ownership import OutputKind
from lightning_merge.reporting import note
from lightning_merge.settings import require_positive


def inspect(
    base: str,
    experts: list[str] | dict[str, str],
    out: str | None = None,
    *,
    exclude: list[str] | None = None,
    sar: bool = True,
    sar_energy: float = 0.9,
    neighbours: int = 2,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Show how far each expert moved and how the experts relate, before any merge.

    Args:
        base: The model that the experts were fine-tuned from.
        experts: One NAME=PATH or NAME=HUB_ID per expert.
        out: A folder for inspect.json and the figures. Without it, only tables are printed.
        exclude: Regular expressions for tensors to leave out.
        sar: Compute subspace alignment: how much of each task vector lies in another's leading directions. It is slow.
        sar_energy: The share of the squared singular values that a leading subspace holds.
        neighbours: How many others each task is joined to in the graph.
        overwrite: Replace --out.
        trust_remote_code: Run Python code that a model brings with it.
    """
    from lightning_merge.checkpoints.checkpoint import files_of
    from lightning_merge.checkpoints.opening import open_checkpoint, open_experts
    from lightning_merge.merging.inspection import inspect_experts
    from lightning_merge.merging.inspection_report import print_inspection, write_inspection

    require_positive(neighbours=neighbours)
    require(0 < sar_energy <= 1, f"--sar_energy must be above 0 and at most 1, not {sar_energy}.")
    origin = open_checkpoint(base, trust_remote_code=trust_remote_code)
    opened = open_experts(experts, origin, trust_remote_code)
    inputs = files_of([origin, *opened.values()])
    folder = None if out is None else OutputFolder(out, OutputKind.INSPECTION, overwrite, inputs)
    found = inspect_experts(origin, opened, exclude or (), sar_energy if sar else None, neighbours)
    print_inspection(found)
    if folder is not None:
        with folder.build() as staged:
            write_inspection(staged, found)
        note(f"Wrote {out}.")
    return found
