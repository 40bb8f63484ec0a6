"""Featurised molecules: computed in parallel, cached by content, and batched as one graph."""

import json
from collections.abc import Callable, Sequence

import joblib
import numpy as np
import rdkit
import torch
import xxhash
from safetensors.numpy import load_file, save

from lightning_merge.models.graphs import GraphBatch
from lightning_merge.reporting import progress
from lightning_merge.storage import cache_folder, staged_file
from lightning_merge.tasks.examples import Examples
from lightning_merge.tasks.molecules import featurise

Arrays = dict[str, np.ndarray]
Featuriser = Callable[[Sequence[str]], Arrays]

_CHUNK = 1000
_PARALLEL_FROM = 4000


def compute(function: Featuriser, smiles: Sequence[str]) -> Arrays:
    smiles = [each.encode(errors="backslashreplace").decode() for each in smiles]  # RDKit then rejects a lone surrogate
    chunks = [smiles[start : start + _CHUNK] for start in range(0, max(1, len(smiles)), _CHUNK)]
    workers = min(len(chunks), torch.get_num_threads()) if len(smiles) >= _PARALLEL_FROM else 1
    results = joblib.Parallel(workers, return_as="generator")(map(joblib.delayed(function), chunks))
    parts = list(progress("Reading molecules", results, total=len(chunks), leave=False))
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def cached(function: Featuriser, smiles: Sequence[str]) -> Arrays:
    key = xxhash.xxh3_128_hexdigest(json.dumps([featurise.VERSION, rdkit.__version__, smiles]).encode())
    path = cache_folder("molecules", f"{function.__name__}-{key}.safetensors")
    if path.exists():
        return load_file(path)
    arrays = compute(function, smiles)
    with staged_file(path) as staged:
        staged.write_bytes(save(arrays))
    return arrays


def _spans(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges start … start + count, joined."""
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


class Molecules(Examples):
    padded = False

    def __init__(self, arrays: Arrays) -> None:
        self._atoms, self._bonds = arrays["atoms"], arrays["bonds"]
        self.sizes, self._bond_counts, codes = arrays["counts"].astype(np.int64).T
        self._first_atom = np.cumsum(self.sizes) - self.sizes
        self._first_bond = np.cumsum(self._bond_counts) - self._bond_counts
        self.errors = {int(index): featurise.ERRORS[codes[index]] for index in np.flatnonzero(codes)}

    @classmethod
    def encode(cls, smiles: Sequence[str], cache: bool = False) -> "Molecules":
        return cls((cached if cache else compute)(featurise.featurise, smiles))

    def batch(self, indices: Sequence[int]) -> GraphBatch:
        chosen = np.asarray(indices)
        sizes, bond_counts = self.sizes[chosen], self._bond_counts[chosen]
        atoms = self._atoms[_spans(self._first_atom[chosen], sizes)].astype(np.int64)
        bonds = self._bonds[_spans(self._first_bond[chosen], bond_counts)].astype(np.int64)
        bonds[:, :2] += np.repeat(np.cumsum(sizes) - sizes, bond_counts)[:, None]
        return GraphBatch.of(atoms, bonds, sizes)


def scaffold_split(smiles: Sequence[str], shares: Sequence[float]) -> list[list[int]]:
    """Hu et al.'s deterministic split of the readable molecules: whole scaffolds, largest first, into the first part with room."""
    groups: dict[int, list[int]] = {}
    for index, scaffold in enumerate(cached(featurise.identify, smiles)["hashes"][:, 0].tolist()):
        if scaffold:
            groups.setdefault(scaffold, []).append(index)
    limits = np.cumsum(shares) * sum(map(len, groups.values()))
    parts: list[list[int]] = [[] for _ in shares]
    for group in sorted(groups.values(), key=lambda group: (len(group), group[0]), reverse=True):
        filled = np.cumsum([len(part) for part in parts]) + len(group)
        parts[min([*np.flatnonzero(filled <= limits), len(parts) - 1])] += group
    return [sorted(part) for part in parts]
