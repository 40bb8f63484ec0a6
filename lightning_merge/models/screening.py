"""Inference on many molecules at once, which computes each distinct atom environment once.

After l layers, an atom's state depends only on what lies within l bonds of it. Molecules share most small environments.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from lightning_merge.models.adapters import Adapter
from lightning_merge.models.gnn import CHIRALITIES, Encoder, GcnLayer, Neighbourhoods
from lightning_merge.models.graphs import BOND_DIRECTIONS, GraphBatch, spans
from lightning_merge.specs import row_blocks

_BLOCK = 512  # rows whose states stay in the processor's cache through a layer


class _Block(NamedTuple):
    """Some environments of one radius, as weighted sums of those of the radius before."""

    rows: slice
    starts: Tensor
    neighbours: Tensor
    weights: Tensor
    bond_counts: Tensor

    def gather(self, table: Tensor) -> Tensor:
        return embedding_bag(self.neighbours, table, self.starts, mode="sum", per_sample_weights=self.weights)


class Environments(NamedTuple):
    graphs: GraphBatch
    atoms: Tensor  # the element and chirality of each environment of radius 0
    layers: list[list[_Block]]
    of_atoms: Tensor  # each atom's environment of the last radius

    @classmethod
    def of(cls, graphs: GraphBatch, encoder: Encoder) -> Self:
        """Environments are told apart by 64-bit hashes, as in the Weisfeiler–Lehman test."""
        around = Neighbourhoods.of(graphs, by_degree=encoder.conv == "gcn")
        starts, column, (element, chirality) = graphs.row_starts.numpy(), graphs.column.numpy(), graphs.atoms.numpy().T
        degrees, bonds = np.diff(starts), (graphs.bonds[:, 0] * BOND_DIRECTIONS + graphs.bonds[:, 1]).numpy()
        first, classes = _distinct((element * CHIRALITIES + chirality) << 32 | degrees)
        atoms, layers = graphs.atoms[first], list[list[_Block]]()
        for _ in encoder.gnns:
            before = classes[column]  # the self-loop, a bond of its own type, brings the atom's own
            first, classes = _distinct(np.add.reduceat(_scrambled(before << 8 | bonds), starts[:-1]))
            layers.append([])
            for rows in row_blocks(len(first), _BLOCK):
                counts = degrees[first[rows]]
                edges = spans(starts[first[rows]], counts)
                links = torch.from_numpy(np.cumsum(counts) - counts), torch.from_numpy(before[edges])
                layers[-1].append(_Block(rows, *links, around.weights[edges], around.bond_counts[first[rows]]))
        return cls(graphs, atoms, layers, torch.from_numpy(classes))

    def pooled(self, encoder: Encoder, adapter: Adapter | None) -> Tensor:
        """What `encoder.pooled` gives in evaluation, or `adapter` with it."""
        states, convolutions = encoder.embed(self.atoms), list[Any](encoder.gnns)
        for layer, convolution in enumerate(convolutions[:-1]):
            messages, normalise = convolution.message(states), _normaliser(encoder, adapter, layer)
            states = self._table(layer, encoder.width)
            for block, sums in self._sums(layer, convolution, messages):
                raw = convolution.update(sums)
                torch.clamp(normalise(adapter.adapt(layer, raw) if adapter else raw), min=0, out=states[block.rows])
        pooled = _normaliser(encoder, adapter, -1)(self._last_layer(convolutions[-1], adapter, states))
        return adapter.adapt(-1, pooled) if adapter else pooled

    def _table(self, layer: int, width: int) -> Tensor:
        return torch.empty(self.layers[layer][-1].rows.stop, width)

    def _sums(self, layer: int, convolution: Any, messages: Tensor) -> Iterator[tuple[_Block, Tensor]]:
        bonds = convolution.bond_table()
        return ((block, block.gather(messages).addmm_(block.bond_counts, bonds)) for block in self.layers[layer])

    def _last_layer(self, convolution: Any, adapter: Adapter | None, states: Tensor) -> Tensor:
        """Its mean over each molecule. It is affine in some features, so its last product can follow the mean."""
        if isinstance(convolution, GcnLayer):
            linear, ones = convolution.linear, states.new_ones(len(states), 1)
            weight = torch.cat([linear.weight.T, linear.bias[None], convolution.bond_table()])
            parts = (
                (block, [block.gather(states), block.gather(ones), block.bond_counts]) for block in self.layers[-1]
            )
        else:
            linear, sums = convolution.mlp[-1], self._sums(-1, convolution, states)
            weight = torch.cat([linear.weight.T, linear.bias[None]])
            parts = ((block, [convolution.mlp[:-1](own), own.new_ones(len(own), 1)]) for block, own in sums)
        width = len(weight)
        to_codes = weight @ adapter.down[-2].T if adapter else weight[:, :0]
        features = self._table(-1, width + to_codes.shape[1])
        for block, own in parts:
            joined = features[block.rows, :width] = torch.cat(own, dim=1)
            features[block.rows, width:] = (joined @ to_codes).relu_()
        sizes = self.graphs.sizes
        means = embedding_bag(self.of_atoms, features, sizes.cumsum(0) - sizes, mode="sum") / sizes[:, None]
        return means @ (torch.cat([weight, -adapter.up[-2].T]) if adapter else weight)


def _normaliser(encoder: Encoder, adapter: Adapter | None, layer: int) -> Callable[[Tensor], Tensor]:
    """Batch norm with stored statistics, in place."""
    norm: Any = encoder.batch_norms[layer]
    mean, variance = (
        (adapter.mean[layer], adapter.variance[layer]) if adapter else (norm.running_mean, norm.running_var)
    )
    scale = norm.weight * (variance + norm.eps).rsqrt()
    shift = norm.bias - mean * scale
    return lambda states: torch.addcmul(shift, states, scale, out=states)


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
