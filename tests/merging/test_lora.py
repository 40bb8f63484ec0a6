import pytest
import torch
from peft import LoraConfig, get_peft_model

from lightning_merge import InputWarning, UserError, load, merge
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def adapter(base, name, seed, head="CausalLM", model_options=None, **settings):
    """Saves a LoRA fine-tune as `name`, and the same model as a full checkpoint in `name`-full."""
    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 2, "lora_alpha": 3, "target_modules": "all-linear", **settings})
    model = get_peft_model(tiny.auto(head).from_pretrained(base, **(model_options or {})), config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 1e-3 * torch.randn_like(parameter)
    model.save_pretrained(name, save_embedding_layers="auto" if "embed_tokens" in str(settings) else False)
    tiny.save(model.merge_and_unload(), f"{name}-full")
    return name


def assert_same_as_full(base, experts, method, **options):
    merge(base, experts, "out", method, **options)
    merge(base, {name: f"{name}-full" for name in experts}, "expected", method, **options)
    tiny.assert_same_weights("out", "expected", atol=1e-6)


@pytest.mark.parametrize("method", ["wudi_direct", "task_arithmetic"])
@pytest.mark.parametrize(
    "settings",
    [
        {"task_type": "CAUSAL_LM"},
        {"use_rslora": True, "target_modules": ["q_proj", "down_proj"]},
        {
            "rank_pattern": {"q_proj": 4, r"layers\.1\.mlp\.up_proj": 1},
            "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 9},
        },
        {"modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["embed_tokens", "lm_head", "o_proj"]},
    ],
)
def test_adapters_merge_as_their_full_models(settings, method):
    base = tiny.save(tiny.llama(), "base")
    assert_same_as_full(base, [adapter(base, "a", 1, **settings), adapter(base, "b", 2)], method, others="sum")


def test_adapters_mix_with_full_experts_on_conv1d():
    base = tiny.save(tiny.build("gpt2", "CausalLM", vocab_size=21, n_embd=16, n_layer=1, n_head=2), "base")
    for name in ("b", "b-full"):
        tiny.save(tiny.expert(base, "CausalLM", 2), name)
    assert_same_as_full(base, [adapter(base, "a", 1, fan_in_fan_out=True), "b"], "wudi_direct", others="mean")


def test_an_adapter_keeps_its_classifier(bert):
    options = {"head": "SequenceClassification", "task_type": "SEQ_CLS", "target_modules": ["query", "value"]}
    experts = [adapter(bert["base"], f"e{n}", n, model_options={"num_labels": n}, **options) for n in (1, 3)]
    assert_same_as_full(bert["base"], experts, "wudi_direct")
    for task in experts:
        torch.testing.assert_close(load("out")(task, tiny.IDS).logits, load("expected")(task, tiny.IDS).logits)


def test_adapters_that_cannot_be_merged_are_refused():
    base = tiny.save(tiny.llama(), "base")
    with pytest.raises(UserError, match=r"use_dora.*merge_and_unload"):
        merge(base, [adapter(base, "dora", 1, use_dora=True)], "out")
    plain = adapter(base, "plain", 1)
    with pytest.raises(UserError, match=r"has shape \(40, 16\).*\(8, 16\)|has shape \(16, 40\).*\(16, 8\)"):
        merge(tiny.save(tiny.llama(intermediate_size=8), "narrow"), [plain], "out")
    with pytest.raises(UserError, match="a full model is needed"):
        merge(plain, [base], "out")
    with pytest.warns(InputWarning, match="was trained on base"):
        merge(tiny.save(tiny.llama(seed=5), "stranger"), [plain], "out")
