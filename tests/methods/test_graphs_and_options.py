from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from peft.utils.merge_utils import ties as peft_ties
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_merge import InputWarning, Merged, MergeMethod, TaskVectors, UserError, inspect, merge
from lightning_merge.cli import main
from lightning_merge.methods import build_method, describe_method
from tests import tiny
from tests.methods import oracles
from tests.methods.helpers import random_vectors, relative_error, solve, tolerance

VECTORS = random_vectors((14, 12), experts=5)


@pytest.mark.parametrize("shape", [(14, 12), (8, 300)])
def test_adaptive_wudi_without_learning_is_wudi(shape):
    vectors = random_vectors(shape)
    assert relative_error(solve({"name": "adaptive_wudi", "weight_lr": 0}, vectors), solve("wudi", vectors)) < 1e-5


@pytest.mark.parametrize(
    ("settings", "oracle"),
    [
        ({"weighting": "bounded", "epsilon": 0.4}, {"epsilon": 0.4}),
        ({"graph": "none", "rho": 0.1}, {"strength": 0, "rho": 0.1}),
        ({"strength": 0.02, "l1": 1e-3}, {"strength": 0.02, "l1": 1e-3}),
    ],
)
def test_adaptive_wudi_matches_autograd(settings, oracle):
    vectors = random_vectors((8, 300), experts=4)
    expected = oracles.adaptive_wudi(vectors, **oracle)
    error = relative_error(solve({"name": "adaptive_wudi", **settings}, vectors), expected)
    assert error < 1e-4 and 10 * error < relative_error(solve("wudi", vectors), expected)


@pytest.mark.parametrize("source", ["layer_cosine", "global_cosine", "averaged_cosine", "sar"])
def test_graph_sources(source):
    model = [VECTORS, 3 * random_vectors((6, 20), experts=5, seed=1)]
    similarity = {
        "layer_cosine": oracles.cosines(VECTORS),
        "global_cosine": oracles.cosines(torch.cat([each.flatten(1) for each in model], dim=1)),
        "averaged_cosine": sum(map(oracles.cosines, model)) / 2,
        "sar": sum(oracles.sar(each, 0.8) for each in model) / 2,
    }[source]
    method = build_method({"name": "adaptive_wudi", "graph": source, "sar_energy": 0.8, "strength": 0.01, "steps": 60})
    method.survey(lambda statistic: sum(statistic(TaskVectors.of(each)) for each in model))
    merged = method.merge(TaskVectors.of(VECTORS))
    expected = -oracles.graph_laplacian(similarity, 2).fill_diagonal_(0)
    torch.testing.assert_close(torch.tensor(merged.summary["graph"]), expected.float(), atol=1e-5, rtol=0)
    assert relative_error(merged.vector, oracles.adaptive_wudi(VECTORS, similarity, steps=60, strength=0.01)) < 1e-5


def test_adaptive_wudi_logs_its_weights_terms_and_graph(bert):
    merge(**bert, out="out", method={"name": "adaptive_wudi", "steps": 20})
    logged = tiny.scalars("out/logs")
    last = {tag.partition("/")[0]: values[-1] for tag, values in logged.items() if tag.endswith(tiny.QUERY)}
    weights = torch.tensor([last[f"weight_{task}"] for task in bert["experts"]])
    assert (float(weights.mean()), float(weights.std(correction=0))) == pytest.approx(
        (1, last["weight_movement"]), rel=1e-3
    )
    assert last["loss"] == pytest.approx(last["loss_constraints"] + last["loss_graph"] + last["loss_rho"])
    assert tiny.read_json("out/merge.json")["diagnostics"]["weight_movement"] > 0
    assert EventAccumulator("out/logs").Reload().Tags()["images"] == ["summary/graph"]


@pytest.mark.parametrize(
    "settings", [{"rank": 3}, {"neighbours": 1, "strength": 10}, {"prior": [1.0, 2.0, 0.0, 1.0, 3.0]}]
)
def test_laplacian_is_algorithm_1(settings):
    assert (
        relative_error(solve({"name": "laplacian", **settings}, VECTORS), oracles.laplacian(VECTORS, **settings)) < 1e-5
    )


def test_a_uniform_prior_is_task_arithmetic_and_says_so():
    with pytest.warns(InputWarning, match="strength has no effect"):
        merged = solve({"name": "laplacian", "prior": "uniform", "strength": 50}, VECTORS)
    torch.testing.assert_close(merged, solve("task_arithmetic", VECTORS))


def test_ace_on_experts_of_very_unequal_norm():
    vectors = VECTORS * torch.tensor([0.3, 1, 4, 10, 30])[:, None, None]
    assert (
        relative_error(solve("ace", vectors), oracles.ace(vectors))
        < 1e-4
        < relative_error(oracles.ace(vectors, threshold=1e9), oracles.ace(vectors))
    )


@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize("name", ["task_arithmetic", "wudi_direct"])
def test_subspace_boosting(name, beta):
    method = {"name": name, "boost": beta}
    assert relative_error(solve(method, VECTORS), oracles.boost(solve(name, VECTORS), beta)) < 1e-5
    assert build_method(describe_method(build_method(method))) == build_method(method)


