"""Hu et al.'s networks on PyG's MessagePassing, and dense TWD: the oracles, and the benchmarks' baselines."""

import torch
from torch import nn
from torch.nn import functional
from torch_geometric.data import Batch, Data
from torch_geometric.nn import MessagePassing, global_mean_pool
from torch_geometric.utils import add_self_loops, degree, to_dense_adj, to_dense_batch

from lightning_merge.tasks.molecules.featurise import featurise


def pyg_batch(smiles):
    graphs = []
    for each in smiles:
        arrays = featurise([each])
        bonds = torch.from_numpy(arrays["bonds"]).long()
        edges = torch.cat([bonds[:, :2], bonds[:, :2].flip(1)]).T
        graphs.append(Data(torch.from_numpy(arrays["atoms"]).long(), edges, bonds[:, 2:].repeat(2, 1)))
    return Batch.from_data_list(graphs)


class Layer(MessagePassing):
    def __init__(self, conv, width):
        super().__init__(aggr="add")
        self.conv = conv
        self.edge_embedding1, self.edge_embedding2 = nn.Embedding(6, width), nn.Embedding(3, width)
        if conv == "gcn":
            self.linear = nn.Linear(width, width)
        else:
            self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))

    def forward(self, x, edges, kinds):
        edges, kinds = add_self_loops(edges, kinds, fill_value=torch.tensor([4, 0]), num_nodes=len(x))
        bond = self.edge_embedding1(kinds[:, 0]) + self.edge_embedding2(kinds[:, 1])
        if self.conv == "gin":
            return self.mlp(self.propagate(edges, x=x, bond=bond, weight=None))
        degrees = degree(edges[0], len(x))
        return self.propagate(
            edges, x=self.linear(x), bond=bond, weight=(degrees[edges[0]] * degrees[edges[1]]).rsqrt()
        )

    def message(self, x_j, bond, weight):
        return x_j + bond if weight is None else weight[:, None] * (x_j + bond)


class Network(nn.Module):
    def __init__(self, outputs, conv, layers=5, width=300, dropout=0.0):
        super().__init__()
        self.x_embedding1, self.x_embedding2 = nn.Embedding(120, width), nn.Embedding(3, width)
        self.gnns = nn.ModuleList(Layer(conv, width) for _ in range(layers))
        self.batch_norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in range(layers))
        self.head, self.dropout = nn.Linear(width, outputs), dropout

    def forward(self, batch):
        x = self.x_embedding1(batch.x[:, 0]) + self.x_embedding2(batch.x[:, 1])
        for layer, norm in zip(self.gnns, self.batch_norms, strict=True):
            x = norm(layer(x, batch.edge_index, batch.edge_attr))
            x = functional.dropout(x if norm is self.batch_norms[-1] else x.relu(), self.dropout, self.training)
        return self.head(global_mean_pool(x, batch.batch))


def dense_costs(first, second, batch):
    """Padded molecules × atoms × atoms costs, where mass may move, and which atoms are real."""
    (first, present), (second, _) = (
        to_dense_batch(functional.normalize(each, dim=1), batch.batch) for each in (first, second)
    )
    return (
        (1 - first @ second.mT) / 2,
        to_dense_adj(batch.edge_index, batch.batch) + torch.eye(present.shape[1]),
        present,
    )


def dense_twd(first, second, batch, iterations, through_plan=True, epsilon=0.1):
    """`through_plan` differentiates every iteration."""
    cost, allowed, present = dense_costs(first, second, batch)
    kernel = torch.exp(-(cost if through_plan else cost.detach()) / epsilon) * allowed
    right = torch.ones(*present.shape, 1)
    for _ in range(iterations):
        left = 1 / (kernel @ right)
        right = 1 / (kernel.mT @ left)
    return (left * kernel * right.mT * cost * present[:, :, None]).sum((1, 2)) / present.sum(1)


def dense_log_twd(first, second, batch, iterations, epsilon=0.1):
    """The usual differentiable Sinkhorn, on potentials."""
    cost, allowed, present = dense_costs(first, second, batch)
    logits = (-cost / epsilon).masked_fill(allowed == 0, -50)
    right = torch.zeros(len(cost), 1, present.shape[1])
    for _ in range(iterations):
        left = -(logits + right).logsumexp(2, keepdim=True)
        right = -(logits + left).logsumexp(1, keepdim=True)
    return ((logits + left + right).exp() * cost * present[:, :, None]).sum((1, 2)) / present.sum(1)
