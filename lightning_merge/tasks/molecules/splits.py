"""Divides molecules into parts, with no seed. A key groups those that must stay together, and is 0 for one that is unreadable."""

from collections.abc import Callable, Sequence

import numpy as np
from rdkit import DataStructs, rdBase
from rdkit.Chem import rdFingerprintGenerator
from rdkit.SimDivFilters import rdSimDivPickers

from lightning_merge.tasks.modality import HELD_OUT_SHARE
from lightning_merge.tasks.molecules.examples import identities
from lightning_merge.tasks.molecules.featurise import parse
from lightning_merge.tasks.molecules.structures import AS_WRITTEN

CLUSTER_DISTANCE = 0.6  # between the clusters' leaders, as 1 − Tanimoto


def clusters(smiles: Sequence[str], form: str) -> list[int]:
    """Sphere exclusion, in an order that does not depend on the file's. Each molecule joins its nearest leader."""
    keys, morgan = identities(smiles, form)[1], rdFingerprintGenerator.GetMorganGenerator(radius=2)
    order = sorted(filter(keys.__getitem__, range(len(keys))), key=keys.__getitem__)
    with rdBase.BlockLogs():
        bits = [morgan.GetFingerprint(parse(smiles[index], form)[0]) for index in order]
    picks = list(rdSimDivPickers.LeaderPicker().LazyBitVectorPick(bits, len(bits), CLUSTER_DISTANCE)) if bits else []
    leaders, found = [bits[pick] for pick in picks], [0] * len(keys)
    for index, own in zip(order, bits, strict=True):
        found[index] = keys[order[picks[np.argmax(DataStructs.BulkTanimotoSimilarity(own, leaders))]]]
    return found


GROUPINGS: dict[str, Callable[[Sequence[str], str], list[int]]] = {
    "scaffold": lambda smiles, form: identities(smiles, form)[0],
    "random": lambda smiles, form: identities(smiles, form)[1],
    "cluster": clusters,
}


def groups_of(keys: Sequence[int], by_key: bool) -> list[list[int]]:
    """Largest first. Equal ones are ordered by their keys, which are hashes, or else as Hu et al. do: the later first."""
    groups: dict[int, list[int]] = {}
    for index, key in enumerate(keys):
        if key:
            groups.setdefault(key, []).append(index)
    return sorted(groups.values(), key=lambda group: (len(group), keys[group[0]] if by_key else group[0]), reverse=True)


def fill(groups: Sequence[list[int]], shares: Sequence[float]) -> list[list[int]]:
    """Puts each group whole into the first part that has room for it."""
    limits = np.cumsum(shares) * sum(map(len, groups))
    parts: list[list[int]] = [[] for _ in shares]
    for group in groups:
        filled = np.cumsum([len(part) for part in parts]) + len(group)
        parts[min([*np.flatnonzero(filled <= limits), len(parts) - 1])] += group
    return [sorted(part) for part in parts]


def fill_in_order(groups: Sequence[list[int]], shares: Sequence[float]) -> list[list[int]]:
    """Puts each group where its middle falls, so that no part has a group from after the next part's."""
    sizes = np.array(list(map(len, groups)))
    places = np.searchsorted(np.cumsum(shares)[:-1] * sizes.sum(), np.cumsum(sizes) - sizes / 2)
    return [
        sorted(index for group, own in zip(groups, places, strict=True) if own == part for index in group)
        for part in range(len(shares))
    ]


def fold_parts(groups: Sequence[list[int]], test: int, count: int) -> list[list[int]]:
    """Training, selection and test rows, where the test rows are one of `count` folds of about one size."""
    folds: list[list[list[int]]] = [[] for _ in range(count)]
    sizes = np.zeros(count)
    for group in groups:
        folds[sizes.argmin()].append(group)
        sizes[sizes.argmin()] += len(group)
    tested = folds.pop(test)
    rest = sorted((group for fold in folds for group in fold), key=lambda group: (-len(group), hash(tuple(group))))
    return [*fill(rest, [1 - HELD_OUT_SHARE, HELD_OUT_SHARE]), sorted(index for group in tested for index in group)]


def scaffold_split(smiles: Sequence[str], shares: Sequence[float]) -> list[list[int]]:
    """Hu et al.'s deterministic split of the readable molecules."""
    return fill(groups_of(identities(smiles, AS_WRITTEN)[0], by_key=False), shares)
