"""Configs, tokenizers and modules are copied or patched, and the right one's value is used."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from lightning_merge import InputWarning, UserError, export, finetune, load, merge
from tests import tiny
from tests.families.building import build
from tests.merging.test_lora import adapter

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
EXTRAS = {
    "tokenizer.model": "pieces",
    "special_tokens_map.json": '{"unk_token":"[UNK]"}',
    "preprocessor_config.json": '{"size":  7}',
    "processor_config.json": '{"patch_size":  4}',
    "chat_template.json": '{"chat_template":  "x"}',
    "generation_config.json": '{"eos_token_id":  [3, 4]}',
}


def older_llama(folder, seed=None):
    """As transformers 4 saved it."""
    model = tiny.llama(rope_parameters={"rope_type": "default", "rope_theta": 500_000.0})
    tiny.save(model if seed is None else tiny.nudge(model, seed), folder)
    config = tiny.read_json(f"{folder}/config.json")
    del config["rope_parameters"], config["dtype"]
    older = {"rope_theta": 500_000.0, "rope_scaling": None, "torch_dtype": "float32", "transformers_version": "4.45.0"}
    Path(folder, "config.json").write_text(json.dumps(config | older))
    tiny.edit_json(f"{folder}/tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    for name, text in (EXTRAS | {"customers.json": "{}", "notes.txt": "private"}).items():
        Path(folder, name).write_text(text)
    return folder


@pytest.mark.parametrize("is_lora", [False, True])
def test_every_side_file_survives_as_it_was(is_lora):
    base = older_llama("base")
    expert = adapter(base, "expert", 1, task_type="CAUSAL_LM") if is_lora else older_llama("expert", 1)
    merge(base, [expert], "merged", dtype="bfloat16")
    export("merged", "exported")
    for folder in ("merged", "exported"):
        assert tiny.read_json(f"{folder}/config.json") == tiny.read_json("base/config.json") | {
            "torch_dtype": "bfloat16"
        }
        for name in (*EXTRAS, "tokenizer.json", "tokenizer_config.json"):
            assert Path(folder, name).read_bytes() == Path(base, name).read_bytes(), name
        assert not [
            *Path(folder).rglob("customers.json"),
            *Path(folder).rglob("notes.txt"),
            *Path(folder).rglob("adapter*"),
        ]


def test_a_fine_tuned_expert_keeps_its_bases_files_and_says_its_length_limit():
    tiny.write_csv("t.csv", ["text", "y"], [(f"{a} {b}", len(a) % 2) for a in tiny.WORDS for b in tiny.WORDS])
    options = {"train": "t.csv", "inputs": ["text"], "labels": ["y"], "trainer": {"max_steps": 1}}
    finetune("t", older_llama("base"), "expert", max_length=48, **options)
    merge("base", ["expert"], "merged")
    export("merged", "exported")
    assert not Path("merged/heads/t/tokenizer.json").exists()
    for folder in ("expert", "exported"):
        config = tiny.read_json(f"{folder}/config.json")
        assert config["rope_theta"] == 500_000 and "rope_parameters" not in config
        assert tiny.read_json(f"{folder}/tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
        assert len(AutoTokenizer.from_pretrained(folder)("good " * 99, truncation=True)["input_ids"]) == 48


def test_the_merged_folder_stops_as_its_one_expert_does():
    base = tiny.save(tiny.llama(eos_token_id=2), "base")
    merge(base, [tiny.save(tiny.nudge(tiny.llama(eos_token_id=3), 1), "expert")], "out")
    merged = tiny.load_cleanly("out", "CausalLM")
    assert merged.config.eos_token_id == merged.generation_config.eos_token_id == 3


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gpt2", "layer_norm_epsilon", 0.1),
        ("gemma2", "hidden_activation", "relu"),
        ("mixtral", "num_experts_per_tok", 1),
    ],
)
def test_another_setting_gets_a_warning_that_says_whose_value_is_used(family, key, value):
    base, plain, other = (tiny.save(tiny.nudge(build(family), seed), f"m{seed}") for seed in range(3))
    tiny.edit_json(f"{plain}/config.json", use_cache=False, attention_dropout=0.3, unsloth_version="1")
    tiny.edit_json(f"{other}/config.json", **{key: value})
    with pytest.warns(InputWarning, match=f"{key} is {value} in expert 'm2'.*has the experts' value"):
        merge(base, [other], "alone")
    with pytest.warns(InputWarning, match=f"{key} is {value} in expert 'm2'.*has the base's value"):
        merge(base, [plain, other], "both")
    found = [tiny.read_json(f"{folder}/config.json")[key] for folder in ("alone", "both", "both/heads/m2")]
    assert found == [value, tiny.read_json(f"{base}/config.json")[key], value]


def sentence_model(folder, backbone, seed, pooling="cls"):
    library = pytest.importorskip("sentence_transformers")
    modules = library.sentence_transformer.modules
    torch.manual_seed(0)
    parts = [modules.Transformer(backbone), modules.Pooling(16, pooling), modules.Dense(16, 8), modules.Normalize()]
    model = library.SentenceTransformer(
        modules=parts, prompts={"query": "the cat "}, default_prompt_name="query", device="cpu"
    )
    (tiny.nudge(model, seed) if seed else model).save(folder, create_model_card=False)
    return folder


def embeddings(folder):
    library = pytest.importorskip("sentence_transformers")
    return library.SentenceTransformer(str(folder), device="cpu").encode(
        ["good film", "bad dog"], convert_to_tensor=True
    )


def test_sentence_transformers_keep_their_modules(bert):
    base, first, second = (sentence_model(f"m{seed}", bert["base"], seed) for seed in range(3))
    merge(base, [first], "alone")
    torch.testing.assert_close(embeddings("alone"), embeddings(first))
    merge(base, [first, second], "both", "average")
    mean = shutil.copytree(first, "mean")
    for part in ("", "2_Dense"):
        theirs = tiny.weights(Path(second, part))
        tiny.rewrite(
            Path(mean, part), lambda state, theirs=theirs: {key: (state[key] + theirs[key]) / 2 for key in state}
        )
    torch.testing.assert_close(embeddings("both"), embeddings(mean))
    export("both", "second", "m2")
    tiny.assert_same_weights("second/2_Dense", f"{second}/2_Dense")
    assert embeddings("second").shape == (2, 8)


def test_sentence_transformers_that_pool_differently_warn(bert):
    experts = [sentence_model("a", bert["base"], 1), sentence_model("b", bert["base"], 2, "mean")]
    with pytest.warns(InputWarning, match=r"differ in sentence-transformers' 1_Pooling/config\.json"):
        merge(bert["base"], experts, "out")
    export("out", "exported", "b")
    assert Path("exported/1_Pooling/config.json").read_bytes() == Path("b/1_Pooling/config.json").read_bytes()


def test_modules_outside_the_model_are_refused(bert):
    expert = shutil.copytree(bert["experts"]["one"], "expert")
    Path(expert, "modules.json").write_text('[{"path": "../secrets"}]')
    with pytest.raises(UserError, match="not a subfolder"):
        merge(bert["base"], [expert], "out")


REMOTE_CODE = """
import torch, transformers

