"""`gmerge --model`, where the encoder must be merged again."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

from lightning_merge.checkpoints.gnn import GnnCheckpoint
from lightning_merge.checkpoints.opening import Experts, open_experts
from lightning_merge.config_files import overlay
from lightning_merge.gmerging.inputs import coarse_method
from lightning_merge.gmerging.module import SETTINGS
from lightning_merge.merging.revision import Revision
from lightning_merge.methods import build_method, describe_method
from lightning_merge.store.merged import MergedFolder


class Revised(NamedTuple):
    inputs: dict[str, Any]  # GMergingInputs' arguments
    settings: dict[str, Any]  # GMergingModule's


def revise(
    model: str,
    base: str | None,
    experts: Experts | None,
    drop: Sequence[str] | None,
    remerge: bool,
    router: Mapping[str, Any] | None,
) -> Revised | None:
    """What a fresh gmerge of the new set of tasks takes. None if tasks are only added, which leaves the encoder as it is."""
    earlier = MergedFolder(model)
    record = earlier.record
    if "gmerging" not in record:
        return None  # GMergingInputs refuses it
    replaces = experts and not open_experts(experts, earlier.backbone).keys().isdisjoint(earlier.tasks)
    if not (drop or remerge or replaces):
        return None
    revision, method = Revision(earlier, base, experts, drop), record["config"]["method"]
    merged = sum(entry.get("distance") is not None for entry in record["experts"].values())
    default = coarse_method(method["name"], cast(GnnCheckpoint, earlier.backbone).network["conv"], merged)
    inputs = {
        "experts": revision.experts,
        "base": revision.base,
        # The default scale depends on the number of experts.
        "method": method["name"] if describe_method(build_method(default)) == method else method,
        "others": record["config"]["others"],
        "router": overlay(record["gmerging"]["router"], router or {}),
    }
    first = {"refit": False, **next(iter(record["gmerging"]["adapters"].values()))}
    return Revised(inputs, {name: first[name] for name in SETTINGS})
