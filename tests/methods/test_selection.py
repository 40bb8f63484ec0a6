import pytest
import torch

from lightning_merge import TaskVectors
from lightning_merge.methods.selection import find_cuts


@pytest.mark.parametrize("block_rows", [7, 300])
@pytest.mark.parametrize("kind", ["smooth", "tied", "mostly zero", "misleading sample"])
def test_the_cut_keeps_exactly_the_largest_and_of_equals_the_earliest(kind, block_rows):
    values = torch.rand(1, 300, 333, generator=torch.Generator().manual_seed(0))
    values = {"tied": (values * 9).ceil(), "mostly zero": values * (values > 0.8)}.get(kind, values)
    if kind == "misleading sample":
        values.view(-1)[::3] += 1
    tasks, counts = TaskVectors.of(values, block_rows=block_rows), [0, 1, 999, 30_000, 77_777, values.numel()]
    order = values.flatten().argsort(descending=True, stable=True)
    for count, cut in zip(
        counts, find_cuts(tasks, lambda block: block.stacked, [(0, count) for count in counts]), strict=True
    ):
        kept = torch.cat([block.stacked[0] * cut.keeps(block.stacked[0], block) for block in tasks.blocks()])
        assert torch.equal(
            kept.flatten(), torch.zeros(values.numel()).index_copy(0, order[:count], values.flatten()[order[:count]])
        )
