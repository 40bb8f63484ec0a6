import pytest
import torch
from peft.utils.merge_utils import ties as peft_ties

from lightning_merge import TaskVectors, UserError
from lightning_merge.methods import build_method
from lightning_merge.methods.interference import interference_sums
from lightning_merge.methods.linalg import gram
from tests.methods import mergekit_oracles, oracles
from tests.methods.helpers import SHAPES, random_vectors, relative_error, solve


@pytest.mark.parametrize("method", ["wudi", "wudi_direct", {"name": "task_arithmetic", "scale": 1}])
@pytest.mark.parametrize("shape", SHAPES)
def test_one_expert_comes_back(method, shape):
    vectors = random_vectors(shape, experts=1)
    assert torch.equal(solve(method, vectors), vectors[0])


@pytest.mark.parametrize("name", ["wudi", "wudi_direct"])
@pytest.mark.parametrize("shape", SHAPES[:4])
def test_the_loss_curve_is_the_objective(name, shape):
    vectors = random_vectors(shape)
    merged = build_method(name).merge(TaskVectors.of(vectors))
    first, *_, last = merged.curves["loss"].values()
    assert first == pytest.approx(float(oracles.wudi_loss(vectors.sum(0), vectors)), rel=1e-4)
    assert last == pytest.approx(float(oracles.wudi_loss(merged.vector, vectors)), rel=1e-3)


def test_settings_reach_the_solvers():
    vectors = random_vectors((10, 10))
    cases = [
        ({"name": "wudi", "steps": 7, "lr": "1e-3"}, oracles.wudi(vectors, 7, 1e-3)),
        ({"name": "wudi_direct", "ridge": 2}, oracles.wudi_direct(vectors, 2)),
        ({"name": "ties", "density": 0.55, "scale": 0.7}, oracles.ties(vectors, 0.55, 0.7)),
        ({"name": "ties", "density": 1}, oracles.ties(vectors, 1)),
        ({"name": "task_arithmetic", "scale": 2, "reduce": "mean"}, 2 * vectors.mean(0)),
    ]
    for method, expected in cases:
        assert relative_error(solve(method, vectors), expected) < 1e-5, method


@pytest.mark.parametrize("seed", range(5))
def test_ties_per_tensor_matches_peft(seed):
    vectors, density = random_vectors((17, 23), seed=seed), 0.1 + 0.2 * seed
    expected = peft_ties(list(vectors), torch.ones(3), density, "total")
    torch.testing.assert_close(solve({"name": "ties", "trim": "tensor", "density": density}, vectors), expected)


def test_ties_trims_over_the_whole_model():
    small, large = random_vectors((4, 10)), random_vectors((6, 10), seed=1) * 3
    model = [TaskVectors.of(small), TaskVectors.of(large)]
    method = build_method("ties")
    method.survey(lambda statistic: sum(map(statistic, model)))
    merged = torch.cat([method.merge(tasks).vector for tasks in model])
    assert relative_error(merged, oracles.ties(torch.cat([small, large], dim=1))) < 1e-6


def test_gram_by_panels():
    matrix = random_vectors((20, 700), experts=1)[0]
    torch.testing.assert_close(gram(matrix), matrix.T @ matrix)


@pytest.mark.parametrize(("rows", "tolerance"), [(12, 1e-5), (300, 0.2)])
def test_interference(rows, tolerance):
    vectors = random_vectors((rows, 50))
    merged = vectors.mean(0)
    expected = [[((at - own) @ own.T).square().sum() for own in vectors] for at in (0, vectors.sum(0), merged)]
    torch.testing.assert_close(interference_sums(vectors, merged), torch.tensor(expected), rtol=tolerance, atol=0)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("wudy", "Did you mean 'wudi'"),
        ({"name": "wudi", "step": 3}, "Did you mean 'steps'"),
        ({"name": "wudi", "steps": "many"}, "steps"),
        ({"name": "wudi", "lr": 0}, "lr must be above 0"),
        ({"name": "ties", "density": 20}, "at most 1"),
        ({"name": "wudi_direct", "ridge": 0}, "ridge must be above 0"),
        ("no_such_module.Method", "Cannot import"),
        ("pathlib.Path", "not a subclass"),
    ],
)
def test_bad_settings(method, message):
    with pytest.raises(UserError, match=message):
        build_method(method)


@pytest.mark.parametrize("name", ["nuslerp", "multislerp"])
def test_angles_stay_exact_on_millions_of_weights(name):
    """There, torch's float32 norm is off by 1e-4."""
    vectors = random_vectors((4096, 1024), experts=2)
    expected = mergekit_oracles.arc(*vectors) if name == "nuslerp" else mergekit_oracles.multislerp(vectors)
    assert relative_error(solve(name, vectors), expected) < 1e-6
