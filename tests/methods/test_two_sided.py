import pytest
import torch

from lightning_merge import TaskVectors
from lightning_merge.methods import build_method, linalg
from lightning_merge.methods.linalg import conjugate_gradients
from tests.methods import oracles
from tests.methods.helpers import random_vectors, relative_error, solve


@pytest.mark.parametrize("shape", [(24, 24), (40, 16), (12, 40)])
def test_a_cut_spectrum_matches_the_oracle(shape):
    """Three strong directions each, which subspace iteration must find among weak ones."""
    strong = random_vectors((shape[0], 3), seed=1) @ random_vectors((3, shape[1]), seed=2) * 50
    vectors = strong + 0.01 * random_vectors(shape, seed=3)
    settings = {"rank": 3, "ridge": 1.0, "damping": 0.05}
    assert (
        relative_error(solve({"name": "two_sided", **settings}, vectors), oracles.two_sided(vectors, **settings)) < 1e-3
    )


@pytest.mark.parametrize("copies", [1, 4])
def test_equal_experts_give_that_expert(copies):
    vector = random_vectors((9, 14), experts=1)
    assert relative_error(solve("two_sided", vector.expand(copies, -1, -1)), vector[0]) < 1e-4


@pytest.mark.parametrize("seed", range(3))
def test_tasks_that_share_their_inputs_keep_their_own_outputs(seed):
    """No one-sided merge can: on common inputs it must choose one output for all."""
    torch.manual_seed(seed)
    outputs, inputs = torch.linalg.qr(torch.randn(20, 6)).Q.T.view(3, 2, 20), torch.linalg.qr(torch.randn(10, 2)).Q.T
    vectors = outputs.mT @ inputs
    assert relative_error(outputs @ solve("two_sided", vectors), outputs @ vectors) < 0.01
    assert relative_error(outputs @ solve("wudi_direct", vectors), outputs @ vectors) > 0.5


@pytest.mark.parametrize("factor", [1e-4, 1e3])
def test_the_size_of_the_task_vectors_needs_no_tuning(factor):
    vectors = random_vectors((12, 14))
    assert relative_error(solve("two_sided", factor * vectors), factor * solve("two_sided", vectors)) < 5e-4


def test_the_logged_loss_is_the_objective():
    vectors = random_vectors((8, 10))
    merged = build_method("two_sided").merge(TaskVectors.of(vectors))
    start = oracles.wudi_direct(vectors, toward=torch.mean).float()
    left, values, right = torch.linalg.svd(vectors, full_matrices=False)
    stress = (values / values[:, :1]).sqrt()[:, :, None]
    for step, vector in enumerate([start, merged.vector]):
        loss = (stress * left.mT @ (vector - vectors) @ (stress * right).mT).square().sum() + 0.002 * (
            vector - start
        ).square().sum()
        assert merged.curves["loss"][step] == pytest.approx(float(loss), rel=1e-3)


def test_conjugate_gradients_solve_a_system_in_as_many_steps_as_unknowns():
    torch.manual_seed(0)
    root, target = torch.randn(3, 9, 6).double(), torch.randn(3, 6, 1).double()
    target[1] = 0  # solved from the start, while the others go on
    matrix = root.mT @ root
    found = conjugate_gradients(matrix.matmul, target, matrix.diagonal(dim1=1, dim2=2)[..., None], 6)
    torch.testing.assert_close(found, torch.linalg.solve(matrix, target))


@pytest.mark.parametrize("shape", [(30, 27), (14, 30)])
def test_a_matrix_of_several_panels_matches_the_oracle(shape, monkeypatch):
    monkeypatch.setattr(linalg, "_PANEL", 8)
    vectors = random_vectors((shape[0], 4), seed=1) @ random_vectors((4, shape[1]), seed=2) * 50
    assert relative_error(solve({"name": "two_sided", "rank": 4}, vectors), oracles.two_sided(vectors, rank=4)) < 1e-3
