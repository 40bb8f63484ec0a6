"""G-Merging's per-task adapters, and the router that mixes them without training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_merge.devices import full_precision
from lightning_merge.errors import require
from lightning_merge.models.gnn import Encoder
from lightning_merge.models.graphs import GraphBatch
from lightning_merge.models.twd import edge_products, transport_plans

_TINY = 1e-12


class Adapter(nn.Module):
    """One task's h ← h − up·ReLU(down·h) after each convolution and after pooling, and its batch-norm statistics."""

    mean: Tensor
    variance: Tensor

    def __init__(self, layers: int, width: int, rank: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.empty(layers + 1, rank, width).uniform_(-(width**-0.5), width**-0.5))
        self.up = nn.Parameter(torch.zeros(layers + 1, width, rank))
        self.register_buffer("mean", torch.zeros(layers, width))
        self.register_buffer("variance", torch.ones(layers, width))

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> "Adapter":
        sites, rank, width = state["down"].shape
        adapter = cls(sites - 1, width, rank)
        adapter.load_state_dict(state)
        return adapter

    def adapt(self, site: int, states: Tensor) -> Tensor:
        return torch.addmm(states, (states @ self.down[site].T).relu(), self.up[site].T, alpha=-1)

    def normalise(self, encoder: Encoder, layer: int, states: Tensor) -> Tensor:
        norm: Any = encoder.batch_norms[layer]
        by_batch = self.training and len(states) > 1
        mean, variance = (None, None) if by_batch else (self.mean[layer], self.variance[layer])
        return functional.batch_norm(states, mean, variance, norm.weight, norm.bias, training=by_batch, eps=norm.eps)

    def forward(self, encoder: Encoder, graphs: GraphBatch) -> tuple[list[Tensor], Tensor]:
        """Each layer's atom states and the molecules' embeddings, with this adapter alone."""
        states = encoder(graphs, lambda layer, raw: self.normalise(encoder, layer, self.adapt(layer, raw)))
        return states, self.adapt(-1, graphs.mean_pool(states[-1]))

    @torch.no_grad()
    def calibrate(self, encoder: Encoder, graphs: GraphBatch) -> None:
        """Takes the batch-norm statistics from these molecules, so that later no molecule depends on its batch."""

        def normalise(layer: int, raw: Tensor) -> Tensor:
            states = self.adapt(layer, raw)
            self.mean[layer] = states.mean(0)
            self.variance[layer] = (states - self.mean[layer]).square().mean(0)
            return self.normalise(encoder, layer, states)

        self.eval()
        encoder(graphs, normalise)


@dataclass
class Router:
    """Mixes the `top_k` nearest adapters by softmax(−distance / temperature). Off, each task uses its own (G-Merging-s)."""

    enabled: bool = True
    temperature: float = 0.002
    top_k: int | None = None

    def __post_init__(self) -> None:
        require(self.temperature > 0, f"The router's temperature must be above 0, not {self.temperature}.")
        require(self.top_k is None or self.top_k > 0, f"The router's top_k must be at least 1, not {self.top_k}.")

    def weights(self, distances: Tensor) -> Tensor:
        """Turns distances into mixing weights. Both are (molecules, adapters)."""
        if self.top_k is not None and self.top_k < distances.shape[1]:
            dropped = distances.argsort(dim=1, stable=True)[:, self.top_k :]
            distances = distances.scatter(1, dropped, torch.inf)
        return (distances / -self.temperature).softmax(1)


class AdapterMixture(nn.Module):
    def __init__(self, adapters: Sequence[Adapter], router: Router) -> None:
        super().__init__()
        self.adapters: Any = nn.ModuleList(adapters)
        self.router = router

    @property
    def is_routed(self) -> bool:
        return self.router.enabled and len(self.adapters) > 1

    def forward(
        self, encoder: Encoder, graphs: GraphBatch, task: int, weights_seen: list[Tensor] | None = None
    ) -> Tensor:
        """The molecules' embeddings for one task. Each site's (molecules, adapters) weights go to `weights_seen`."""
        own = self.adapters[task]
        if not self.is_routed:
            return own(encoder, graphs)[1]
        seen = [] if weights_seen is None else weights_seen

        def mix(site: int, states: Tensor, edges: GraphBatch | None) -> Tensor:
            with full_precision(states.device):  # the temperature magnifies rounding 500 times
                return self._mix(site, states.to(own.down.dtype), task, edges, seen)

        states = encoder(graphs, lambda layer, raw: own.normalise(encoder, layer, mix(layer, raw, graphs)))
        return mix(-1, graphs.mean_pool(states[-1]), None)

    def _mix(self, site: int, states: Tensor, task: int, graphs: GraphBatch | None, seen: list[Tensor]) -> Tensor:
        """Adapter i's output is h − zᵢ·upᵢᵀ. All distances follow from the thin zᵢ, so only the task's own is formed."""
        down = torch.cat([adapter.down[site] for adapter in self.adapters])
        up = torch.cat([adapter.up[site] for adapter in self.adapters], dim=1)
        # Multiplying by `owner` sums each adapter's share of the joined ranks.
        owner = torch.block_diag(*(states.new_ones(adapter.down.shape[1], 1) for adapter in self.adapters))
        codes, along = (states @ torch.cat([down.T, up], dim=1)).chunk(2, dim=1)
        codes, overlap = codes.relu(), up.T @ up
        own_codes = codes * owner[:, task]
        own, own_along = torch.addmm(states, own_codes, up.T, alpha=-1), along - own_codes @ overlap
        shrink = (codes * (codes @ (overlap * (owner @ owner.T)) - 2 * along)) @ owner
        norms = (torch.linalg.vector_norm(states, dim=1, keepdim=True).square() + shrink).clamp(min=_TINY).sqrt()
        if graphs is None:  # a pooled vector is a graph of one atom, whose TWD is its cost
            products = torch.linalg.vecdot(states, own)[:, None] - (codes * own_along) @ owner
            weights = per_row = self.router.weights((1 - products / (norms * norms[:, task, None])) / 2)
        else:
            row, column = graphs.row, graphs.column
            products = edge_products(states, own, graphs)[:, None]
            products = products - (codes.index_select(0, row) * own_along.index_select(0, column)) @ owner
            cosines = products / (norms.index_select(0, row) * norms[:, task].index_select(0, column)[:, None])
            costs = ((1 - cosines) / 2).clamp_(0, 1).T.contiguous()
            weights = self.router.weights(graphs.sum_edges(costs * transport_plans(costs, graphs)).T)
            per_row = weights.index_select(0, graphs.molecule)
        seen.append(weights)
        return torch.addmm(states, codes * (per_row @ owner.T), up.T, alpha=-1)
