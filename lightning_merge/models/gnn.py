"""The GIN and GCN of Hu et al. (2020), under the names that their checkpoints use."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_merge.models.graphs import BOND_DIRECTIONS, BOND_TYPES, GraphBatch

Conv = Literal["gcn", "gin"]
ELEMENTS, CHIRALITIES = 120, 3
MASKED_ATOM = ELEMENTS - 1

# Takes a layer's number and its convolution's output, and returns the normalised states.
Normalise = Callable[[int, Tensor], Tensor]


class Neighbourhoods(NamedTuple):
    """What all layers share: the edges' weights, and each atom's weighted count of each kind of bond."""

    graphs: GraphBatch
    weights: Tensor
    bond_counts: Tensor  # (atoms, BOND_TYPES + BOND_DIRECTIONS)

    @classmethod
    def of(cls, graphs: GraphBatch, by_degree: bool) -> "Neighbourhoods":
        scale = graphs.row_starts.diff().float().pow(-0.5 if by_degree else 0)
        weights = scale[graphs.row] * scale[graphs.column]
        kinds = BOND_TYPES + BOND_DIRECTIONS
        counts = weights.new_zeros(len(scale) * kinds)
        counts.index_add_(0, graphs.row * kinds + graphs.bonds[:, 0], weights)
        counts.index_add_(0, graphs.row * kinds + BOND_TYPES + graphs.bonds[:, 1], weights)
        return cls(graphs, weights, counts.view(-1, kinds))


def _embedding(rows: int, width: int) -> nn.Embedding:
    if torch.get_default_device().type == "meta":  # there, Embedding's own normal_ imports torch's compiler: seconds
        return nn.Embedding.from_pretrained(torch.empty(rows, width), freeze=False)
    embedding = nn.Embedding(rows, width)
    nn.init.xavier_uniform_(embedding.weight)
    return embedding


class _Convolution(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.edge_embedding1 = _embedding(BOND_TYPES, width)
        self.edge_embedding2 = _embedding(BOND_DIRECTIONS, width)

    def bond_table(self) -> Tensor:
        return torch.cat([self.edge_embedding1.weight, self.edge_embedding2.weight])

    def update(self, sums: Tensor) -> Tensor:
        return sums

    def forward(self, messages: Tensor, around: Neighbourhoods) -> Tensor:
        """Updates Σ over edges of weight·(neighbour + bond), with no tensor of edges × width."""
        bonds, sums = self.bond_table(), around.graphs.multiply(around.weights, messages)
        return self.update(torch.addmm(sums, around.bond_counts.to(bonds.dtype), bonds))


class GcnLayer(_Convolution):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.linear = nn.Linear(width, width)

    def message(self, states: Tensor) -> Tensor:
        return self.linear(states)


class GinLayer(_Convolution):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))

    def message(self, states: Tensor) -> Tensor:
        return states

    def update(self, sums: Tensor) -> Tensor:
        return self.mlp(sums)


def dropout(states: Tensor, rate: float) -> Tensor:
    """Dropout that draws one random number for every eight values. On a CPU, torch's own takes a quarter of a training step."""
    threshold = rate * 256
    if states.device.type != "cpu" or threshold != int(threshold):
        return functional.dropout(states, rate)
    noise = torch.empty(-(-states.numel() // 8), dtype=torch.int64).random_(-(2**63), None).view(torch.uint8)
    mask = noise[: states.numel()].view(states.shape).to(states.dtype).sub_(threshold - 1).clamp_(0, 1)
    return states * mask.mul_(1 / (1 - rate))


class Encoder(nn.Module):
    first_layer_by_kind = True  # transforms each kind of atom once, not each atom

    def __init__(self, conv: Conv = "gin", layers: int = 5, width: int = 300, dropout: float = 0.0) -> None:
        super().__init__()
        self.conv, self.width, self.dropout = conv, width, dropout
        self.x_embedding1 = _embedding(ELEMENTS, width)
        self.x_embedding2 = _embedding(CHIRALITIES, width)
        self.gnns = nn.ModuleList((GcnLayer if conv == "gcn" else GinLayer)(width) for _ in range(layers))
        self.batch_norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in range(layers))

    def describe(self) -> dict[str, str | int]:
        return {"conv": self.conv, "layers": len(self.gnns), "width": self.width}

    def normalise(self, layer: int, states: Tensor) -> Tensor:
        norm = self.batch_norms[layer]
        if self.training and len(states) == 1:  # a batch of one lone atom has no statistics of its own
            return functional.batch_norm(states, norm.running_mean, norm.running_var, norm.weight, norm.bias)  # type: ignore[arg-type]
        return norm(states)

    def forward(self, graphs: GraphBatch, normalise: Normalise | None = None) -> list[Tensor]:
        """Every layer's atom states, after its batch norm."""
        around = Neighbourhoods.of(graphs, by_degree=self.conv == "gcn")
        outputs: list[Tensor] = []
        convolution: Any
        for layer, convolution in enumerate(self.gnns):
            messages = (
                convolution.message(self.drop(outputs[-1].relu())) if layer else self._first_messages(graphs.atoms)
            )
            outputs.append((normalise or self.normalise)(layer, convolution(messages, around)))
        return outputs

    def embed(self, atoms: Tensor) -> Tensor:
        return self.x_embedding1(atoms[:, 0]) + self.x_embedding2(atoms[:, 1])

    def _first_messages(self, atoms: Tensor) -> Tensor:
        first: Any = self.gnns[0]
        if not (self.first_layer_by_kind and atoms.is_cpu):  # finding the kinds would make a GPU wait
            return first.message(self.embed(atoms))
        # A batch has few kinds of atom. As a product, the look-up has a far cheaper backward pass.
        kinds, kind = (atoms[:, 0] * CHIRALITIES + atoms[:, 1]).unique(return_inverse=True)
        table = self.embed(torch.stack([kinds // CHIRALITIES, kinds % CHIRALITIES], dim=1))
        return functional.one_hot(kind).to(table.dtype) @ first.message(table)

    def drop(self, states: Tensor) -> Tensor:
        return dropout(states, self.dropout) if self.training and self.dropout else states

    def pooled(self, graphs: GraphBatch) -> Tensor:
        return graphs.mean_pool(self.drop(self(graphs)[-1]))


class Predictor(Encoder):
    """An encoder with a linear head on the mean of its atoms."""

    def __init__(
        self, outputs: int, conv: Conv = "gin", layers: int = 5, width: int = 300, dropout: float = 0.0
    ) -> None:
        super().__init__(conv, layers, width, dropout)
        self.head = nn.Linear(width, outputs)
