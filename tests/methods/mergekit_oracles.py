"""The methods that recipes use, with their default settings, entry by entry from their definitions."""

import itertools
import math
from functools import partial

import torch

from lightning_merge.methods.noise import uniform


def band(vectors, gamma):
    masks = torch.zeros(vectors.shape, dtype=torch.bool).flatten(1)
    for mask, own in zip(masks, vectors.flatten(1), strict=True):
        skipped = int(gamma * len(own))
        mask[own.abs().argsort(descending=True)[skipped : skipped + len(own) // 2]] = True
    return masks.view(vectors.shape)


def drawn(vectors, epsilon):
    ranks = vectors.abs().argsort(dim=2, stable=True).argsort(dim=2) / (vectors.shape[2] - 1)
    draws = torch.stack([uniform(f"keep 0 {name} tensor", 0, vectors.shape[1:]) for name in range(len(vectors))])
    return draws < 0.5 - epsilon + 2 * epsilon * ranks


def elected(entries, weights):
    sign = 1 if sum(entries) >= 0 else -1
    return [(entry, weight) for entry, weight in zip(entries, weights, strict=True) if entry * sign > 0]


def sparse(vectors, mask, rescale=False, elect=False, normalize=False):
    vectors, kept = vectors.double(), vectors.double() * mask(vectors)
    if rescale:
        kept = torch.stack(
            [
                own * whole.abs().sum() / own.abs().sum() if own.any() else own
                for own, whole in zip(kept, vectors, strict=True)
            ]
        )
    merged = []
    for entries in kept.flatten(1).T.tolist():
        chosen = [entry for entry, _ in elected(entries, entries)] if elect else entries
        merged.append(sum(chosen) / max(1, len(chosen) * normalize))
    return torch.tensor(merged).view(vectors.shape[1:])


def sce(vectors):
    squares, merged = vectors.double().square().mean((1, 2)).tolist(), []
    for entries in vectors.double().flatten(1).T.tolist():
        chosen = elected(entries, squares)
        merged.append(sum(entry * weight for entry, weight in chosen) / (sum(weight for _, weight in chosen) or 1))
    return torch.tensor(merged).view(vectors.shape[1:])


def arc(first, second, t=0.5):
    first, second = first.double(), second.double()
    if not (first.any() and second.any()):
        return (1 - t) * first + t * second
    angle = math.acos((first * second).sum() / first.norm() / second.norm())
    return (math.sin((1 - t) * angle) * first + math.sin(t * angle) * second) / math.sin(angle)


def multislerp(vectors):
    direction = sum(own / own.norm() for own in vectors.double() if own.any())
    return direction / direction.norm() * vectors.double().flatten(1).norm(dim=1).mean()


def model_stock(vectors):
    pairs = itertools.combinations(vectors.double().flatten(1), 2)
    cosines = [float(torch.cosine_similarity(first, second, dim=0)) for first, second in pairs] or [1]
    cosine, count = sum(cosines) / len(cosines), len(vectors)
    return count * cosine / (1 + (count - 1) * cosine) * vectors.double().mean(0)


ORACLES = {
    "weighted_ties": partial(sparse, mask=partial(band, gamma=0), elect=True, normalize=True),
    "breadcrumbs": partial(sparse, mask=partial(band, gamma=0.01)),
    "breadcrumbs_ties": partial(sparse, mask=partial(band, gamma=0.01), elect=True),
    "dare_linear": partial(sparse, mask=partial(drawn, epsilon=0), rescale=True),
    "dare_ties": partial(sparse, mask=partial(drawn, epsilon=0), rescale=True, elect=True),
    "della_linear": partial(sparse, mask=partial(drawn, epsilon=0.15), rescale=True),
    "della": partial(sparse, mask=partial(drawn, epsilon=0.15), rescale=True, elect=True, normalize=True),
    "sce": sce,
    "linear": lambda vectors: vectors.double().mean(0),
    "passthrough": lambda vectors: vectors[0],
    "slerp": lambda vectors: arc(0 * vectors[0], vectors[0]),
    "nuslerp": lambda vectors: arc(*vectors),
    "multislerp": multislerp,
    "model_stock": model_stock,
}
