"""Adapters and partial fine-tunes, against what peft or transformers make of the same files."""

import copy
import os

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from lightning_merge import UserError, export, load, merge
from tests import tiny
from tests.families.building import build

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def trained(model, folder, save_embedding_layers=False, **settings):
    """Saves an adapter, and returns the full model."""
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(**{"r": 2, "lora_alpha": 3, "target_modules": ["q_proj"], **settings}))
    for parameter in model.parameters():
        parameter.data += 1e-2 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return model.merge_and_unload().eval()


def assert_merges_to(expected, expert="expert"):
    merge("base", [expert], "merged")
    export("merged", "exported")
    for model in (*map(type(expected).from_pretrained, ("merged", "exported")), load("merged")[expert]):
        torch.testing.assert_close(model.state_dict(), expected.state_dict())
        torch.testing.assert_close(model(tiny.IDS).logits, expected(tiny.IDS).logits)


@pytest.mark.parametrize(
    "settings",
    [
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens"], "save_embedding_layers": True},
        {"save_embedding_layers": True},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"], "save_embedding_layers": True},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=str,
)
def test_a_tied_base(settings):
    base = tiny.save(tiny.llama(tie_word_embeddings=True), "base")
    assert_merges_to(trained(tiny.load_cleanly(base, "CausalLM"), "expert", task_type="CAUSAL_LM", **settings))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"target_modules": ["embed_tokens"]}], ids=str
)
def test_an_adapter_after_resizing_the_embeddings(tied, settings):
    model = tiny.load_cleanly(tiny.save(tiny.llama(tie_word_embeddings=tied), "base"), "CausalLM")
    model.resize_token_embeddings(len(tiny.TOKENS) + 2, mean_resizing=False)
    model.lm_head.weight.data[-2:] = model.lm_head.weight[:-2].mean(0)
    expected = trained(model, "expert", save_embedding_layers=True, task_type="CAUSAL_LM", **settings)
    tiny.tokenizer(["x", "y"]).save_pretrained("expert")
    assert_merges_to(expected)


@pytest.mark.parametrize("family", ["qwen2_vl", "llava"])
def test_a_causal_lm_adapter_on_a_multimodal_base(family):
    model = build(family)
    model.save_pretrained("base")
    expected = trained(copy.deepcopy(model), "expert", task_type="CAUSAL_LM")
    merge("base", ["expert"], "merged")
    torch.testing.assert_close(type(model).from_pretrained("merged").state_dict(), expected.state_dict())


@pytest.mark.parametrize("family", ["gemma3", "llava"])
@pytest.mark.parametrize("is_lora", [False, True])
def test_a_text_only_fine_tune_of_a_multimodal_base(family, is_lora):
    whole = build(family)
    whole.save_pretrained("base")
    text = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(whole.config.text_config)).eval()
    text.model.load_state_dict(whole.model.language_model.state_dict())
    text.lm_head.load_state_dict(whole.lm_head.state_dict())
    if is_lora:
        text = trained(text, "expert", task_type="CAUSAL_LM")
    else:
        tiny.nudge(text, 1).save_pretrained("expert")
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    assert_merges_to(whole)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize("targets", [["experts.down_proj"], ["experts.gate_up_proj", "experts.down_proj"]])
def test_an_adapter_on_stacked_weights(family, targets):
    build(family).save_pretrained("base")
    expected = trained(build(family), "expert", target_parameters=targets)
    assert not torch.equal(
        *(next(v for k, v in m.state_dict().items() if k.endswith(targets[0])) for m in (expected, build(family)))
    )
    assert_merges_to(expected)


def test_a_float_adapter_beside_a_quantized_config():
    base = tiny.save(tiny.llama(), "base")
    expected = trained(tiny.load_cleanly(base, "CausalLM"), "expert", task_type="CAUSAL_LM")
    expected.config.save_pretrained("expert")
    tiny.edit_json("expert/config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    assert_merges_to(expected)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "module._orig_mod."])
def test_keys_under_a_wrappers_prefix(prefix):
    expected = tiny.expert(tiny.save(tiny.llama(), "base"), "CausalLM", 1)
    tiny.rewrite(tiny.save(expected, "expert"), lambda state: {prefix + key: value for key, value in state.items()})
    assert_merges_to(expected)


@pytest.mark.parametrize("option", ["kasa_config", "use_tomorrows_lora"])
def test_an_adapter_of_another_kind_is_refused_by_name(option):
    trained(tiny.load_cleanly(tiny.save(tiny.llama(), "base"), "CausalLM"), "expert")
    tiny.edit_json("expert/adapter_config.json", **{option: {"beta": 1}})
    with pytest.raises(UserError, match=f"uses {option}, which is not plain LoRA"):
        merge("base", ["expert"], "out")


def test_a_pickle_that_would_run_a_command_is_named_as_such(bert):
    class Command:
        def __reduce__(self):
            return os.getcwd, ()

    torch.save({"weight": Command()}, "model.pt")
    with pytest.raises(UserError, match="would run code to open"):
        merge(bert["base"], ["model.pt"], "out")


def test_an_adapter_on_convolutions():
    build("resnet").save_pretrained("base")
    expected = trained(build("resnet"), "expert", target_modules=["convolution"])
    export(merge("base", ["expert"], "merged"), "exported")
    torch.testing.assert_close(type(expected).from_pretrained("exported").state_dict(), expected.state_dict())
