"""What every registered data-free method must do. A new method inherits these tests, and needs an oracle."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from lightning_merge import TaskVectors, merge
from lightning_merge.methods import build_method, describe_method
from tests import tiny
from tests.methods.helpers import (
    DATA_FREE,
    EXPERTS,
    SHAPES,
    inputs_for,
    random_vectors,
    relative_error,
    solve,
    tolerance,
)
from tests.methods.oracles import ORACLES

pytestmark = pytest.mark.parametrize("name", DATA_FREE)


def vectors_for(name, shape, **options):
    return random_vectors(shape, **options)[: EXPERTS.get(name)]


@pytest.mark.parametrize("shape", SHAPES)
def test_matches_its_oracle(name, shape):
    vectors = vectors_for(name, shape, seed=shape[0])
    assert relative_error(solve(name, vectors), ORACLES[name](vectors)) < tolerance(name)


def test_unchanged_experts_give_the_base(name):
    assert torch.equal(solve(name, torch.zeros(EXPERTS.get(name, 3), 6, 8)), torch.zeros(6, 8))


@pytest.mark.parametrize("shape", SHAPES[:3])
def test_an_unchanged_expert_among_others(name, shape):
    vectors = vectors_for(name, shape)
    vectors[min(1, len(vectors) - 1)] = 0
    assert relative_error(solve(name, vectors), ORACLES[name](vectors)) < tolerance(name)


def test_one_expert(name):
    vectors = random_vectors((8, 10), experts=EXPERTS.get(name, 1))
    assert relative_error(solve(name, vectors), ORACLES[name](vectors)) < tolerance(name)


@pytest.mark.parametrize("seed", range(3))
def test_the_order_of_experts_does_not_matter(name, seed):
    vectors = vectors_for(name, (12, 14), experts=4, seed=seed)
    order = [index for index in (3, 1, 0, 2) if index < len(vectors)]
    shuffled = replace(TaskVectors.of(vectors[order]), names=list(map(str, order)))
    assert relative_error(solve(name, shuffled), solve(name, vectors)) < tolerance(name)


def test_inputs_are_left_alone_and_autograd_is_not_needed(name):
    vectors = vectors_for(name, (6, 20))
    with torch.inference_mode():
        solve(name, vectors)
    assert torch.equal(vectors, vectors_for(name, (6, 20)))


@pytest.mark.parametrize("shape", SHAPES[:4])
def test_blocks_of_rows_give_the_whole_result(name, shape):
    vectors = vectors_for(name, shape)
    block_rows = 2 if build_method(name).by_rows else None
    assert relative_error(
        solve(name, TaskVectors.of(vectors, block_rows=block_rows)), ORACLES[name](vectors)
    ) < tolerance(name)


@pytest.mark.parametrize("shape", SHAPES[:3])
def test_a_batch_gives_each_result(name, shape):
    batch = [TaskVectors.of(vectors_for(name, shape, seed=seed)) for seed in range(3)]
    method = build_method(name)
    method.survey(lambda statistic: sum(map(statistic, batch)))
    for tasks, merged in zip(batch, method.merge_batch(batch), strict=True):
        assert relative_error(merged.vector, method.merge(tasks).vector) < tolerance(name)


def test_dare_goes_before_it(name):
    vectors = vectors_for(name, (12, 14))
    dropped = [
        solve({"name": "task_arithmetic", "scale": 1, "weights": own.tolist(), "dare": 0.25}, vectors)
        for own in torch.eye(len(vectors))
    ]
    tasks = TaskVectors.of(vectors, block_rows=5 if build_method(name).by_rows else None)
    assert relative_error(solve({"name": name, "dare": 0.25}, tasks), solve(name, torch.stack(dropped))) < tolerance(
        name
    )


@pytest.mark.parametrize("dense_experts", [0, 1])
def test_factors_give_the_dense_result(name, dense_experts):
    ups, downs = random_vectors((20, 4), seed=1) * 20, random_vectors((4, 30), seed=2)
    ups, downs = ups[: EXPERTS.get(name)], downs[: EXPERTS.get(name)]
    tasks = TaskVectors.of(ups @ downs)
    factors = [None if index < dense_experts else pair for index, pair in enumerate(zip(ups, downs, strict=True))]
    assert relative_error(solve(name, replace(tasks, factors=factors)), solve(name, tasks)) < tolerance(name)


def test_its_description_rebuilds_it(name):
    method = build_method(name)
    assert describe_method(method)["name"] == name
    assert build_method(describe_method(method)) == method


def test_conv1d_merges_as_the_equivalent_linear(name):
    base = tiny.save(tiny.build("gpt2", vocab_size=21, n_embd=16, n_layer=1, n_head=2, n_positions=8), "base")
    experts = [tiny.save(tiny.expert(base, "", seed), f"expert{seed}") for seed in (1, 2)[: EXPERTS.get(name)]]
    key = "h.0.mlp.c_fc.weight"
    merge(base, experts, "out", name, exclude=[r"^(?!.*c_fc\.weight)"])
    origin = tiny.weights(base)[key]
    vectors = torch.stack([(tiny.weights(expert)[key] - origin).T for expert in experts])
    tasks = replace(TaskVectors.of(vectors, key, origin=origin.T), names=[Path(expert).name for expert in experts])
    assert relative_error((tiny.weights("out")[key] - origin).T, solve(name, tasks)) < tolerance(name)


def test_a_bfloat16_base_is_subtracted_in_float32(name):
    base = tiny.save(tiny.bert().bfloat16(), "base")
    upcast = tiny.save(tiny.auto("").from_pretrained(base, dtype=torch.float32), "upcast")
    experts = [tiny.save(tiny.expert(base, "", seed), f"expert{seed}") for seed in (1, 2)[: EXPERTS.get(name)]]
    merge(base, experts, "half", name)
    merge(upcast, experts, "full", name)
    expected = {key: value.bfloat16() for key, value in tiny.weights("full").items()}
    torch.testing.assert_close(tiny.weights("half"), expected, rtol=0, atol=0)


def test_two_ranks_agree_with_one(name, bert, merged_on_two_ranks):
    merge(**inputs_for(name, bert), out="one", method=name, accelerator="cpu")
    tiny.assert_same_weights("one", Path(merged_on_two_ranks) / name, atol=1e-7)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES[:3])
def test_matches_its_oracle_on_a_gpu(name, shape):
    vectors = vectors_for(name, shape)
    assert relative_error(solve(name, vectors.cuda()), ORACLES[name](vectors)) < tolerance(name)
