import shutil
from pathlib import Path

import pytest
import torch
import transformers
import yaml

from lightning_merge import InputWarning, UserError, merge
from lightning_merge.cli import main
from tests import tiny
from tests.recipes.models import HERE, RANDOM, RECIPES, TEMPLATE, sketch, write_models

MERGEKIT = tiny.read_json(HERE / "mergekit.json")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("recipe_models")
    write_models(root)
    return root


@pytest.fixture(autouse=True)
def beside_the_models(models, in_scratch_folder):
    for folder in models.iterdir():
        Path(folder.name).symlink_to(folder)


@pytest.mark.filterwarnings("ignore:.*far from the base")  # where layers of other depths are mixed
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_gives_mergekits_weights_in_a_plain_folder(name, monkeypatch):
    if list(RECIPES).index(name) % 2:  # every other one streams in blocks of a few rows
        monkeypatch.setattr("lightning_merge.merging.schedule.BLOCK_VALUES", 300)
    Path("recipe.yml").write_text(yaml.safe_dump(RECIPES[name]))
    main(["merge", "--config", "recipe.yml", "--out", "out"])
    assert sketch(name, "out") == pytest.approx(MERGEKIT[name], abs=0.015 if name in RANDOM else 2e-5)
    assert tiny.load_cleanly("out", "CausalLM")(tiny.IDS).logits.isfinite().all()
    assert yaml.safe_load(Path("out/mergekit_config.yml").read_text()) == RECIPES[name]


def test_streaming_does_not_change_a_result(monkeypatch):
    for name in ("nuslerp_of_task_vectors_by_row", "della"):
        merge(recipe=RECIPES[name], out="whole", overwrite=True)
        with monkeypatch.context() as patch:
            patch.setattr("lightning_merge.merging.schedule.BLOCK_VALUES", 200)
            tiny.assert_same_weights("whole", merge(recipe=RECIPES[name], out="blocks", overwrite=True), atol=1e-6)


def test_tokenizers_templates_and_dtypes():
    merge(recipe=RECIPES["union"] | {"dtype": "float32", "out_dtype": "bfloat16"}, out="union")
    tokenizer = transformers.AutoTokenizer.from_pretrained("union")
    assert tokenizer.chat_template == TEMPLATE and tokenizer.tokenize("<start> <call>") == ["<start>", "<call>"]
    assert {value.dtype for value in tiny.weights("union").values()} == {torch.bfloat16}
    tokenizer = transformers.AutoTokenizer.from_pretrained(merge(recipe=RECIPES["base_tokenizer"], out="chatml"))
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": "hi"}], tokenize=False, add_generation_prompt=True
    )
    assert text == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"


def test_a_chat_model_as_the_base_keeps_its_template_and_its_end_token():
    shutil.copytree("a", "talker")
    Path("talker/chat_template.jinja").write_text(TEMPLATE)
    tiny.edit_json("talker/generation_config.json", eos_token_id=7)
    merge(
        recipe={"models": [{"model": "b"}], "base_model": "talker", "merge_method": "slerp", "parameters": {"t": 0.5}},
        out="out",
    )
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == TEMPLATE
    assert tiny.read_json("out/generation_config.json")["eos_token_id"] == 7


def test_one_changed_line_runs_our_method():
    with pytest.warns(InputWarning, match="two_sided has no use for the recipe's density"):
        merge(recipe=RECIPES["dare_ties"] | {"merge_method": "two_sided", "parameters": {"ridge": 0.5}}, out="out")
    merge("base", ["a", "b"], "expected", {"name": "two_sided", "ridge": 0.5, "weights": [0.6, 0.5]})
    tiny.assert_same_weights("out", "expected")


def test_stacked_layers_keep_their_own_types():
    config = {
        "num_hidden_layers": 3,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
        "use_sliding_window": True,
    }
    tiny.save(
        tiny.build(
            "qwen2",
            "CausalLM",
            **tiny.SIZES | config,
            intermediate_size=8,
            num_key_value_heads=1,
            tie_word_embeddings=True,
        ),
        "qwen",
    )
    slices = [{"sources": [{"model": "qwen", "layer_range": layers}]} for layers in ([0, 2], [1, 3])]
    model = tiny.load_cleanly(merge(recipe={"slices": slices, "merge_method": "passthrough"}, out="out"), "CausalLM")
    assert [each[0] for each in model.config.layer_types] == list("fssf") and model.config.tie_word_embeddings
    assert torch.equal(
        model.model.layers[3].mlp.up_proj.weight, tiny.weights("qwen")["model.layers.2.mlp.up_proj.weight"]
    )


def one_slice(*ranges):
    return {
        "models": None,
        "slices": [
            {"sources": [{"model": name, "layer_range": own} for name, own in zip(("base", "a"), ranges, strict=True)]}
        ],
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base_modle": "base"}, "key in the recipe: 'base_modle'. Did you mean 'base_model'"),
        ({"modules": {}}, "unsupported key in the recipe: 'modules'"),
        ({"models": [{"model": "a", "weight": 1}]}, "under models.0: 'weight'"),
        ({"merge_method": "karcher"}, "unsupported merge_method: 'karcher'"),
        ({"parameters": {"wieght": 1}}, "Did you mean 'weight'"),
        (
            {"parameters": {"weight": [{"filter": "mlp", "value": 1}]}},
            "gives no 'weight' for model.embed_tokens.weight of a",
        ),
        ({"parameters": {"weight": [{"filtre": "mlp", "value": 1}]}}, "'filtre'"),
        ({"parameters": {"weight": "half"}}, "'weight' must be a number"),
        ({"parameters": {"weight": 1, "density": [0.5, 1.5]}}, "density must be from 0 to 1"),
        ({"base_model": None}, "needs the recipe's 'base_model'"),
        ({"dtype": "int4"}, "In the recipe, dtype"),
        ({"chat_template": "vicuna"}, "unsupported chat_template"),
        ({"merge_method": "slerp", "parameters": {"t": 0.5}}, "one other model, not 2"),
        (one_slice([0, 4], [2, 6]), r"layer_range \[2, 6\] does not fit .*a, whose layers are \[0, 4\]"),
        (one_slice([0, 4], [0, 3]), "have 3 and 4 layers"),
        ({"models": [{"model": "a"}, {"model": "narrow"}]}, "has shape"),
        ({"models": [{"model": "chat"}, {"model": "tools"}]}, "Token id 2[12] is"),
    ],
)
def test_a_bad_recipe_is_refused_before_any_weights_are_read(change, message, monkeypatch):
    tiny.save(tiny.llama(), "narrow")
    recipe = {
        "models": [{"model": "a"}, {"model": "b"}],
        "base_model": "base",
        "merge_method": "ties",
        "parameters": {"weight": 1},
    }
    monkeypatch.delattr("lightning_merge.checkpoints.tensor_files.Weights.read")
    with pytest.raises(UserError, match=message):
        merge(recipe=recipe | change, out="out")
