import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers

from lightning_merge import UserError, export, load, merge
from lightning_merge.cli import main
from tests import tiny
from tests.heads.conftest import HEADS, save_experts, texts

pytestmark = pytest.mark.filterwarnings("ignore:.*far from the base")

SIZES = {
    **tiny.SIZES,
    "intermediate_size": 40,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "max_position_embeddings": 80,
}
FAMILIES = {
    "roberta": {"num_hidden_layers": 1},
    "deberta-v2": {
        "num_hidden_layers": 1,
        "relative_attention": True,
        "position_buckets": 8,
        "pos_att_type": ["p2c", "c2p"],
        "pooler_hidden_size": 16,
    },
    "modernbert": {"local_attention": 8, "bos_token_id": 2, "eos_token_id": 3, "cls_token_id": 2, "sep_token_id": 3},
    "llama": {"num_hidden_layers": 1, "num_key_value_heads": 1},
}


def assert_agrees_with_transformers(folder, merged, heads):
    session, tokenizer = (
        onnxruntime.InferenceSession(f"{folder}/model.onnx"),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    assert [each.name for each in session.get_outputs()] == list(heads)
    for count, longest in ((1, 3), (5, 29)):
        batch = tokenizer(texts(count, 7, longest), padding=True, return_tensors="pt")
        found = dict(zip(heads, session.run(None, {name: value.numpy() for name, value in batch.items()}), strict=True))
        for task, (head, *_) in heads.items():
            output = tiny.load_cleanly(export(merged, task, task, overwrite=True), head).requires_grad_(False)(**batch)
            mask = batch["attention_mask"].bool()
            if head == "QuestionAnswering":
                wanted = torch.stack([output.start_logits, output.end_logits], dim=2)
            else:
                wanted = output.logits if head else (output[0] * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
            real = mask.numpy() if wanted.ndim == 3 else ...
            np.testing.assert_allclose(found[task][real], wanted.numpy()[real], atol=1e-4)


def test_one_graph_serves_every_kind_and_int8_is_scored(model, files):
    export(model, "onnx", format="onnx", int8=True, files={name: files[name] for name in ("mood", "ner")})
    assert_agrees_with_transformers("onnx", model, HEADS)
    assert sum(node.op_type == "Softmax" for node in onnx.load("onnx/model.onnx").graph.node) == 2  # one for each layer
    assert str(tiny.ROOT).encode() not in Path("onnx/model.onnx").read_bytes()
    record = tiny.read_json("onnx/tasks.json")
    assert record["tasks"]["mood"] == {"kind": "classes", "labels": ["sad", "calm", "glad"], "max_length": 32}
    rows = [json.loads(line) for line in Path(files["mood"]).read_text().splitlines()]
    batch = dict(tiny.tokenizer()([row["text"] for row in rows], padding=True, return_tensors="np"))
    for key, file, slack in (
        ("float32", "model.onnx", 1e-4),
        ("int8", "model.int8.onnx", 7),
    ):  # int8's scales follow the batch
        answers = onnxruntime.InferenceSession(f"onnx/{file}").run(["mood"], batch)[0].argmax(1)
        right = [HEADS["mood"][1][answer] == row["label"] for answer, row in zip(answers, rows, strict=True)]
        assert record["int8"]["mood"][key] == pytest.approx(100 * np.mean(right), abs=slack)
    assert record["int8"]["ner"]["agreement"] < 100


@pytest.mark.parametrize("family", FAMILIES)
def test_other_families(family, tmp_path):
    base = tiny.save(tiny.build(family, **SIZES | FAMILIES[family]), "base")
    heads = {name: HEADS[name] for name in ("mood", "ner")}
    experts = save_experts(base, tmp_path / "experts", heads=heads)
    for folder in (base, *experts.values()):
        tiny.edit_json(f"{folder}/tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])
    export(merge(base, experts, "merged", "average"), "onnx", format="onnx")
    assert_agrees_with_transformers("onnx", "merged", heads)


def test_a_graph_that_differs_from_pytorch_is_not_written(foreign, monkeypatch):
    monkeypatch.setattr(
        "lightning_merge.deployment.graph.served_output", lambda model, *given: model.logits(*given) + 0.01
    )
    with pytest.raises(UserError, match=r"differs from PyTorch by .* for 'stars'"):
        export(foreign["experts"]["stars"], "onnx", format="onnx")
    assert not Path("onnx").exists()


def test_what_cannot_be_one_graph_is_refused(foreign, model, monkeypatch):
    two = {name: shutil.copytree(foreign["experts"][name], name) for name in ("mood", "stars")}
    with pytest.raises(UserError, match="other weights for each task"):
        export(merge(foreign["base"], two, "emr", "emr"), "onnx", format="onnx")
    tiny.edit_json("stars/tokenizer_config.json", do_lower_case=False)
    with pytest.raises(UserError, match="tokenize differently"):
        export(merge(foreign["base"], two, "cased"), "onnx", format="onnx")
    with pytest.raises(UserError, match="Give labelled rows"):
        export(model, "onnx", format="onnx", int8=True)
    monkeypatch.setattr("lightning_merge.extras.find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install 'lightning-merge\[onnx\]'"):
        export(model, "onnx", format="onnx")


@pytest.mark.filterwarnings("ignore:.*too near zero")
def test_the_readme_takes_plain_experts_to_a_served_model(foreign, files):
    readme = (tiny.ROOT / "README.md").read_text().partition("## From your experts to one served model")[2]
    commands = re.search(r"```bash\n(.*?)```", readme, re.DOTALL)[1].replace("\\\n", "")
    stand_ins = {
        "google-bert/bert-base-cased": foreign["base"],
        "dslim/bert-base-NER": foreign["experts"]["ner"],
        "--fail_under 95": "",
    }
    stand_ins |= {"runs/mood": foreign["experts"]["mood"], "runs/topic": foreign["experts"]["topics"]}
    stand_ins |= {
        "mood.csv": files["mood"],
        "topic.xlsx": files["topics"],
        "entities.jsonl": files["ner"],
        "new.csv": files["mood"],
    }
    for real, stand_in in stand_ins.items():
        assert real in commands
        commands = commands.replace(real, stand_in)
    for command in commands.splitlines():
        main(command.partition("#")[0].split()[1:])
    serving = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    assert len([line for line in serving.splitlines() if line]) <= 10
    printed = tiny.run(
        "-c", "import sys; sys.modules.update(torch=None, lightning_merge=None)\n" + serving, command=[sys.executable]
    ).stdout
    text = re.search(r'texts = \["(.*?)"', serving)[1]
    assert f"mood {load('merged').predict('mood', [text])[0]}" in printed