@pytest.mark.parametrize("method", ["iso_c", {"name": "average", "boost": 0}])
def test_no_direction_is_invented_for_low_rank_vectors(method):
    vectors = random_vectors((20, 2)) @ random_vectors((2, 30), seed=1)
    assert torch.linalg.matrix_rank(solve(method, vectors), rtol=1e-3) == 6


def test_dare_drops_rescales_and_follows_its_seed():
    ones = torch.ones(1, 200, 200)
    first, other_seed = (solve({"name": "average", "dare": 0.75, "seed": seed}, ones) for seed in (0, 1))
    other_tensor = solve({"name": "average", "dare": 0.75}, TaskVectors.of(ones, "other"))
    assert first.unique().tolist() == [0, 4] and float(first.mean()) == pytest.approx(1, abs=0.03)
    assert not torch.equal(first, other_seed) and not torch.equal(first, other_tensor)


def test_per_expert_weights():
    weights = torch.tensor([2, 0.5, 1, 1, 3])
    weighted = VECTORS * weights[:, None, None]
    expected = {
        "average": weighted.sum(0) / weights.sum(),
        "task_arithmetic": 0.7 * weighted.sum(0),
        "ties": peft_ties(list(VECTORS), weights, 0.2, "total"),
        "iso_c": oracles.iso_c(weighted),
        "two_sided": oracles.two_sided(VECTORS, weights=weights),
        "wudi_direct": oracles.wudi_direct(VECTORS, weights=weights),
        "wudi": oracles.wudi(VECTORS, weights=weights),
    }
    for name, value in expected.items():
        assert relative_error(solve({"name": name, "weights": {"0": 2, "1": 0.5, "4": 3}}, VECTORS), value) < tolerance(
            name
        ), name
    for bad, message in (
        ([1, 2], "2 values for the 5 experts"),
        ({"x": 1}, "Unknown task"),
        ([1, 1, 1, 1, -1], "negative"),
    ):
        with pytest.raises(UserError, match=message):
            solve({"name": "wudi", "weights": bad}, VECTORS)


def test_wudis_l1_term_and_rounded_products():
    assert relative_error(solve({"name": "wudi", "l1": 1e-3}, VECTORS), oracles.wudi(VECTORS, l1=1e-3)) < 1e-4
    assert 0 < relative_error(solve({"name": "wudi", "products": "bfloat16"}, VECTORS), solve("wudi", VECTORS)) < 1e-3
    assert torch.equal(solve({"name": "wudi", "products": "tf32"}, VECTORS), solve("wudi", VECTORS))  # a CPU has none


@pytest.mark.gpu
@pytest.mark.parametrize("products", ["tf32", "bfloat16"])
def test_rounded_products_on_a_gpu(products):
    assert relative_error(solve({"name": "wudi", "products": products}, VECTORS.cuda()), oracles.wudi(VECTORS)) < 1e-3


@dataclass
class Quantile(MergeMethod):
    share: float = 0.5

    def merge(self, tasks):
        return Merged(tasks.stacked.quantile(self.share, dim=0))


def test_a_users_own_class(bert):
    Path("c.yaml").write_text(f"method: {{class_path: {__name__}.Quantile, init_args: {{share: 1}}}}")
    main(["merge", *tiny.flags(bert), "--config", "c.yaml", "--out", "out"])
    largest = torch.stack([tiny.weights(each)[f"bert.{tiny.QUERY}"] for each in bert["experts"].values()]).amax(0)
    torch.testing.assert_close(tiny.weights("out")[tiny.QUERY], largest)


def test_inspect(bert, capsys):
    found = inspect(**bert, out="out")
    base = tiny.weights(bert["base"])
    vectors = {
        key: torch.stack([tiny.weights(each)[f"bert.{key}"] - base[key] for each in bert["experts"].values()])
        for key in base
    }
    flat = torch.cat([each.flatten(1) for each in vectors.values()], dim=1)
    layer = torch.cat([each.flatten(1) for key, each in vectors.items() if "layer.1." in key], dim=1)
    linear = [each for key, each in vectors.items() if each.ndim == 3 and "embeddings" not in key]
    expected = {
        "cosine": oracles.cosines(flat),
        "sar": sum(oracles.sar(each, 0.9) for each in linear) / len(linear),
        "sign_conflict": (flat[:, None] * flat < 0).sum(2) / (flat[:, None] * flat != 0).sum(2),
    }
    for key, value in expected.items():
        torch.testing.assert_close(torch.tensor(found[key]), value.float(), atol=1e-4, rtol=0)
        assert Path(f"out/{key}.png").stat().st_size
    assert found["norm_by_layer"]["encoder.layer.1"] == pytest.approx(layer.norm(dim=1).tolist(), rel=1e-5)
    assert tiny.read_json("out/inspect.json") == {"format_version": 1, **found}
    assert "encoder.layer.1" in capsys.readouterr().out
