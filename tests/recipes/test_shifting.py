from unittest.mock import Mock

import pytest
import torch

from lightning_merge.alignment.shifting import shift_from_nearest


def stored(*values):
    return Mock(read=lambda name: torch.tensor([values], dtype=torch.float32))


EXPERTS = {"heavy": stored(8, 0, 0), "first": stored(0, 2, 0), "second": stored(0, 0, 2)}


@pytest.mark.parametrize(("ideal", "share"), [(-1, 0), (0.05, 0), (0.17, 0.15), (2, 0.3)])
def test_the_shift_stops_at_the_best_share(ideal, share):
    weight = torch.tensor([[8.0, 2, 2]])

    def divergences():
        light = 1 + (1 - weight[0, 0].item() / 8 - ideal) ** 2
        return {"first": light, "heavy": 0.1, "second": light}

    found = shift_from_nearest({"weight": weight}, stored(8, 2, 2), EXPERTS, divergences)
    assert found == {"from": "heavy", "share": share}
    assert weight[0].tolist() == pytest.approx([8 - 8 * share, 2 + share, 2 + share])


def test_one_expert_is_not_shifted():
    weight = torch.tensor([[8.0, 0, 0]])
    found = shift_from_nearest({"weight": weight}, stored(8, 0, 0), {"heavy": EXPERTS["heavy"]}, lambda: {"heavy": 0.1})
    assert (found["share"], weight.tolist()) == (0, [[8, 0, 0]])
