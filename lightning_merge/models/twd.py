"""The topology-aware Wasserstein distance: entropic optimal transport in which mass moves along a bond, or stays."""

import warnings
from typing import Any

import torch
from torch import Tensor

from lightning_merge.devices import full_precision
from lightning_merge.models.graphs import GraphBatch

EPSILON = 0.1
ITERATIONS = 20


def _csr(row_starts: Tensor, column: Tensor, values: Tensor) -> Tensor:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # "CSR support is in beta"
        return torch.sparse_csr_tensor(row_starts, column, values, (len(row_starts) - 1,) * 2, check_invariants=False)


def edge_products(first: Tensor, second: Tensor, graphs: GraphBatch) -> Tensor:
    """⟨first[i], second[j]⟩ for each edge (i, j), with no tensor of edges × width."""
    pattern = _csr(graphs.row_starts, graphs.column, first.new_zeros(len(graphs.column)))
    return torch.sparse.sampled_addmm(pattern, first, second.T, beta=0).values()


@torch.no_grad()
def transport_plans(
    costs: Tensor, graphs: GraphBatch, epsilon: float = EPSILON, iterations: int = ITERATIONS
) -> Tensor:
    """Sinkhorn for several problems at once. `costs` and the plans are (problems, edges); each molecule's plan sums to 1.

    The number of iterations is fixed, so that no molecule's result depends on the others in its batch.
    """
    problems, edges = costs.shape
    atoms = len(graphs.molecule)
    kernel = torch.exp(costs / -epsilon)
    # The problems side by side are one block-diagonal matrix.
    shifts = torch.arange(problems, device=costs.device)[:, None]
    column = (graphs.column + shifts * atoms).flatten()
    starts = torch.cat([(graphs.row_starts[:-1] + shifts * edges).flatten(), graphs.row_starts[-1:] * problems])
    starts, column = starts.int(), column.int()  # what the CPU kernel takes without a copy
    forward, backward = (
        _csr(starts, column, each.flatten()) for each in (kernel, kernel.index_select(1, graphs.reverse))
    )
    left = right = kernel.new_ones(problems * atoms)
    for _ in range(iterations):
        left = torch.mv(forward, right).reciprocal_()
        right = torch.mv(backward, left).reciprocal_()
    left = left.view(problems, atoms) / graphs.sizes[graphs.molecule]
    return kernel * left.index_select(1, graphs.row) * right.view(problems, atoms).index_select(1, graphs.column)


def twd(
    first: list[Tensor],
    second: list[Tensor],
    graphs: GraphBatch,
    epsilon: float = EPSILON,
    iterations: int = ITERATIONS,
) -> Tensor:
    """(pairs, molecules): the cost ½(1 − cos) of moving each `first`'s atom states onto its `second`'s.

    The backward pass holds the plan fixed, which gives the exact gradient of the entropic objective.
    """
    with full_precision(first[0].device):
        cosines = torch.stack(
            [_EdgeCosines.apply(one, other, graphs) for one, other in zip(first, second, strict=True)]
        )
        costs = (1 - cosines) / 2
        return graphs.sum_edges(costs * transport_plans(costs, graphs, epsilon, iterations))


class _EdgeCosines(torch.autograd.Function):
    """Divides each edge's dot product by the norms. Normalising the states under autograd would cost more than all of Sinkhorn."""

    @staticmethod
    def forward(context: Any, first: Tensor, second: Tensor, graphs: GraphBatch) -> Tensor:
        dtype = torch.promote_types(first.dtype, torch.float32)  # the sparse kernels have no half precision
        first, second = first.to(dtype), second.to(dtype)
        norms = [torch.linalg.vector_norm(each, dim=1).clamp(min=1e-12) for each in (first, second)]
        scale = 1 / (norms[0][graphs.row] * norms[1][graphs.column])
        cosines = edge_products(first, second, graphs) * scale
        context.save_for_backward(first, second, *norms, scale, cosines)
        context.graphs = graphs
        return cosines

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        first, second, first_norms, second_norms, scale, cosines = context.saved_tensors
        graphs = context.graphs

        def along(own: Tensor, norms: Tensor, other: Tensor, edges: Tensor | slice) -> Tensor:
            inward = torch.zeros_like(norms).index_add_(0, graphs.row, (gradient * cosines)[edges]) / norms.square()
            return graphs.multiply((gradient * scale)[edges], other).addcmul_(own, inward[:, None], value=-1)

        wanted = context.needs_input_grad
        return (
            along(first, first_norms, second, slice(None)) if wanted[0] else None,
            along(second, second_norms, first, graphs.reverse) if wanted[1] else None,
            None,
        )
