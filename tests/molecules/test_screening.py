import pytest
import torch

from lightning_merge.models import screening
from lightning_merge.models.adapters import Adapter
from lightning_merge.models.gnn import Encoder
from lightning_merge.tasks.molecules.examples import Molecules
from tests import tiny
from tests.molecules.fixtures import AWKWARD, SMILES

# Alike near most atoms, and unlike only in a far atom, a degree, a bond or a stereo tag.
NEAR_TWINS = [
    "CCCCCCO",
    "CCCCCCN",
    "CCCCCC",
    "CCCC(C)C",
    "CCCC=CC",
    "C[C@@H](N)O",
    "F/C=C\\F",
    "C1CCCCC1",
    "C1CC1.C1CC1",
]


@pytest.mark.parametrize("conv", ["gcn", "gin"])
@pytest.mark.parametrize("layers", [1, 4])
@pytest.mark.parametrize("adapted", [False, True])
@torch.no_grad()
def test_it_gives_the_networks_embeddings(conv, layers, adapted, monkeypatch):
    monkeypatch.setattr(screening, "_BLOCK", 37)
    torch.manual_seed(layers)
    molecules = Molecules.encode([*SMILES[::9], *AWKWARD, *NEAR_TWINS])
    graphs = molecules.batch(molecules.usable())
    encoder, adapter = tiny.nudge(Encoder(conv, layers, 12), 1, 0.2), tiny.nudge(Adapter(layers, 12, 3), 2, 0.3)
    encoder(graphs)  # moves its statistics
    adapter.calibrate(encoder.eval(), graphs)
    environments = screening.Environments.of(graphs, encoder)
    expected = adapter(encoder, graphs)[1] if adapted else encoder.pooled(graphs)
    torch.testing.assert_close(
        environments.pooled(encoder, adapter if adapted else None), expected, atol=1e-4, rtol=1e-4
    )
    assert environments.layers[0][-1].rows.stop < len(graphs.atoms) / 3
