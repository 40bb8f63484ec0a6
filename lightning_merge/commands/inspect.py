from typing import Any

from lightning_merge.errors import require
from lightning_merge.figures import heat_map, lines
from lightning_merge.outputs import OutputFolder
from lightning_merge.ownership import OutputKind
from lightning_merge.reporting import note, print_table
from lightning_merge.settings import require_positive
from lightning_merge.storage import write_record

_MATRICES = {
    "cosine": "Cosine between task vectors",
    "sar": "Subspace alignment: the row's task within the column's subspace",
    "sign_conflict": "Share of entries with opposite signs",
    "graph": "Task graph: each task's nearest, by cosine",
}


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
        sar: Compute subspace alignment, which takes most of the time.
        sar_energy: The share of the squared singular values that a leading subspace holds.
        neighbours: How many others each task is joined to in the graph.
        overwrite: Replace --out.
        trust_remote_code: Run Python code that a model brings with it.
    """
    import torch

    from lightning_merge.checkpoints.checkpoint import files_of
    from lightning_merge.checkpoints.opening import open_checkpoint, open_experts
    from lightning_merge.merging.inspection import inspect_plan
    from lightning_merge.merging.plan import MergePlan
    from lightning_merge.methods.average import Average
    from lightning_merge.precision import full_precision

    require_positive(neighbours=neighbours)
    require(0 < sar_energy <= 1, f"--sar_energy must be above 0 and at most 1, not {sar_energy}.")
    origin = open_checkpoint(base, trust_remote_code=trust_remote_code)
    opened = open_experts(experts, origin, trust_remote_code)
    folder = (
        None
        if out is None
        else OutputFolder(out, OutputKind.INSPECTION, overwrite, files_of([origin, *opened.values()]))
    )
    plan = MergePlan(origin, opened, Average(), exclude=exclude or ())
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with full_precision(device):
        found = inspect_plan(plan, sar_energy if sar else None, neighbours, device)
    tasks, layers = found["tasks"], found["norm_by_layer"]
    matrices = {key: title for key, title in _MATRICES.items() if found[key] is not None}
    _print("Task-vector norm", "layer", tasks, {**layers, "whole model": found["norm"]})
    for key, title in matrices.items():
        _print(title, "", tasks, dict(zip(tasks, found[key], strict=True)))
    if folder is not None:
        with folder.build() as staged:
            write_record(staged / "inspect.json", found)
            by_task = {task: [values[index] for values in layers.values()] for index, task in enumerate(tasks)}
            lines("Task-vector norm by layer", list(layers), by_task).savefig(staged / "norm_by_layer.png", dpi=120)
            for key, title in matrices.items():
                heat_map(title, found[key], tasks, tasks).savefig(staged / f"{key}.png", dpi=120)
        note(f"Wrote {out}.")
    return found


def _print(title: str, corner: str, tasks: list[str], rows: dict[str, list[float]]) -> None:
    print_table(
        title, [corner, *tasks], [[name, *(f"{value:.3f}" for value in values)] for name, values in rows.items()]
    )
