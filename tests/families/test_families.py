"""A sample of the sweep. python -m tests.families.sweep runs every family."""

import pytest

from tests.families import sweep

SAMPLE = {
    "bert mobilebert roberta modernbert deberta-v2 gpt2 llama gemma2 phi3 t5 bart whisper": {"lora", "other tie"},
    "mixtral qwen3_moe deepseek_v3 llava qwen2_vl gemma3": {"fused", "lora", "other tie"},
    "gpt_oss llama4_text qwen3_vl_moe": {"lora", "other tie"},
    "vit resnet convnext clip": {"lora"},
    "evolla": set(),
    "mamba": {"other tie"},
}


@pytest.mark.parametrize(
    ("family", "cases"), [(each, cases) for names, cases in SAMPLE.items() for each in names.split()]
)
def test_the_default_merge_of_one_expert_is_that_expert(family, cases):
    verdict = sweep.check_family(family)
    assert verdict.outcome == "right", verdict.reason
    assert {"full", *cases} <= set(verdict.cases)


def test_the_sweep_notices_a_wrong_merge(monkeypatch):
    monkeypatch.setattr("lightning_merge.methods.two_sided.TwoSided.default_others", "base")
    assert sweep.check_family("llama").outcome == "wrong"
