"""The models that recipes.yaml names, whose weights depend on no library's version, and a sketch of a merged model."""

import json
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers
import yaml
from safetensors.torch import save_file

from tests import tiny

HERE = Path(__file__).parent
RECIPES = yaml.safe_load((HERE / "recipes.yaml").read_text())
RANDOM = ("dare_linear", "dare_ties", "della", "della_linear")
TEMPLATE = "{% for m in messages %}{{ m.role[0] }} {{ m.content }} <end> {% endfor %}{% if add_generation_prompt %}a {% endif %}"


def noise(key, shape):
    return torch.from_numpy(np.random.RandomState(zlib.crc32(key.encode())).standard_normal(tuple(shape))).float()


def write_models(root, hidden_size=32, intermediate_size=64):
    sizes = {"base": 0, "a": 0.02, "b": 0.03, "c": 0.015, "slight": 4e-4, "slighter": 2e-4, "chat": 0.02, "tools": 0.02}
    added = {"chat": ["<start>", "<end>"], "tools": ["<end>", "<call>"]}
    for name, size in sizes.items():
        tokenizer = tiny.tokenizer()
        tokenizer.add_tokens(added.get(name, []), special_tokens=True)
        tokenizer.chat_template = TEMPLATE if name == "chat" else None
        model = tiny.llama(
            num_hidden_layers=4, hidden_size=hidden_size, intermediate_size=intermediate_size, vocab_size=len(tokenizer)
        )
        for key, value in model.state_dict().items():
            value.copy_(
                0.2 * noise(key, value.shape)
                + size * (noise(name + key, value.shape) + 0.6 * noise("all" + key, value.shape))
            )
        model.save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)
    (root / "adapter").mkdir()
    shapes = {"A": (2, hidden_size), "B": (hidden_size, 2)}
    keys = {
        f"base_model.model.model.layers.{n}.self_attn.q_proj.lora_{side}.weight": shapes[side]
        for n in range(4)
        for side in "AB"
    }
    save_file({key: 0.1 * noise(key, shape) for key, shape in keys.items()}, root / "adapter/adapter_model.safetensors")
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}
    (root / "adapter/adapter_config.json").write_text(json.dumps(config))


def by_token(folder):
    """A model's weights, with the rows of its embeddings in the order of their tokens' text, and then any padding."""
    weights, vocabulary = tiny.weights(folder), transformers.AutoTokenizer.from_pretrained(folder).get_vocab()
    for key in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[key][: len(vocabulary)] = weights[key][[vocabulary[token] for token in sorted(vocabulary)]]
    return weights


def sketch(name, folder):
    """A random projection of each tensor. For a random method, its update's statistics, by the size of expert a's entry."""
    weights = by_token(folder)
    if name not in RANDOM:
        return [
            round(float((value.double() * noise("sketch" + key, value.shape)).sum()), 6)
            for key, value in sorted(weights.items())
        ]
    base, own = by_token("base"), by_token("a")
    update, change = (torch.cat([(each[key] - base[key]).flatten() for key in sorted(base)]) for each in (weights, own))
    parts = change.abs().argsort().chunk(2)
    return [
        round(float(each), 6)
        for part in parts
        for each in ((update[part].abs() < 1e-7).float().mean(), 20 * update[part].std())
    ]