class MineConfig(transformers.PreTrainedConfig):
    model_type = "mine"

class MineModel(transformers.PreTrainedModel):
    config_class, base_model_prefix = MineConfig, "model"

    def __init__(self, config):
        super().__init__(config)
        self.embed, self.layer = torch.nn.Embedding(21, 4), torch.nn.Linear(4, 4)
        self.post_init()

class MineForCausalLM(transformers.PreTrainedModel):
    config_class, base_model_prefix = MineConfig, "model"

    def __init__(self, config):
        super().__init__(config)
        self.model, self.lm_head = MineModel(config), torch.nn.Linear(4, 21, bias=False)
        self.post_init()

    def get_input_embeddings(self):
        return self.model.embed

    def get_output_embeddings(self):
        return self.lm_head

    def forward(self, input_ids):
        return self.lm_head(self.model.layer(self.model.embed(input_ids)))
"""


@pytest.mark.parametrize("classes", [("Config", "ModelForCausalLM"), ("Config", "Model", "ModelForCausalLM")])
def test_a_language_model_with_its_own_code(classes):
    from safetensors.torch import save_file

    auto_map = {f"Auto{each}": f"mine.Mine{each.replace('ModelFor', 'For')}" for each in classes}
    shapes = {
        "model.embed.weight": (21, 4),
        "model.layer.weight": (4, 4),
        "model.layer.bias": (4,),
        "lm_head.weight": (21, 4),
    }
    for name, value in (("base", 1.0), ("a", 1.1), ("b", 1.2)):
        tiny.tokenizer().save_pretrained(name)
        Path(name, "mine.py").write_text(REMOTE_CODE)
        Path(name, "config.json").write_text(
            json.dumps({"model_type": "mine", "architectures": ["MineForCausalLM"], "auto_map": auto_map})
        )
        save_file({key: torch.full(shape, value) for key, shape in shapes.items()}, f"{name}/model.safetensors")
    trust = {"trust_remote_code": True}
    merge("base", ["a", "b"], "out", "average", **trust)
    export("out", "exported", "a", **trust)
    models = [tiny.load_cleanly(folder, "CausalLM", **trust) for folder in ("out", "exported")]
    for model in (*models, load("out", **trust)["b"]):
        torch.testing.assert_close(model.lm_head.weight, torch.full((21, 4), 1.15))
