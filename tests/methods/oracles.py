"""Each method written straight from its definition, slowly and in float64."""

import math

import numpy as np
import scipy.linalg
import torch

from tests.methods import mergekit_oracles


def constraint(merged, own):
    return ((merged - own) @ own.T).square().sum() / own.square().sum()


def wudi_loss(merged, vectors, weights=None):
    weights = [1] * len(vectors) if weights is None else weights
    return sum(weight * constraint(merged, own) for weight, own in zip(weights, vectors, strict=True) if own.any())


def wudi(vectors, steps=300, lr=2e-5, l1=0.0, weights=None):
    vectors = vectors.double()
    merged = vectors.sum(0).requires_grad_()
    optimizer = torch.optim.Adam([merged], lr=lr)
    for _ in range(steps):
        optimizer.zero_grad()
        (wudi_loss(merged, vectors, weights) + l1 * merged.abs().sum()).backward()
        optimizer.step()
    return merged.detach()


def wudi_direct(vectors, ridge=0.3, weights=None, toward=torch.sum):
    """The least-squares solution of the constraints, stacked on a pull toward the sum."""
    vectors, width = vectors.double(), vectors.shape[2]
    weights = [1] * len(vectors) if weights is None else weights.tolist()
    moved = [(own, weight) for own, weight in zip(vectors, weights, strict=True) if own.any()]
    pull = (ridge * sum(weight for _, weight in moved) / width) ** 0.5
    inputs = torch.cat([*(weight**0.5 * own / own.norm() for own, weight in moved), pull * torch.eye(width).double()])
    targets = torch.cat(
        [*(weight**0.5 * own @ own.T / own.norm() for own, weight in moved), pull * toward(vectors, 0).T]
    )
    return torch.linalg.lstsq(inputs, targets).solution.T


def two_sided(vectors, ridge=0.3, rank=128, damping=0.002, weights=None):
    """The normal equations in every entry of the matrix, with each Lᵢᵀ·τ·Rᵢ as a Kronecker product."""
    movers = sum(bool(own.any()) for own in vectors)
    start = wudi_direct(vectors, ridge, weights, toward=lambda every, axis: every.sum(axis) / movers)
    curvature, target = damping * torch.eye(start.numel()).double(), damping * start.flatten()
    for own, weight in zip(vectors.double(), torch.ones(len(vectors)) if weights is None else weights, strict=True):
        if own.any():
            left, values, right = torch.linalg.svd(own, full_matrices=False)
            stress = (values[:rank] / values[0]).sqrt()[:, None]
            both = torch.kron((stress * left.T[:rank]).contiguous(), (stress * right[:rank]).contiguous())
            curvature += weight * both.T @ both
            target += weight * both.T @ both @ own.flatten()
    return torch.linalg.solve(curvature, target).view(start.shape)


def rows(vectors):
    merged = []
    for own in vectors.double().reshape(*vectors.shape[:2], -1).transpose(0, 1):
        squares = [float(each @ each) for each in own]
        mean = sum(square * each for square, each in zip(squares, own, strict=True)) / sum(squares)
        merged.append(mean * (mean @ mean) / (sum(square**2 for square in squares) / sum(squares)))
    return torch.stack(merged).view(vectors.shape[1:])


def ties(vectors, density=0.2, scale=1.0):
    flat = vectors.double().flatten(1)
    trimmed = torch.zeros_like(flat)
    for expert, own in enumerate(flat):
        kept = own.abs().argsort(descending=True)[: int(density * len(own))]
        trimmed[expert, kept] = own[kept]
    merged = []
    for entries in trimmed.T.tolist():
        agreeing = [entry for entry in entries if entry * (1 if sum(entries) >= 0 else -1) > 0]
        merged.append(scale * sum(agreeing) / max(1, len(agreeing)))
    return torch.tensor(merged, dtype=torch.float64).view(vectors.shape[1:])


def cosines(vectors):
    flat = vectors.flatten(1)
    return torch.tensor(
        [[float(a @ b / (a.norm() * b.norm())) if a.any() and b.any() else 0.0 for b in flat] for a in flat]
    ).double()


def sar(vectors, energy):
    def ratio(own, other):
        left, values, _ = torch.linalg.svd(other)
        count = next(
            k for k in range(1, len(values) + 1) if values[:k].square().sum() >= energy * values.square().sum()
        )
        return float((left[:, :count] @ left[:, :count].T @ own).norm() / own.norm())

    return torch.tensor([[(ratio(a, b) + ratio(a.T, b.T)) / 2 for b in vectors] for a in vectors]).double()


def graph_laplacian(similarity, neighbours):
    count = len(similarity)
    weights = torch.zeros_like(similarity)
    for i in range(count):
        for j in sorted(set(range(count)) - {i}, key=lambda j: -similarity[i, j])[:neighbours]:
            weights[i, j] = weights[j, i] = max(weights[i, j], similarity[i, j], 0)
    return torch.diag(weights.sum(1)) - weights


