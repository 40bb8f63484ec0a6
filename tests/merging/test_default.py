"""What the default gives each kind of tensor, and what every merge reports."""

import shutil

import pytest
import torch

from lightning_merge import InputWarning, UserError, export, merge
from lightning_merge.methods.two_sided import TwoSided
from tests import tiny
from tests.families.building import build
from tests.methods import oracles
from tests.methods.helpers import random_vectors, relative_error, solve

WORDS, BIAS = "embeddings.word_embeddings.weight", "encoder.layer.0.output.dense.bias"


def changed(base, name, change):
    shutil.copytree(base, name)
    tiny.rewrite(name, lambda state: {key: change(key, value) for key, value in state.items()})
    return name


def vector(folder, base, key):
    return tiny.weights(folder)[key].float() - tiny.weights(base)[key]


def vectors(folders, base, key):
    return torch.stack([vector(each, base, key) for each in folders])


@pytest.fixture
def bare(bert):
    return bert["base"], [tiny.save(tiny.expert(bert["base"], "", seed), f"e{seed}") for seed in (1, 2, 3)]


def test_embeddings_norms_and_biases_are_merged_row_by_row(bare):
    base, experts = bare
    merge(base, experts, "out")
    for key in (WORDS, BIAS, "embeddings.LayerNorm.weight"):
        assert relative_error(vector("out", base, key), oracles.rows(vectors(experts, base, key))) < 1e-3


def test_a_row_that_one_expert_moved_follows_it_despite_weight_decay(bert):
    def train(token):
        return lambda key, value: (
            0.9999 * value + 0.01 * (torch.arange(len(value)) == token)[:, None] if key == WORDS else value
        )

    experts = [changed(bert["base"], f"e{token}", train(token)) for token in (5, 6, 7)]
    merge(bert["base"], experts, "out")
    for token in (5, 6, 7):
        torch.testing.assert_close(tiny.weights("out")[WORDS][token], tiny.weights(f"e{token}")[WORDS][token])


def test_tensors_that_one_expert_trained_follow_it(bare):
    base, (full, *_) = bare
    biases = changed(base, "biases", lambda key, value: value + 0.01 * key.endswith("bias"))
    matrices = changed(full, "matrices", lambda key, value: tiny.weights(base)[key] if key.endswith("bias") else value)
    merge(base, [biases, matrices], "out")
    expected = {key: tiny.weights(biases if key.endswith("bias") else matrices)[key] for key in tiny.weights(base)}
    torch.testing.assert_close(tiny.weights("out"), expected, rtol=0, atol=2e-6)


@pytest.mark.parametrize("head", ["CausalLM", ""])
def test_a_light_fine_tune_is_added_to_a_heavy_one_under_a_shared_language_model_head(head):
    base, key = tiny.save(tiny.llama(head), "base"), "model." * bool(head) + "layers.0.mlp.up_proj.weight"
    experts = [tiny.save(tiny.nudge(tiny.llama(head), seed, size), f"e{seed}") for seed, size in ((1, 3e-3), (2, 1e-5))]
    merge(base, experts, "out")
    both = vectors(experts, base, key)
    assert relative_error(vector("out", base, key), both.sum(0) if head else oracles.two_sided(both)) < 1e-3


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_each_slice_of_a_stack_is_merged_as_a_matrix(family):
    base = tiny.save(build(family), "base")
    experts = [tiny.save(tiny.nudge(build(family), seed), f"e{seed}") for seed in (1, 2)]
    merge(base, experts, "out", "wudi_direct", others="mean")
    stacks = [key for key, value in tiny.weights(base).items() if value.ndim == 3]
    assert len(stacks) == 4
    for key in stacks:  # both families store (count, in, out)
        for merged, own in zip(vector("out", base, key), vectors(experts, base, key).transpose(0, 1), strict=True):
            assert relative_error(merged.T, oracles.wudi_direct(own.mT)) < 1e-4


def test_the_share_left_out_is_reported_and_a_large_one_warns(bare, capsys):
    base, experts = bare
    merge(base, experts, "default")
    assert tiny.read_json("default/merge.json")["diagnostics"]["left_out"] == {"e1": 0, "e2": 0, "e3": 0}
    merge(base, experts, "out", "wudi_direct")
    squares = {key: float(vector("e1", base, key).square().sum()) for key in tiny.weights(base)}
    share = sum(
        each for key, each in squares.items() if "embeddings" in key or tiny.weights(base)[key].ndim == 1
    ) / sum(squares.values())
    assert tiny.read_json("out/merge.json")["diagnostics"]["left_out"]["e1"] == pytest.approx(share, rel=1e-4)
    assert f"left out: e1 {share:.1%}" in capsys.readouterr().err
    biases = changed(base, "biases", lambda key, value: value + 0.01 * key.endswith("bias"))
    with pytest.warns(InputWarning, match="100% of what expert 'biases' changed was left at the base"):
        merge(base, [biases, "e1"], "warned", "wudi_direct")


