import numpy as np
import ot
import pytest
import torch
from torch.nn import functional
from torch_geometric.utils import to_dense_adj

from lightning_merge.checkpoints.opening import open_checkpoint
from lightning_merge.models.adapters import Adapter, AdapterMixture, Router
from lightning_merge.models.gnn import Encoder, Predictor, dropout
from lightning_merge.models.graphs import GraphBatch
from lightning_merge.models.twd import ITERATIONS, twd
from lightning_merge.serving.molecule import load_encoder
from lightning_merge.tasks.molecules.examples import Molecules
from tests.molecules import reference
from tests.molecules.fixtures import AWKWARD, SMILES

SOME = [*SMILES[::97], *AWKWARD]


def graphs_of(smiles):
    return Molecules.encode(smiles).batch(range(len(smiles)))


@pytest.mark.parametrize("conv", ["gcn", "gin"])
def test_sparse_message_passing_equals_pygs(conv):
    torch.manual_seed(0)
    ours, theirs = Predictor(2, conv, 3, 16), reference.Network(2, conv, 3, 16)
    theirs.load_state_dict(ours.state_dict())
    outputs = ours.head(ours.pooled(graphs_of(SOME))), theirs(reference.pyg_batch(SOME))
    torch.testing.assert_close(*outputs)
    for each in outputs:
        each.square().sum().backward()
    gradients = ({name: value.grad for name, value in model.named_parameters()} for model in (ours, theirs))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(vars(GraphBatch.from_pyg(reference.pyg_batch(SOME))), vars(graphs_of(SOME)))


def test_joined_batches_equal_one_batch():
    torch.testing.assert_close(vars(GraphBatch.join([graphs_of(SOME[:3]), graphs_of(SOME[3:])])), vars(graphs_of(SOME)))


def test_sizes_are_the_published_ones():
    assert sum(each.numel() for each in Encoder("gin").parameters()) == 1_857_900
    assert 8 * sum(each.numel() for each in Adapter(5, 300, 5).parameters()) == 144_000


@pytest.mark.data
def test_hu_et_als_checkpoint_loads_strictly(real_data):
    path = real_data / "pretrained-gnn" / "gcn_supervised_contextpred.pth"
    state = load_encoder(open_checkpoint(path)).state_dict()
    torch.testing.assert_close(dict(state), dict(torch.load(path, map_location="cpu", weights_only=True)))


@pytest.mark.parametrize("rate", [0.5, 0.125, 0.3])
def test_dropout_drops_its_share_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    dropped = dropout(torch.ones(999, 1001), rate)
    assert float((dropped == 0).float().mean()) == pytest.approx(rate, abs=0.0015)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])


def pot_solution(first, second, smiles):
    """The transport cost, and the entropic objective."""
    batch = reference.pyg_batch([smiles])
    allowed = (to_dense_adj(batch.edge_index, max_num_nodes=len(first))[0] + torch.eye(len(first))).numpy() > 0
    cost = ((1 - functional.cosine_similarity(first[:, None], second[None], dim=2)) / 2).detach().numpy()
    uniform = np.full(len(first), 1 / len(first))
    plan = ot.sinkhorn(uniform, uniform, np.where(allowed, cost, 1e3), 0.1, numItermax=20000, stopThr=1e-13)
    return (plan * cost).sum(), (plan * cost).sum() + 0.1 * (plan[allowed] * np.log(plan[allowed])).sum()


def random_states(graphs, seed):
    torch.manual_seed(seed)
    first = torch.randn(len(graphs.atoms), 8, dtype=torch.float64)
    return first.requires_grad_(), (first.detach() + torch.randn_like(first)).requires_grad_()


@pytest.mark.parametrize("seed", range(3))
def test_twd_equals_pots_on_masked_costs(seed):
    graphs = graphs_of(SOME)
    first, second = random_states(graphs, seed)
    pieces = zip(first.split(graphs.sizes.tolist()), second.split(graphs.sizes.tolist()), SOME, strict=True)
    expected = torch.tensor([pot_solution(*piece)[0] for piece in pieces])
    torch.testing.assert_close(
        twd([second, first], [second, second], graphs, iterations=5000)[1], expected, atol=1e-6, rtol=0
    )
    torch.testing.assert_close(twd([first], [second], graphs)[0], expected, atol=0, rtol=0.03)


@pytest.mark.parametrize("dense", [reference.dense_twd, reference.dense_log_twd])
def test_twd_equals_dense_sinkhorn_step_for_step(dense):
    graphs = graphs_of(SOME)
    first, second = (each.float() for each in random_states(graphs, 0))
    torch.testing.assert_close(
        twd([first], [second], graphs)[0], dense(first, second, reference.pyg_batch(SOME), ITERATIONS)
    )


def test_twds_gradient_is_that_of_the_entropic_objective():
    graphs = graphs_of(SOME[:1])
    first, second = random_states(graphs, 0)
    twd([first], [second], graphs, iterations=3000).sum().backward()
    for one, other in ((torch.randn_like(first), 0 * first), (0 * first, torch.randn_like(first))):
        above, below = (pot_solution(first + step * one, second + step * other, SOME[0])[1] for step in (1e-5, -1e-5))
        slope = (first.grad * one).sum() + (second.grad * other).sum()
        assert float(slope.detach()) == pytest.approx((above - below) / 2e-5, rel=1e-4)


@pytest.mark.parametrize("top_k", [None, 2])
@torch.no_grad()
def test_the_router_equals_mixing_whole_outputs(top_k):
    torch.manual_seed(0)
    encoder, adapters = Encoder("gcn", 2, 12).eval(), [Adapter(2, 12, rank).eval() for rank in (2, 3, 2)]
    for adapter in adapters:
        adapter.up.normal_()
        adapter.mean.normal_()
    graphs, batch, task = graphs_of(SOME), reference.pyg_batch(SOME), 1

    def mix(site, states):
        outputs = [states - (states @ each.down[site].T).relu() @ each.up[site].T for each in adapters]
        if site == -1:
            distances = torch.stack([(1 - functional.cosine_similarity(each, outputs[task])) / 2 for each in outputs])
        else:
            distances = torch.stack([reference.dense_twd(each, outputs[task], batch, ITERATIONS) for each in outputs])
        weights = torch.exp(-distances / 0.1) * (distances.argsort(dim=0, stable=True).argsort(dim=0) < (top_k or 3))
        weights = weights / weights.sum(0)
        return sum(
            weight[:, None] * each
            for weight, each in zip(weights if site == -1 else weights[:, batch.batch], outputs, strict=True)
        )

    states = encoder(graphs, lambda layer, raw: adapters[task].normalise(encoder, layer, mix(layer, raw)))
    routed = AdapterMixture(adapters, Router(temperature=0.1, top_k=top_k))(encoder, graphs, task)
    torch.testing.assert_close(routed, mix(-1, graphs.mean_pool(states[-1])), atol=1e-4, rtol=1e-4)
