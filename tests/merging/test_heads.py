"""Heads, ties and architectures: what comes out loads in plain transformers and computes the right thing."""

import shutil
from pathlib import Path

import pytest
import torch

from lightning_merge import InputWarning, UserError, export, load, merge
from tests import tiny

IDENTITY = {"name": "task_arithmetic", "scale": 1.0}
SMALL = {**tiny.SIZES, "intermediate_size": 24}
FAMILIES = {
    "roberta": ("MaskedLM", SMALL),
    "distilbert": ("MaskedLM", {"vocab_size": 21, "dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 24}),
    "albert": ("MaskedLM", {**SMALL, "embedding_size": 8}),
    "deberta-v2": ("", {**SMALL, "pooler_hidden_size": 16}),
    "gpt2": ("CausalLM", {"vocab_size": 21, "n_embd": 16, "n_layer": 1, "n_head": 2, "pad_token_id": 0}),
    "gpt_neox": ("CausalLM", {**SMALL, "pad_token_id": 0}),
    "llama": ("CausalLM", {**SMALL, "pad_token_id": 0}),
    "mixtral": ("CausalLM", {**SMALL, "num_key_value_heads": 1, "num_local_experts": 2, "pad_token_id": 0}),
    "t5": (
        "Seq2SeqLM",
        {
            "vocab_size": 21,
            "d_model": 16,
            "d_kv": 8,
            "d_ff": 24,
            "num_layers": 1,
            "eos_token_id": 3,
            "decoder_start_token_id": 0,
        },
    ),
    "bart": (
        "Seq2SeqLM",
        {
            "vocab_size": 21,
            "d_model": 16,
            "encoder_layers": 1,
            "decoder_layers": 1,
            "encoder_ffn_dim": 8,
            "decoder_ffn_dim": 8,
        },
    ),
    "vit": (
        "",
        {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4},
    ),
    "resnet": ("", {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}),
}


def output(model):
    if model.main_input_name == "pixel_values":
        return model(torch.linspace(-1, 1, 192).view(1, 3, 8, 8))[0]
    return model(tiny.IDS, **({"decoder_input_ids": tiny.IDS} if model.config.is_encoder_decoder else {}))[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_any_architecture_gives_one_expert_back(family):
    head, sizes = FAMILIES[family]
    base = tiny.save(tiny.build(family, head, **sizes), "base")
    same, other = (
        tiny.expert(base, head, 1),
        tiny.expert(base, "ImageClassification" if family in ("vit", "resnet") else "SequenceClassification", 2),
    )
    merge(base, [tiny.save(same, "same")], "shared", IDENTITY)
    torch.testing.assert_close(output(tiny.load_cleanly("shared", head)), output(same))
    merge(base, [tiny.save(other, "other")], "separate", "wudi_direct", others="sum")
    assert tiny.read_json("separate/merge.json")["diagnostics"]["interference"] or family == "resnet"
    export("separate", "exported")
    exported, report = type(other).from_pretrained("exported", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(output(exported), output(other))
    torch.testing.assert_close(output(load("separate")["other"]), output(other))


def test_every_head_is_kept_and_served_from_one_backbone(bert):
    labels = {0: "no", 1: "maybe", 2: "yes"}
    experts = {
        "one": shutil.copytree(bert["experts"]["one"], "one"),
        "two": shutil.copytree(bert["experts"]["two"], "two"),
        "nli": tiny.save(tiny.expert(bert["base"], "SequenceClassification", 5, id2label=labels), "nli"),
        "qa": tiny.save(tiny.expert(bert["base"], "QuestionAnswering", 6), "qa"),
        "mlm": tiny.save(tiny.expert(bert["base"], "MaskedLM", 7), "mlm"),
    }
    heads = {"qa": "QuestionAnswering", "mlm": "MaskedLM"}
    originals = {
        task: tiny.load_cleanly(path, heads.get(task, "SequenceClassification")) for task, path in experts.items()
    }
    merge(bert["base"], experts, "out")
    for path in experts.values():
        shutil.rmtree(path)
    Path("out").rename("moved")
    backbone, served = tiny.load_cleanly("moved"), load("moved")
    for task, original in originals.items():
        export("moved", f"{task}-export", task)
        exported = tiny.load_cleanly(f"{task}-export", heads.get(task, "SequenceClassification"))
        original.bert.encoder, original.bert.embeddings = backbone.encoder, backbone.embeddings
        original.tie_weights()
        torch.testing.assert_close(output(exported), output(original))
        torch.testing.assert_close(served(task, tiny.IDS)[0], output(original))
    assert served["nli"].config.id2label == labels == tiny.auto("").from_pretrained("nli-export").config.id2label
    served.double()
    assert len({served[task].bert.get_parameter(tiny.QUERY).data_ptr() for task in served.tasks}) == 1
    assert served.tokenizer("qa")("good film")["input_ids"] == [2, 5, 9, 3]
    with pytest.raises(UserError, match="Did you mean 'nli'"):
        export("moved", "nothing", "nlu")
    with pytest.raises(UserError, match="Choose one with --task"):
        export("moved", "nothing")


def test_a_pooler_that_the_base_lacks_belongs_to_each_head():
    base = tiny.save(tiny.bert("MaskedLM"), "base")
    experts = [tiny.save(tiny.expert(base, "SequenceClassification", seed), f"e{seed}") for seed in (1, 2)]
    merge(base, experts, "out")
    assert not any("pooler" in key for key in tiny.weights("out"))
    for task in experts:
        assert torch.equal(load("out")[task].bert.pooler.dense.weight, tiny.weights(task)["bert.pooler.dense.weight"])


@pytest.mark.parametrize(("labels", "shared"), [({}, False), ({"id2label": {0: "ham", 1: "spam"}}, True)])
def test_classifiers_are_merged_only_if_their_labels_are_named_alike(labels, shared):
    base = tiny.save(tiny.bert("SequenceClassification", **labels), "base")
    experts = [tiny.save(tiny.expert(base, "SequenceClassification", seed), f"e{seed}") for seed in (1, 2)]
    merge(base, experts, "out", "average")
    first, second = (tiny.weights(expert)["classifier.weight"] for expert in experts)
    torch.testing.assert_close(load("out")["e1"].classifier.weight, (first + second) / 2 if shared else first)


@pytest.mark.parametrize("ties", [(True, True, True), (False, False, False), (True, True, False), (False, True, True)])
def test_the_output_is_tied_only_if_every_input_is(ties):
    models = []
    for seed, tied in enumerate(ties):
        model = tiny.llama(tie_word_embeddings=tied)
        model.load_state_dict(tiny.llama(tie_word_embeddings=True).state_dict())
        models.append(tiny.nudge(model, seed))
    base, *experts = (tiny.save(model, f"m{index}") for index, model in enumerate(models))
    merge(base, experts, "out", "average")
    export("out", "exported", "m1")
    for merged in (tiny.load_cleanly("out", "CausalLM"), tiny.load_cleanly("exported", "CausalLM"), load("out")["m1"]):
        assert (merged.lm_head.weight is merged.model.embed_tokens.weight) == all(ties)
        torch.testing.assert_close(merged.lm_head.weight, (models[1].lm_head.weight + models[2].lm_head.weight) / 2)


def test_a_stored_head_that_differs_is_untied_whatever_the_config_says():
    base = tiny.save(tiny.llama(tie_word_embeddings=True), "base")
    expert = tiny.save(tiny.expert(base, "CausalLM", 1), "expert")
    tiny.rewrite(expert, lambda state: {**state, "lm_head.weight": torch.ones(21, 16)})
    merge(base, [expert], "out", "average")
    torch.testing.assert_close(tiny.load_cleanly("out", "CausalLM").lm_head.weight, torch.ones(21, 16))


def test_weights_that_the_class_does_not_use_are_reported(bert):
    expert = tiny.save(tiny.expert(bert["base"], "", 1), "custom")
    tiny.rewrite(expert, lambda state: {**state, "my_head.weight": torch.ones(2, 16)})
    with pytest.warns(InputWarning, match=r"my_head\.weight"):
        merge(bert["base"], [expert], "out")


def test_chat_template_and_generation_config_carry_over():
    base = tiny.save(tiny.llama(), "base")
    model = tiny.expert(base, "CausalLM", 1)
    model.generation_config.update(max_new_tokens=3, repetition_penalty=1.5)
    tiny.save(model, "chat")
    Path("chat/chat_template.jinja").write_text("the {{ messages[0].content }}")
    merge(base, ["chat", tiny.save(tiny.expert(base, "CausalLM", 2), "plain")], "out")
    served = load("out")
    assert (
        served.tokenizer("chat").apply_chat_template([{"role": "user", "content": "cat"}], tokenize=False) == "the cat"
    )
    assert Path("out/chat_template.jinja").exists()
    assert served.tokenizer("plain").chat_template is None
    for merged in (tiny.load_cleanly("out", "CausalLM"), served["chat"]):
        assert merged.generation_config.repetition_penalty == 1.5
        assert merged.generate(tiny.IDS[:1], eos_token_id=None).shape == (1, 8)


@pytest.mark.parametrize("method", ["two_sided", "emr"])
def test_own_poolers_stay_with_their_heads(bert, method, capsys):
    merge(**bert, out="own", method=method, own_poolers=True)
    assert "--own_poolers" not in capsys.readouterr().err
    merge(**bert, out="shared", method=method)
    assert "--own_poolers" in capsys.readouterr().err
    for task, expert in bert["experts"].items():
        own, shared = (export(model, f"{model}-{task}", task) for model in ("own", "shared"))
        poolers = {key: value for key, value in tiny.weights(expert).items() if "pooler" in key}
        assert len(poolers) == 2 and all(torch.equal(tiny.weights(own)[key], value) for key, value in poolers.items())
        if method != "emr":  # whose scales depend on every merged tensor
            torch.testing.assert_close(tiny.weights(own), tiny.weights(shared) | poolers, rtol=0, atol=0)
        served = load("own")(task, tiny.IDS).logits
        torch.testing.assert_close(served, tiny.load_cleanly(own, "SequenceClassification")(tiny.IDS).logits)


@pytest.mark.parametrize("own_poolers", [False, True])
def test_a_stored_pooler_that_no_class_uses(own_poolers, capsys):
    """RoBERTa's own checkpoints are like this."""
    base = tiny.save(tiny.build("roberta", "MaskedLM", **FAMILIES["roberta"][1]), "base")
    experts = [tiny.save(tiny.expert(base, "SequenceClassification", seed), f"expert{seed}") for seed in (1, 2)]
    pooler = {"roberta.pooler.dense.weight": torch.eye(16), "roberta.pooler.dense.bias": torch.zeros(16)}
    tiny.rewrite(base, lambda weights: weights | pooler)
    merge(base, experts, "out", own_poolers=own_poolers)
    assert "--own_poolers" not in capsys.readouterr().err
    assert torch.equal(tiny.weights("out")["pooler.dense.weight"], torch.eye(16))