def adaptive_wudi(vectors, similarity=None, steps=300, weight_lr=0.01, strength=0.5, rho=0.01, epsilon=None, l1=0.0):
    """Equations 3.2 to 3.5 of the report, with autograd."""
    vectors, count = vectors.double(), len(vectors)
    laplacian = graph_laplacian(cosines(vectors) if similarity is None else similarity, 2)
    merged, beta = vectors.sum(0).requires_grad_(), torch.zeros(count, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adam([{"params": [merged], "lr": 2e-5}, {"params": [beta], "lr": weight_lr}])
    for _ in range(steps):
        raw = beta.exp() if epsilon is None else 1 + epsilon * beta.tanh()
        omega = count * raw / raw.sum()
        penalty = strength * omega @ laplacian @ omega + rho * (omega - 1).square().sum() + l1 * merged.abs().sum()
        optimizer.zero_grad()
        (wudi_loss(merged, vectors, omega) + penalty).backward()
        optimizer.step()
    return merged.detach()


def laplacian(vectors, rank=None, neighbours=2, strength=1.0, prior=None):
    """Algorithm 1 of the report, line by line."""
    matrix = vectors.double().flatten(1).T
    gammas, eigenvectors = torch.linalg.eigh(matrix.T @ matrix)
    top = [index for index in gammas.argsort(descending=True).tolist() if gammas[index] > 1e-12][:rank]
    basis = matrix @ eigenvectors[:, top] / gammas[top].sqrt()
    coordinates = basis.T @ matrix
    prior = torch.tensor(prior or [1 / float(own.norm()) if own.any() else 0.0 for own in matrix.T]).double()
    smoothing = torch.eye(len(prior)) + strength * graph_laplacian(cosines(coordinates.T), neighbours)
    return (basis @ coordinates @ torch.linalg.solve(smoothing, 0.7 * prior / prior.mean())).view(vectors.shape[1:])


def svd(matrix):
    return torch.linalg.svd(matrix.double(), full_matrices=False)


def iso_c(vectors):
    left, values, right = svd(vectors.sum(0))
    return values.mean() * (left * (values > 1e-6 * values[0])) @ right


def tsv(vectors):
    moved = [svd(own) for own in vectors if own.any()]
    count = max(1, min(vectors.shape[1:]) // len(moved))
    left, right = (
        torch.cat([each.U[:, :count] for each in moved], dim=1),
        torch.cat([each.Vh[:count] for each in moved]),
    )
    left, right = (torch.from_numpy(scipy.linalg.polar(each.numpy())[0]) for each in (left, right))
    return left @ torch.cat([each.S[:count] for each in moved]).diag() @ right


def swudi(vectors):
    vectors = vectors.double()
    moved, start = [own for own in vectors if own.any()], vectors.sum(0)
    grams = [own.T @ own / own.square().sum() for own in moved]
    values, eigenvectors = torch.linalg.eigh(sum(grams))
    count = math.ceil(values.where(values > 1e-12, 0).sqrt().sum() ** 2 / values.sum() - 1e-6)
    inverse = eigenvectors[:, -count:] @ (1 / values[-count:]).diag() @ eigenvectors[:, -count:].T
    return start - sum((start - own) @ gram for own, gram in zip(moved, grams, strict=True)) @ inverse


def ace(vectors, epsilon=2e-4, threshold=0.3):
    moved = [own for own in vectors.double() if own.any()]
    centred = [own - own.mean(0) for own in moved]
    norms = np.array([float(own.square().sum()) for own in moved])
    uneven = len(moved) > 1 and np.log(norms).var(ddof=1) / np.log(norms).mean() ** 2 > threshold and len(moved[0]) > 1
    covariances = [own.T @ own for own in centred]
    ridged = [(each + epsilon * torch.eye(len(each))) / (each.trace() if uneven else 1) for each in covariances]
    covariances = [each / (each.trace() if uneven else 1) for each in covariances]
    shared = sum(covariances).mean(0) / (norms.mean() if uneven else 1)
    merged = sum(map(torch.matmul, centred, ridged)) @ torch.linalg.inv(
        sum(ridged) + torch.outer(torch.ones_like(shared), shared)
    )
    count = int(0.3 * min(merged.shape))
    if not uneven or not count:
        return merged
    left, values, right = svd(
        merged + sum(own @ (each - sum(ridged) / len(moved)) for own, each in zip(moved, covariances, strict=True))
    )
    return merged + values[:count].mean() * left[:, :count] @ right[:count]


def emr(vectors):
    def elect(entries):
        return max([entry for entry in entries if entry * sum(entries) > 0], key=abs, default=0.0)

    return torch.tensor([elect(entries) for entries in vectors.flatten(1).T.tolist()]).view(vectors.shape[1:])


def boost(matrix, beta):
    left, values, right = svd(matrix)
    cut = next(k for k in range(len(values)) if values[: k + 1].sum() / values.sum() >= beta - 1e-12)
    values[cut:] = values[cut].item()
    return left @ values.diag() @ right


ORACLES = {
    **mergekit_oracles.ORACLES,
    "adaptive_wudi": adaptive_wudi,
    "swudi": swudi,
    "ace": ace,
    "iso_c": iso_c,
    "tsv": tsv,
    "laplacian": laplacian,
    "emr": emr,
    "pretrained": lambda vectors: 0 * vectors[0],
    "average": lambda vectors: sum(vectors.double()) / len(vectors),
    "task_arithmetic": lambda vectors: 0.7 * sum(vectors.double()),
    "ties": ties,
    "wudi": wudi,
    "two_sided": two_sided,
    "wudi_direct": wudi_direct,
}
