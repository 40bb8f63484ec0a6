"""Two real LoRA fine-tunes of a small decoder, merged as adapters and as full models. Needs GLUE."""

import tempfile
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.measure import seconds
from lightning_merge import merge
from lightning_merge.merging.plan import Treatment
from lightning_merge.merging.run import MergeRun
from lightning_merge.merging.worker import problems
from lightning_merge.methods import build_method
from lightning_merge.tasks.catalog import BUILT_IN, data_root, load_splits

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = {"sst2": "Mood of: {}", "cola": "Grammar of: {}"}
STEPS, BATCH = 20, 4


def fine_tune(name: str, folder: Path) -> None:
    root = data_root(None)
    task = BUILT_IN[name].task(root)
    rows = load_splits(task, root, ["train"])["train"].sample(STEPS * BATCH, 0)
    tokenizer = AutoTokenizer.from_pretrained(BASE, padding_side="left")
    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32), config)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    chats = [
        [
            {"role": "user", "content": PROMPTS[name].format(text)},
            {"role": "assistant", "content": task.classes[int(label)]},
        ]
        for (text,), label in zip(rows.inputs, rows.targets, strict=True)
    ]
    for start in range(0, len(chats), BATCH):
        batch = tokenizer.apply_chat_template(chats[start : start + BATCH], padding=True, return_tensors="pt")
        logits = model(**batch, logits_to_keep=6).logits[:, :-1]  # the answer is in the last five tokens
        torch.nn.functional.cross_entropy(logits.mT, batch["input_ids"][:, -5:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder / name)
    model.merge_and_unload().save_pretrained(folder / f"{name}-full")


def solver_seconds(experts: dict[str, str], out: Path) -> float:
    run, method, total = MergeRun(BASE, experts, out), build_method("wudi_direct"), 0.0
    for work in run.work:
        if work.job.treatment is Treatment.METHOD:
            for _, tasks in problems(run.plan, work, torch.device("cpu")):
                tasks.stacked  # noqa: B018  (read before the clock starts)
                total += seconds(partial(method.merge, tasks), repeats=1, warm_up=False)
    return total


def adapters_against_full_models() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name in PROMPTS:
            fine_tune(name, folder)
        kinds = {
            kind: {name: str(folder / f"{name}{ending}") for name in PROMPTS}
            for kind, ending in (("lora", ""), ("full", "-full"))
        }
        lora, full = (solver_seconds(experts, folder / "unused") for experts in kinds.values())
        first, second = (
            load_file(merge(BASE, experts, folder / kind, "wudi_direct", dtype="float32") / "model.safetensors")
            for kind, experts in kinds.items()
        )
        print(
            f"wudi_direct's solver: {lora:.2f} s on the adapters, {full:.2f} s on full copies, {full / lora:.1f} times as fast"
        )
        print(
            f"Largest difference between the two merged models: {max((first[key] - second[key]).abs().max() for key in first):.1e}"
        )
        model, tokenizer = (each.from_pretrained(folder / "lora") for each in (AutoModelForCausalLM, AutoTokenizer))
        for prompt in (
            *(each.format("A wonderful film.") for each in PROMPTS.values()),
            "What is the capital of France?",
        ):
            ids = tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
            )
            answer = model.generate(**ids, max_new_tokens=12, do_sample=False)[0, ids["input_ids"].shape[1] :]
            print(f"{prompt!r} -> {tokenizer.decode(answer, skip_special_tokens=True)!r}")
