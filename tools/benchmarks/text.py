"""Fine-tuning throughput against transformers' Trainer with its defaults. Needs GLUE."""

import tempfile
import time

import transformers
from pytorch_lightning import Callback

from lightning_merge import finetune
from lightning_merge.tasks.catalog import BUILT_IN, data_root, load_splits

BASE = "sentence-transformers/all-MiniLM-L6-v2"
TASK, BATCH, STEPS, MAX_LENGTH = "sst2", 32, 50, 128


class Clock(Callback):
    """Both trainers' loops, without loading, validation or saving."""

    def on_train_batch_start(self, *_: object, **__: object) -> None:
        self.__dict__.setdefault("start", time.perf_counter())

    def on_train_batch_end(self, *_: object, **__: object) -> None:
        self.seconds = time.perf_counter() - self.start


class TheirClock(transformers.TrainerCallback):
    on_step_begin, on_step_end = Clock.on_train_batch_start, Clock.on_train_batch_end


def against_trainer() -> None:
    root = data_root(None)
    rows = load_splits(BUILT_IN[TASK].task(root), root, ["train"])["train"].sample(BATCH * STEPS, 0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    examples = [
        {**tokenizer(*inputs, truncation=True, max_length=MAX_LENGTH), "label": int(label)}
        for inputs, label in zip(rows.inputs, rows.targets, strict=True)
    ]
    ours, theirs = Clock(), TheirClock()
    with tempfile.TemporaryDirectory() as scratch:
        trainer = {"max_epochs": 1, "limit_val_batches": 0, "callbacks": [ours]}
        finetune(
            TASK,
            BASE,
            f"{scratch}/ours",
            max_train_examples=len(rows),
            batch_size=BATCH,
            max_length=MAX_LENGTH,
            trainer=trainer,
        )
        arguments = transformers.TrainingArguments(
            scratch, per_device_train_batch_size=BATCH, num_train_epochs=1, disable_tqdm=True
        )
        model = transformers.AutoModelForSequenceClassification.from_pretrained(BASE)
        transformers.Trainer(
            model, arguments, train_dataset=examples, processing_class=tokenizer, callbacks=[theirs]
        ).train()
    print(
        f"MiniLM on the same {len(rows)} rows of {TASK}: {len(rows) / ours.seconds:.0f} rows/s against Trainer's "
        f"{len(rows) / theirs.seconds:.0f}, {theirs.seconds / ours.seconds:.2f} times as fast"
    )
