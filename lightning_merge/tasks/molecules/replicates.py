"""Rows that hold the same molecule."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_merge.errors import warn
from lightning_merge.reporting import note
from lightning_merge.tasks.molecules.examples import identities
from lightning_merge.tasks.rows import Rows


def molecule_keys(rows: Rows, form: str) -> list[int]:
    return identities([smiles for (smiles,) in rows.inputs], form)[1]


def merge_replicates(rows: Rows, is_binary: Sequence[bool], form: str, origin: object) -> Rows:
    """One row for each molecule, in the place of its first. The targets are values and then their qualifiers."""
    groups: dict[int, list[int]] = {}
    for index, key in enumerate(molecule_keys(rows, form)):
        groups.setdefault(key or -index - 1, []).append(index)
    if len(groups) == len(rows):
        return rows
    merged, binary = rows.take([group[0] for group in groups.values()]), torch.tensor(is_binary, dtype=torch.bool)
    repeated = opposed = 0
    for place, group in enumerate(groups.values()):
        repeated += len(group) > 1
        if len(group) > 1 and is_binary:
            values, sides = rows.targets[group].chunk(2, dim=1)
            merged.targets[place] = _resolve(values, sides, binary)
            opposed += bool(((values == 0).any(0) & (values == 1).any(0) & binary).any())
    found = f"{origin} has {len(rows) - len(groups)} duplicate rows, of {repeated} molecules"
    if opposed:
        warn(
            f"{found}, and {opposed} have opposite labels. Each molecule gets its majority label, or none if that is a tie."
        )
    elif is_binary:
        note(f"{found}. Each molecule gets the median of its labels.")
    return merged


def _resolve(values: Tensor, sides: Tensor, binary: Tensor) -> Tensor:
    """The median of the exact values. Bounds count only where there is none, and only if they point one way."""
    has_exact = (sides == 0).any(0)
    middle = values.masked_fill(has_exact & (sides != 0), torch.nan).nanquantile(0.5, dim=0)
    side = sides.nanmean(0).masked_fill(has_exact, 0)
    undecided = (binary & (middle == 0.5)) | (~has_exact & (side.abs() != 1))
    return torch.stack([middle, side]).masked_fill(undecided, torch.nan).flatten()


def warn_of_leak(training: Rows, scored: Rows, form: str, what: str) -> None:
    seen = set(molecule_keys(training, form)) - {0}
    if shared := sum(key in seen for key in molecule_keys(scored, form)):
        warn(
            f"{what}: {shared} of its {len(scored)} molecules are also in the training rows, so its scores will be too high."
        )
