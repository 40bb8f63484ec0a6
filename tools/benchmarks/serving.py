"""One merged model against five separate experts, in PyTorch and in ONNX. Needs GLUE."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from benchmarks.measure import command_cost
from lightning_merge import export, merge
from lightning_merge.reporting import format_bytes, print_table
from lightning_merge.tasks.catalog import BUILT_IN, data_root, load_splits
from tests.tiny import nudge

BASE, TASKS, TEXTS = "sentence-transformers/all-MiniLM-L6-v2", 5, 256

# Each program defines `work`, and is given the texts' file, the result's file and the models' folders.
_START = "import json, sys, time\ntexts, folders = json.load(open(sys.argv[1])), sys.argv[3:]\n"
_TIME = """
times = []
for _ in range(6):
    start = time.process_time(); work(); times.append(time.process_time() - start)
json.dump(min(times[1:]), open(sys.argv[2], "w"))
"""
_LOAD = "import lightning_merge, torch\ntorch.set_num_threads(1)\nmodels = [lightning_merge.load(each) for each in folders]\n"
_ONE = _LOAD + "work = lambda: models[0].predict('task0', texts)"
_ALL = _LOAD + "work = lambda: [model.predict_all(texts) for model in models]"
_ONNX = """
import numpy, onnxruntime, tokenizers
options = onnxruntime.SessionOptions(); options.intra_op_num_threads = 1
sessions = [onnxruntime.InferenceSession(each, options) for each in folders]
tokenizer = tokenizers.Tokenizer.from_file(folders[0].rpartition("/")[0] + "/tokenizer.json")
fields, texts = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}, sorted(texts, key=len)
def work():
    for start in range(0, len(texts), 32):
        encoded = tokenizer.encode_batch(texts[start : start + 32])
        inputs = {name: numpy.array([getattr(each, field) for each in encoded]) for name, field in fields.items()}
        [session.run(None, inputs) for session in sessions]
"""


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else sum(each.stat().st_size for each in path.rglob("*.safetensors"))


def against_separate_experts() -> None:
    root = data_root(None)
    texts = [text for (text,) in load_splits(BUILT_IN["sst2"].task(root), root, ["test"])["test"].inputs[:TEXTS]]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "texts.json").write_text(json.dumps(texts))
        experts = [scratch / f"task{number}" for number in range(TASKS)]
        for number, folder in enumerate(experts):  # speed does not depend on what they have learnt
            torch.manual_seed(number)
            transformers.AutoTokenizer.from_pretrained(BASE).save_pretrained(folder)
            nudge(transformers.AutoModelForSequenceClassification.from_pretrained(BASE), number).save_pretrained(folder)
        merged = merge(BASE, list(map(str, experts)), str(scratch / "merged"), "average", own_poolers=True)
        graph = export(str(merged), str(scratch / "graph"), format="onnx") / "model.onnx"
        single = export(str(experts[0]), str(scratch / "single"), format="onnx") / "model.onnx"
        copies = [Path(shutil.copy(single, single.with_name(f"{number}.onnx"))) for number in range(TASKS)]
        cases = {
            "PyTorch, one task": (_ONE, [merged]),
            "PyTorch, `predict_all`": (_ALL, [merged]),
            "PyTorch, five experts": (_ALL, experts),
            "ONNX, one task": (_ONNX, [single]),
            "ONNX, one graph": (_ONNX, [graph]),
            "ONNX, five experts": (_ONNX, copies),
        }
        rows, first = [], None
        for case, (program, models) in cases.items():
            cost = command_cost(
                [sys.executable, "-c", _START + program + _TIME, scratch / "texts.json", scratch / "time", *models]
            )
            seconds = json.loads((scratch / "time").read_text())
            first = seconds if case.endswith("one task") else first
            sizes = map(format_bytes, (cost.peak_bytes, sum(map(_size, models))))
            rows.append((case, f"{seconds:.2f}", f"{seconds / first:.2f}", *sizes))
    header = ["", "processor seconds", "against one task", "peak memory", "disk"]
    print_table(f"{TASKS} MiniLM classifiers on {TEXTS} sentences, on one thread", header, rows)