@pytest.mark.parametrize("method", ["two_sided", "wudi"])
@pytest.mark.parametrize("resave", [torch.Tensor.half, torch.Tensor.bfloat16, lambda value: value.half().float()])
def test_a_change_within_rounding_is_no_change(bare, method, resave):
    base, (first, second, _) = bare
    merge(base, [first, second, changed(base, "rounded", lambda _, value: resave(value))], "out", method)
    merge(base, [first, second, shutil.copytree(base, "frozen")], "expected", method)
    tiny.assert_same_weights("out", "expected")


def test_ace_stays_bounded_when_one_expert_barely_moved():
    both = (
        torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0)) * torch.tensor([1e-3, 1e-6])[:, None, None]
    )
    assert solve("ace", both).norm() < 3 * both[0].norm()


def test_ace_takes_the_unbiased_variance():
    """Squared norms of e² and e^5.5 give 0.22 by the biased variance and 0.44 by the unbiased one, around a threshold of 0.3."""
    both = random_vectors((12, 12), experts=2)
    both *= (torch.tensor([2.0, 5.5]).exp() / both.square().sum((1, 2))).sqrt()[:, None, None]
    assert relative_error(solve("ace", both), oracles.ace(both, threshold=0.0)) < 1e-3


def test_iso_c_counts_zero_singular_values_in_its_mean():
    low_rank = random_vectors((20, 2), experts=2) @ random_vectors((2, 30), experts=2, seed=1)
    values = torch.linalg.svdvals(solve("iso_c", low_rank))
    torch.testing.assert_close(values[:4], torch.linalg.svdvals(low_rank.sum(0)).mean().expand(4))


@pytest.mark.parametrize(("name", "scale"), [("tsv", 0.5), ("iso_c", 0.5), ("ace", 1)])
def test_the_spectral_methods_take_embeddings_and_average_vectors(bare, name, scale):
    base, experts = bare
    merge(base, experts, "out", {"name": name, **({"scale": scale} if scale != 1 else {})})
    assert (
        relative_error(vector("out", base, WORDS), scale * oracles.ORACLES[name](vectors(experts, base, WORDS))) < 1e-3
    )
    assert relative_error(vector("out", base, BIAS), scale * vectors(experts, base, BIAS).mean(0)) < 1e-4


def test_an_update_far_beyond_its_inputs_warns(bare):
    with pytest.warns(InputWarning, match="times as large as the experts' together"):
        merge(*bare, "out", {"name": "task_arithmetic", "scale": 100})


def test_huge_weights_get_one_message(bare):
    base, (first, *_) = bare
    with pytest.raises(UserError, match=r"a weight of 1e\+20"):
        merge(base, [first, changed(base, "huge", lambda key, value: value + 1e20 * (key == tiny.QUERY))], "out")


def test_a_callers_precision_does_not_reach_the_maths(bare):
    merge(*bare, "expected")
    seen = []

    class Spy(TwoSided):
        def solver(self, tasks):
            seen.append((torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision))
            return super().solver(tasks)

    torch.set_float32_matmul_precision("medium")
    try:
        merge(*bare, "out", Spy())
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert set(seen) == {("ieee", "ieee")}
    tiny.assert_same_weights("out", "expected")


def test_a_merged_model_is_refused_as_an_input_if_it_has_heads(bert):
    merge(**bert, out="merged")
    for base, expert in ((bert["base"], "merged"), ("merged", bert["experts"]["one"])):
        with pytest.raises(UserError, match="is a merged model, and its tasks' heads would be lost"):
            merge(base, [expert], "out")
    export("merged", "one", "one")
    for expert in ("one", "merged/model.safetensors"):
        merge(bert["base"], [expert], "out", overwrite=True)
        tiny.assert_same_weights("out", "merged", atol=1e-7)


@pytest.mark.parametrize("method", ["task_arithmetic", "emr"])
def test_a_transposed_matrix_is_merged_within_the_memory_budget(method, monkeypatch):
    sizes = {"vocab_size": 21, "n_embd": 256, "n_layer": 1, "n_head": 2, "n_positions": 8}
    base = tiny.save(tiny.build("gpt2", **sizes), "base")
    experts = [tiny.save(tiny.expert(base, "", seed), f"e{seed}") for seed in (1, 2)]
    merge(base, experts, "whole", method)
    budget, allocated = 2_500_000, tiny.PeakBytes()
    monkeypatch.setattr("lightning_merge.specs.BLOCK_VALUES", 10_000)
    with allocated:
        merge(base, experts, "out", method, max_memory=700_000_000 + budget, accelerator="cpu")
    assert 1_000_000 < allocated.peak <= budget
    tiny.assert_same_weights("out", "whole")
