"""Inference on many molecules at once, which computes each distinct atom environment once.

After l layers, an atom's state depends only on what lies within l bonds of it. Molecules share most small environments.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from lightning_merge.models.adapters import Adapter
from lightning_merge.models.folding import FoldedLayer
from lightning_merge.models.gnn import CHIRALITIES, Encoder, Neighbourhoods
from lightning_merge.models.graphs import BOND_DIRECTIONS, BOND_TYPES, GraphBatch, spans
from lightning_merge.specs import row_blocks

_BLOCK = 1024  # rows whose states stay in the processor's cache through a layer


class _Block(NamedTuple):
    """Some environments of one radius, as weighted sums of those of the radius before."""

    rows: slice
    starts: Tensor
    neighbours: Tensor
    weights: Tensor
    bond_counts: Tensor  # and then a 1

    def sums(self, messages: Tensor, bonds: Tensor) -> Tensor:
        gathered = embedding_bag(self.neighbours, messages, self.starts, mode="sum", per_sample_weights=self.weights)
        return gathered.addmm_(self.bond_counts, bonds)


class Environments(NamedTuple):
    sizes: Tensor  # of the molecules
    atoms: Tensor  # the element and chirality of each environment of radius 0
    layers: list[list[_Block]]
    of_atoms: list[Tensor]  # each atom's environment of each radius
    sent: Tensor  # the total weight of each atom's messages
    mean_bond_counts: Tensor  # of each molecule
    space: Tensor  # for two tables, which every pass reuses: new memory costs as much as a product

    @classmethod
    def of(cls, graphs: GraphBatch, encoder: Encoder) -> Self:
        """Environments are told apart by 64-bit hashes, as in the Weisfeiler–Lehman test."""
        around = Neighbourhoods.of(graphs, by_degree=encoder.conv == "gcn")
        weights, bond_counts = around.weights.numpy(), pad(around.bond_counts, (0, 1), value=1)
        starts, column, (element, chirality) = graphs.row_starts.numpy(), graphs.column.numpy(), graphs.atoms.numpy().T
        degrees, bonds = np.diff(starts), (graphs.bonds[:, 0] * BOND_DIRECTIONS + graphs.bonds[:, 1]).numpy()
        first, classes = _distinct((element * CHIRALITIES + chirality) << 32 | degrees)
        atoms, layers, of_atoms = graphs.atoms[first], list[list[_Block]](), [torch.from_numpy(classes)]
        for _ in encoder.gnns:
            before = classes[column]  # the self-loop, a bond of its own type, brings the atom's own
            first, classes = _distinct(np.add.reduceat(_scrambled(before << 8 | bonds), starts[:-1]))
            of_atoms.append(torch.from_numpy(classes))
            layers.append([])
            for rows in row_blocks(len(first), _BLOCK):
                counts = degrees[first[rows]]
                edges = spans(starts[first[rows]], counts)
                parts = np.cumsum(counts) - counts, before[edges], weights[edges], bond_counts.numpy()[first[rows]]
                layers[-1].append(_Block(rows, *map(torch.from_numpy, parts)))
        sent = bond_counts[:, :BOND_TYPES].sum(1)  # the edges are symmetric
        space = torch.empty(2, len(first) * 2 * encoder.width)
        return cls(graphs.sizes, atoms, layers, of_atoms, sent, graphs.mean_pool(bond_counts), space)

    def pooled(self, encoder: Encoder, adapter: Adapter | None) -> Tensor:
        """What `encoder.pooled` gives in evaluation, or `adapter` with it."""
        layers = [FoldedLayer.of(encoder, adapter, layer) for layer in range(len(self.layers))]
        last = layers[-1]
        # The last layer has no ReLU, so its last product can follow the mean over each molecule. A GCN's is its only one.
        messages = [each.message for each in layers[:-1]] + [last.message if last.second else None]
        table = encoder.embed(self.atoms)
        table = table if messages[0] is None else table @ messages[0]
        for index, (layer, message) in enumerate(zip(layers, messages[1:], strict=False)):
            before, table = table, self._table(index, layer.width if message is None else message.shape[1])
            for block in self.layers[index]:
                states = layer.states(block.sums(before, layer.bonds))
                if message is None:
                    table[block.rows] = states
                else:
                    torch.mm(states, message, out=table[block.rows])
        means, codes = self._last_gin(last, table) if last.second else self._last_gcn(last, table)
        if adapter is None:
            return means
        return adapter.adapt(-1, means.addmm_(self._mean(codes.relu_(), -1), last.up))

    def _last_gcn(self, layer: FoldedLayer, states: Tensor) -> tuple[Tensor, Tensor]:
        """Each molecule's mean state before the adapter's correction, and each environment's codes."""
        (message, to_codes), (bonds, bond_codes) = (each.tensor_split([layer.width], 1) for each in layer[:2])
        means = torch.addmm(self.mean_bond_counts @ bonds, self._mean(states, -2, self.sent), message)
        codes = states @ to_codes
        return means, torch.cat([block.sums(codes, bond_codes) for block in self.layers[-1]]) if len(
            layer.up
        ) else codes

    def _last_gin(self, layer: FoldedLayer, messages: Tensor) -> tuple[Tensor, Tensor]:
        assert layer.second
        (bias, code_bias), (weight, to_codes) = (each.tensor_split([layer.width], -1) for each in layer.second)
        hidden = self._table(len(self.layers) - 1, len(weight))
        for block in self.layers[-1]:
            torch.clamp(block.sums(messages, layer.bonds), min=0, out=hidden[block.rows])
        return torch.addmm(bias, self._mean(hidden, -1), weight), torch.addmm(code_bias, hidden, to_codes)

    def _mean(self, table: Tensor, radius: int, weights: Tensor | None = None) -> Tensor:
        """Over each molecule's atoms, of a table with a row for each environment."""
        starts = self.sizes.cumsum(0) - self.sizes
        sums = embedding_bag(self.of_atoms[radius], table, starts, mode="sum", per_sample_weights=weights)
        return sums.div_(self.sizes[:, None])

    def _table(self, layer: int, width: int) -> Tensor:
        """Room for a row for each of a layer's environments. It overwrites the table of two layers before."""
        rows, space = self.layers[layer][-1].rows.stop, self.space[layer % 2]
        return space[: rows * width].view(rows, width) if rows * width <= len(space) else torch.empty(rows, width)


def _distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each distinct key first stands, in that order, so that neighbours stay near in memory; and each key's number."""
    _, first, numbers = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return first[order], np.argsort(order)[numbers]


def _scrambled(values: np.ndarray) -> np.ndarray:
    """SplitMix64's mixing function."""
    bits = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return bits ^ bits >> np.uint64(31)
