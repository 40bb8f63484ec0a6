"""The simulated device must be able to fail."""

import pytest
import torch

from tests.devices.simulated import DeviceError

MISTAKES = {
    "mixed devices": lambda on: on + torch.ones(3),
    "a derived tensor": lambda on: torch.cat([on.exp()[:2].clone(), torch.ones(2)]),
    "a layer left behind": lambda on: torch.nn.Linear(3, 2)(on),
    "an input left behind": lambda on: torch.nn.Linear(3, 2).to(on.device)(on.cpu()),
    "indices on the device": lambda on: torch.ones(3)[on.long()],
    "float64 made there": lambda on: on.double(),
    "float64 sent there": lambda on: torch.ones(3).double().to(on.device),
    "numpy": lambda on: on.numpy(),
    "the host's generator": lambda on: torch.randn(3, device=on.device, generator=torch.Generator()),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_refused(simulation, mistake):
    with pytest.raises(DeviceError):
        MISTAKES[mistake](torch.ones(3, device="cuda"))


def test_reads_are_counted(simulation):
    on, off = torch.eye(3, device="cuda"), torch.eye(3)
    with simulation.counting():
        for each in (on, off):
            bool(each[0, 0]), each.tolist(), each.cpu(), each[each > 0], torch.linalg.cholesky(each), each @ each
    assert simulation.reads.total() == 5
