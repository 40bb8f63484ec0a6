"""Other networks' checkpoints, the default merge, and precision."""

import pytest
import torch

from lightning_merge import UserError, export, merge
from lightning_merge.models.gnn import Encoder
from lightning_merge.models.twd import twd
from lightning_merge.tasks.molecules.examples import Molecules
from tests import tiny
from tests.molecules.fixtures import SMILES


def test_graphsage_is_not_taken_for_a_gcn():
    state = Encoder("gcn", 2, 8).state_dict()
    torch.save(state, "graphsage_contextpred.pth")
    unit_vectors = {key: torch.full((8,), 0.25 if "mean" in key else 0.0625) for key in state if "running" in key}
    torch.save(state | unit_vectors, "renamed.pth")
    for file in ("graphsage_contextpred.pth", "renamed.pth"):
        with pytest.raises(UserError, match="is a GraphSAGE"):
            merge(file, [file], "out")


def test_a_protein_network_is_named_as_no_molecular_one():
    torch.save({"gnns.0.input_node_embeddings.weight": torch.zeros(2, 8)}, "bio.pth")
    with pytest.raises(UserError, match="is not a molecular GIN or GCN"):
        merge("bio.pth", ["bio.pth"], "out")


@pytest.mark.filterwarnings("ignore:.*far from the base")
def test_the_default_merge_of_one_expert_is_that_expert(gnn):
    merge(gnn["base"], [gnn["experts"]["nitro"]], "merged")
    tiny.assert_same_weights(export("merged", "out"), gnn["experts"]["nitro"], atol=1e-5)


def test_twd_stays_in_float32_under_autocast():
    graphs = Molecules.encode(SMILES[:8]).batch(range(8))
    first, second = torch.randn(2, len(graphs.molecule), 16, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu", torch.bfloat16):
        found = twd([first], [second], graphs)
    assert torch.equal(found, twd([first], [second], graphs))
