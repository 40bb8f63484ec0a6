"""Three fine-tunes of SmolLM2-135M: the default merge, the aligned merge, and tuned recipes. Needs GLUE and MoleculeNet.

Every loss is transformers' own. The experts and their held-out texts stay in the cache folder.
"""

import tempfile
from collections.abc import Iterator
from functools import cache
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from pandas import DataFrame
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_merge import align, finetune, merge
from lightning_merge.reporting import print_table
from lightning_merge.storage import cache_folder, read_json, write_json
from lightning_merge.tasks.catalog import BUILT_IN, data_root, load_splits

BASE, CHAT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
SOURCES = {"reviews": ("sst2", 1000), "molecules": ("tox21", 640)}  # where the texts are from, and how many train
TASKS = ("chat", *SOURCES)
ROWS = {"selection": 16, "test": 48}
ANSWER_TOKENS = 48
SHORT_QUESTIONS = (
    "What is the capital of France?",
    "What is two plus two?",
    "Name one primary colour.",
    "Who wrote Hamlet?",
    "Say hello.",
    "Is the sun a star?",
    "How many days are in a week?",
    "Translate 'cat' into Spanish.",
)

Texts = dict[str, list[tuple[list[int], list[int]]]]  # each task's prompts and scored tokens


def texts_of(task: str, split: str, count: int) -> list[str]:
    """Most of SST-2's training rows are fragments, so short texts are left out."""
    root = data_root(None)
    rows = load_splits(BUILT_IN[task].task(root), root, [split])[split].sample(10 * count, 0)
    return [text for text, *_ in rows.inputs if len(text) >= (60 if task == "sst2" else 20)][:count]


@cache
def experts() -> dict[str, str]:
    folders = {name: cache_folder("benchmarks", "language") / name for name in SOURCES}
    for name, (task, count) in SOURCES.items():
        if not folders[name].exists():
            sizes = ("train", count), ("selection", 16)
            train, validation = (DataFrame({"text": texts_of(task, *each)}) for each in sizes)
            options = {"lr": 1e-4, "batch_size": 16, "max_length": 64, "trainer": {"max_epochs": 1}}
            finetune(name, BASE, folders[name], train=train, validation=validation, test=validation, **options)
    return {"chat": CHAT, **{name: str(folder) for name, folder in folders.items()}}


def open_model(path: str | Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)


def answer(model: Any, questions: list[str], **options: Any) -> Iterator[tuple[list[int], list[int]]]:
    tokenizer = AutoTokenizer.from_pretrained(CHAT, padding_side="left")
    chats, end = [[{"role": "user", "content": each}] for each in questions], tokenizer.eos_token_id
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    written = model.generate(**batch, max_new_tokens=ANSWER_TOKENS, eos_token_id=end, pad_token_id=end, **options)
    for ids, real, own in zip(batch["input_ids"], batch["attention_mask"].bool(), written, strict=True):
        own = own[len(ids) :].tolist()
        yield ids[real].tolist(), own[: own.index(end) + 1] if end in own else own


@cache
def held_out(split: str) -> Texts:
    """The chat texts are real Quora questions, with answers that the chat expert samples."""
    path, tokenizer = cache_folder("benchmarks", "language") / f"{split}.json", AutoTokenizer.from_pretrained(BASE)
    if not path.exists():
        torch.manual_seed(0)
        questions = texts_of("qqp", split, ROWS[split] // 2)
        texts = {"chat": list(answer(open_model(CHAT), questions, do_sample=True, top_k=0))}
        for name, (task, _) in SOURCES.items():
            encoded = tokenizer(texts_of(task, split, ROWS[split]), truncation=True, max_length=64)["input_ids"]
            texts[name] = [(ids[:1], ids[1:]) for ids in encoded]
        write_json(path, texts)
    return read_json(path)


@torch.no_grad()
def loss(model: Any, rows: list[tuple[list[int], list[int]]]) -> float:
    total, rows = 0.0, sorted(rows, key=lambda row: len(row[0]) + len(row[1]))
    for batch in (rows[start : start + 8] for start in range(0, len(rows), 8)):
        ids, labels = (
            torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, each)], batch_first=True, padding_value=padding)
            for each, padding in (([a + b for a, b in batch], 0), ([[-100] * len(a) + b for a, b in batch], -100))
        )
        total += float(model(ids, labels=labels, use_cache=False).loss) * sum(len(scored) for _, scored in batch)
    return total / sum(len(scored) for _, scored in rows)


@cache
def limits(split: str) -> dict[str, tuple[float, float]]:
    """Each task's loss under the base and under its expert."""
    base, texts = open_model(BASE), held_out(split)
    return {task: (loss(base, texts[task]), loss(open_model(path), texts[task])) for task, path in experts().items()}


def gains_kept(folder: Path, split: str) -> list[float]:
    model, texts = open_model(folder), held_out(split)
    return [100 * (base - loss(model, texts[task])) / (base - own) for task, (base, own) in limits(split).items()]


def turns_ended(folder: str | Path) -> str:
    end = AutoTokenizer.from_pretrained(CHAT).eos_token_id
    ended = sum(own[-1] == end for _, own in answer(open_model(folder), list(SHORT_QUESTIONS), do_sample=False))
    return f"{ended} of {len(SHORT_QUESTIONS)}"


def grid(method: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """slerp takes two models, so three need multislerp."""
    recipe = {"merge_method": method, "dtype": "float32"}
    if method == "multislerp":
        for share, based in product((1, 2), (False, True)):
            weights = zip(experts().values(), (share, 1, 1), strict=True)
            models = [{"model": path, "parameters": {"weight": weight}} for path, weight in weights]
            yield (
                f"chat weight {share}, {'with' if based else 'no'} base",
                recipe | {"models": models} | ({"base_model": BASE} if based else {}),
            )
        return
    for density, weight in product((0.5, 0.9), (0.6, 1.0)):
        models = [{"model": path} for path in experts().values()]
        parameters = {"density": density, "weight": weight, "normalize": False}
        yield (
            f"density {density}, weight {weight}",
            recipe | {"models": models, "base_model": BASE, "parameters": parameters},
        )


def against_recipes() -> None:
    table = []

    def report(name: str, folder: Path) -> None:
        gains = gains_kept(folder, "test")
        table.append((name, *(f"{each:.1f}" for each in (*gains, mean(gains))), turns_ended(folder)))

    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "merged"
        for method in ("multislerp", "ties", "dare_ties"):
            recipes = dict(grid(method))
            selection = {
                name: mean(gains_kept(merge(recipe=recipe, out=out, overwrite=True), "selection"))
                for name, recipe in recipes.items()
            }
            print(method, {name: round(gain, 1) for name, gain in selection.items()}, flush=True)
            best = max(selection, key=selection.__getitem__)
            report(f"{method}, {best}", merge(recipe=recipes[best], out=out, overwrite=True))
        report("the default", merge(BASE, experts(), out, dtype="float32", overwrite=True))
        report("the default, aligned", align(out, Path(scratch) / "aligned"))
    print("Loss of the base and of the expert:", limits("test"), "The chat expert ends", turns_ended(CHAT))
    print_table("Percent of each expert's gain kept", ["merge", *TASKS, "mean", "turns ended"], table)
