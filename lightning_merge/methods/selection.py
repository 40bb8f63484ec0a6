"""Finds a tensor's largest entries, exactly, while only a block of its rows is in memory."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_merge.methods.task_vectors import TaskVectors

Values = Callable[[TaskVectors], Tensor]  # of a block: (lists, rows, columns), none of them negative

_SAMPLE = 1 << 15
_MARGIN = 0.015  # five times a sample's error in a quantile


class Cut(NamedTuple):
    """The last entry that is kept. Of equal entries, the earlier ones are."""

    value: float
    place: int

    def keeps(self, values: Tensor, block: TaskVectors) -> Tensor:
        flat, edge = values.flatten(), max(0, self.place + 1 - block.first_row * block.shape[1])
        return torch.cat([flat[:edge] >= self.value, flat[edge:] > self.value]).view(values.shape)


def find_cuts(tasks: TaskVectors, values: Values, wanted: Sequence[tuple[int, int]]) -> list[Cut]:
    """For each (list, count) in `wanted`, the cut that keeps that many. A sample narrows each to a few candidates."""
    size = tasks.shape[0] * tasks.shape[1]
    cuts = {each: Cut(torch.inf if each[1] <= 0 else 0.0, -1) for each in wanted if not 0 < each[1] < size}
    if len(cuts) < len(set(wanted)):
        step = size // _SAMPLE | 1  # odd, so that it does not keep to a few columns
        sample = (
            torch.cat([values(block).flatten(1)[:, ::step].cpu() for block in tasks.blocks()], dim=1)
            .sort(descending=True)
            .values
        )
        for margin in (_MARGIN, 1.0):
            bounds = {
                (own, count): _bounds(sample[own], count / size, margin)
                for own, count in wanted
                if (own, count) not in cuts
            }
            cuts |= _search(tasks, values, bounds) if bounds else {}
    return [cuts[each] for each in wanted]


def _bounds(sample: Tensor, share: float, margin: float) -> tuple[float, float]:
    high, low = (int((share + sign * margin) * len(sample)) for sign in (-1, 1))
    return float(sample[low]) if low < len(sample) else 0.0, float(sample[high]) if high > 0 else torch.inf


def _search(
    tasks: TaskVectors, values: Values, bounds: dict[tuple[int, int], tuple[float, float]]
) -> dict[tuple[int, int], Cut]:
    """The cuts that do lie within their bounds. Zeros are never kept, since keeping one changes nothing."""
    above = dict.fromkeys(bounds, 0)
    found: dict[tuple[int, int], list[tuple[Tensor, Tensor]]] = {key: [] for key in bounds}
    for block in tasks.blocks():
        lists = values(block).flatten(1)
        for key, (low, high) in bounds.items():
            flat = lists[key[0]]
            over = flat > high
            places = ((flat >= low if low else flat > 0) ^ over).nonzero()[:, 0]
            above[key] += int(over.count_nonzero())
            found[key].append((flat[places], places + block.first_row * block.shape[1]))
    cuts = {}
    for key, parts in found.items():
        candidates, places = map(torch.cat, zip(*parts, strict=True))
        rank = key[1] - above[key]
        if 0 < rank <= len(candidates):
            value = candidates.cpu().kthvalue(len(candidates) - rank + 1).values.item()
            cuts[key] = Cut(value, int(places[candidates == value][rank - (candidates > value).sum() - 1]))
        elif rank > 0 and not bounds[key][0]:
            cuts[key] = Cut(0.0, -1)
    return cuts
