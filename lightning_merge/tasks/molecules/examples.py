"""Featurised molecules: computed in parallel, cached by content, and batched as one graph."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import joblib
import numpy as np
import rdkit
import torch
import xxhash
from safetensors.numpy import load_file, save

from lightning_merge.models.graphs import GraphBatch, spans
from lightning_merge.reporting import progress
from lightning_merge.storage import cache_folder, staged_file
from lightning_merge.tasks.examples import Examples
from lightning_merge.tasks.molecules import featurise
from lightning_merge.tasks.molecules.structures import AS_WRITTEN

Arrays = dict[str, np.ndarray]
Featuriser = Callable[..., Arrays]

_CHUNK = 1000
_PARALLEL_FROM = 4000


def compute(function: Featuriser, smiles: Sequence[str], *options: Any) -> Arrays:
    smiles = [each.encode(errors="backslashreplace").decode() for each in smiles]  # RDKit then rejects a lone surrogate
    chunks = [smiles[start : start + _CHUNK] for start in range(0, max(1, len(smiles)), _CHUNK)]
    workers = min(len(chunks), torch.get_num_threads()) if len(smiles) >= _PARALLEL_FROM else 1
    results = joblib.Parallel(workers, return_as="generator")(
        joblib.delayed(function)(chunk, *options) for chunk in chunks
    )
    parts = list(progress("Reading molecules", results, total=len(chunks), leave=False))
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def cached(function: Featuriser, smiles: Sequence[str], *options: Any) -> Arrays:
    key = xxhash.xxh3_128_hexdigest(json.dumps([featurise.VERSION, rdkit.__version__, smiles, *options]).encode())
    path = cache_folder("molecules", f"{function.__name__}-{key}.safetensors")
    if path.exists():
        return load_file(path)
    arrays = compute(function, smiles, *options)
    with staged_file(path) as staged:
        staged.write_bytes(save(arrays))
    return arrays


class Molecules(Examples):
    padded = False

    def __init__(self, arrays: Arrays) -> None:
        self._atoms, self._bonds = arrays["atoms"], arrays["bonds"]
        self.morgan, self.descriptors = arrays.get("morgan"), arrays.get("descriptors")
        self.sizes, self._bond_counts, codes = arrays["counts"].astype(np.int64).T
        self._first_atom = np.cumsum(self.sizes) - self.sizes
        self._first_bond = np.cumsum(self._bond_counts) - self._bond_counts
        self.errors = {int(index): featurise.ERRORS[codes[index]] for index in np.flatnonzero(codes)}

    @classmethod
    def encode(
        cls, smiles: Sequence[str], cache: bool = False, form: str = AS_WRITTEN, fingerprints: bool = False
    ) -> "Molecules":
        return cls((cached if cache else compute)(featurise.featurise, smiles, form, fingerprints))

    def batch(self, indices: Sequence[int]) -> GraphBatch:
        chosen = np.asarray(indices)
        sizes, bond_counts = self.sizes[chosen], self._bond_counts[chosen]
        atoms = self._atoms[spans(self._first_atom[chosen], sizes)].astype(np.int64)
        bonds = self._bonds[spans(self._first_bond[chosen], bond_counts)].astype(np.int64)
        bonds[:, :2] += np.repeat(np.cumsum(sizes) - sizes, bond_counts)[:, None]
        graphs = GraphBatch.of(atoms, bonds, sizes)
        if self.morgan is not None and self.descriptors is not None:
            graphs.morgan, graphs.descriptors = (
                torch.from_numpy(each[chosen]) for each in (self.morgan, self.descriptors)
            )
        return graphs


def identities(smiles: Sequence[str], form: str) -> tuple[list[int], list[int]]:
    """A hash of each molecule's scaffold, and one of the molecule. Both are 0 if it cannot be read."""
    return tuple(cached(featurise.identify, smiles, form)["hashes"].T.tolist())
