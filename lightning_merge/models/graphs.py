"""A batch of molecules as one sparse graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from lightning_merge.errors import require

BOND_TYPES, BOND_DIRECTIONS = 6, 3
SELF_LOOP = 4


@dataclass
class GraphBatch:
    """Edges are the bonds in both directions and a self-loop on each atom, in CSR order: sorted by row."""

    atoms: Tensor  # (atoms, 2): element and chirality
    molecule: Tensor  # of each atom
    sizes: Tensor  # atoms in each molecule
    row: Tensor
    column: Tensor
    row_starts: Tensor  # (atoms + 1,)
    reverse: Tensor  # for each edge (i, j), the index of (j, i)
    bonds: Tensor  # (edges, 2): type and direction
    morgan: Tensor | None = None  # (molecules, bits) counts, for a task with fingerprints
    descriptors: Tensor | None = None

    @classmethod
    def of(cls, atoms: np.ndarray, bonds: np.ndarray, sizes: np.ndarray) -> GraphBatch:
        """`bonds` has a row (atom, atom, type, direction) for each bond."""
        count, half = len(atoms), len(bonds)
        loops = np.arange(count)
        row = np.concatenate([bonds[:, 0], bonds[:, 1], loops])
        column = np.concatenate([bonds[:, 1], bonds[:, 0], loops])
        kinds = np.concatenate([bonds[:, 2:], bonds[:, 2:], np.tile([SELF_LOOP, 0], (count, 1))])
        twin = np.concatenate([np.arange(half, 2 * half), np.arange(half), 2 * half + loops])
        order = np.argsort(row * count + column)
        place = np.argsort(order)
        starts = np.concatenate([[0], np.cumsum(np.bincount(row, minlength=count))])
        molecule = np.repeat(np.arange(len(sizes)), sizes)
        arrays = atoms, molecule, sizes, row[order], column[order], starts, place[twin[order]], kinds[order]
        return cls(*map(torch.from_numpy, arrays))

    @classmethod
    def from_pyg(cls, data: Any) -> GraphBatch:
        """From a PyG Data or Batch with Hu et al.'s features: two in `x`, two in `edge_attr`."""
        from torch_geometric.data import Batch

        batch = data if isinstance(data, Batch) else Batch.from_data_list([data])
        require(
            batch.x.shape[1] == batch.edge_attr.shape[1] == 2 and batch.is_undirected(),
            "These graphs do not have Hu et al.'s features: two per atom, two per bond, and bonds in both directions. "
            "Give SMILES to predict instead.",
        )
        once = batch.edge_index[0] < batch.edge_index[1]
        bonds = torch.cat([batch.edge_index.T, batch.edge_attr], dim=1)[once]
        return cls.of(*(each.long().cpu().numpy() for each in (batch.x, bonds, batch.ptr.diff())))

    @classmethod
    def join(cls, batches: Sequence[GraphBatch]) -> GraphBatch:
        parts, atoms, edges, molecules = [], 0, 0, 0
        for each in batches:
            moved = each.row + atoms, each.column + atoms, each.row_starts[:-1] + edges, each.reverse + edges
            parts.append((each.atoms, each.molecule + molecules, each.sizes, *moved, each.bonds))
            atoms, edges, molecules = atoms + len(each.atoms), edges + len(each.row), molecules + len(each.sizes)
        joined = cls(*map(torch.cat, zip(*parts, strict=True)))
        joined.row_starts = torch.cat([joined.row_starts, joined.row_starts.new_tensor([edges])])
        return joined

    def to(self, device: torch.device | str, **options: Any) -> GraphBatch:
        moved: Any = {name: each.to(device, **options) for name, each in vars(self).items() if each is not None}
        return GraphBatch(**moved)

    def multiply(self, weights: Tensor, states: Tensor) -> Tensor:
        """A·states, where the sparse matrix A has `weights` on the edges. No gradient reaches `weights`."""
        return _SparseProduct.apply(states, weights, self)

    def sum_by_molecule(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self.sizes), *values.shape[1:]).index_add_(0, self.molecule, values)

    def sum_edges(self, values: Tensor) -> Tensor:
        """Reduces values on the edges, (problems, edges), to one for each molecule, (problems, molecules)."""
        return values.new_zeros(len(values), len(self.sizes)).index_add(1, self.molecule[self.row], values)

    def mean_pool(self, states: Tensor) -> Tensor:
        return self.sum_by_molecule(states) / self.sizes[:, None]


def spans(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges start … start + count, joined."""
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


def _csr_product(row_starts: Tensor, column: Tensor, weights: Tensor, dense: Tensor) -> Tensor:
    # embedding_bag is a CSR product that every device has, and the quickest one on a CPU.
    weights = weights.to(dense.dtype)
    return embedding_bag(column, dense, row_starts, mode="sum", per_sample_weights=weights, include_last_offset=True)


class _SparseProduct(torch.autograd.Function):
    """The edges are symmetric, so the backward pass is the same product with each edge's twin's weight."""

    @staticmethod
    def forward(context: Any, states: Tensor, weights: Tensor, graphs: GraphBatch) -> Tensor:
        context.weights, context.graphs = weights, graphs
        return _csr_product(graphs.row_starts, graphs.column, weights, states.detach().contiguous())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        graphs = context.graphs
        return (
            _csr_product(graphs.row_starts, graphs.column, context.weights[graphs.reverse], gradient.contiguous()),
            None,
            None,
        )
