"""Tiny random models, and ways to look at saved ones."""

import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from pytorch_lightning import Callback
from safetensors.torch import load_file, save_file
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "lightning_merge"]
WORDS = [
    "good",
    "bad",
    "great",
    "awful",
    "film",
    "book",
    "the",
    "a",
    "is",
    "was",
    "very",
    "not",
    "cat",
    "dog",
    "n",
    "/",
]
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
SIZES = {"vocab_size": len(TOKENS), "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
QUERY = "encoder.layer.0.attention.self.query.weight"
IDS = torch.tensor([[2, 7, 9, 11, 3], [2, 5, 6, 8, 3]])


def tokenizer(extra=()):
    return transformers.BertTokenizer(vocab={token: index for index, token in enumerate([*TOKENS, *extra])})


def build(family, head="", seed=0, **settings):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **settings)
    return auto(head).from_config(config).eval()


def auto(head):
    return getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")


def bert(head="", seed=0, **settings):
    return build("bert", head, seed, **{**SIZES, "intermediate_size": 40, "max_position_embeddings": 32, **settings})


def llama(head="CausalLM", seed=0, **settings):
    return build("llama", head, seed, **{**SIZES, "intermediate_size": 40, "num_key_value_heads": 1, **settings})


def nudge(model, seed, size=1e-3):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += size * torch.randn(parameter.shape, generator=generator)
    return model


def expert(base, head, seed, **settings):
    torch.manual_seed(seed)
    return nudge(auto(head).from_pretrained(base, **{"dtype": torch.float32, **settings}), seed)


def save(model, folder, extra_tokens=(), **options):
    model.save_pretrained(folder, **options)
    tokenizer(extra_tokens).save_pretrained(folder)
    return str(folder)


def weights(folder):
    return {
        key: value for file in sorted(Path(folder).glob("model*.safetensors")) for key, value in load_file(file).items()
    }


def rewrite(folder, change):
    save_file(
        change({key: value.clone() for key, value in weights(folder).items()}), Path(folder) / "model.safetensors"
    )


def edit_json(path, **changes):
    Path(path).write_text(json.dumps({**read_json(path), **changes}))


def read_json(path):
    return json.loads(Path(path).read_text())


def assert_same_weights(first, second, atol=0.0):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=atol)


def load_cleanly(folder, head="", **options):
    model, report = auto(head).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def run(*arguments, status=0, command=COMMAND, env=None):
    result = subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, timeout=300, env={**os.environ, **(env or {})}
    )
    assert result.returncode == status, result.stderr
    return result


def doc_example(page, containing):
    """The one Python example on a page of the manual that holds this text."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    [example] = [block for block in blocks if containing in block]
    return example


def flags(inputs):
    return ["--base", inputs["base"], "--experts", *(f"{name}={path}" for name, path in inputs["experts"].items())]


def scalars(logs):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(logs)).Reload()
    return {tag: [event.value for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def write_csv(path, header, rows, **dialect):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("w", newline="", encoding="utf-8") as handle:
        csv.writer(handle, **dialect).writerows([header, *rows])
    return str(path)


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as handle:
        return list(csv.DictReader(handle))


class Interrupt(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *arguments):
        if trainer.global_step == self.step:
            raise InterruptedError


class PeakBytes(TorchDispatchMode):
    """The most bytes that the tensors made inside it held at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._alive = 0, {}

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor) and not result.is_meta:
            storage = result.untyped_storage()
            self._alive = {key: each for key, each in self._alive.items() if not each[0].expired()}
            self._alive[storage.data_ptr()] = StorageWeakRef(storage), storage.nbytes()
            self.peak = max(self.peak, sum(size for _, size in self._alive.values()))
        return result
