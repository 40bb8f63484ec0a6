"""Llama-shaped models with random weights, written without ever holding one."""

from dataclasses import replace
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_merge.checkpoints.hf.architecture import Architecture
from lightning_merge.checkpoints.writer import WeightWriter

BILLION = {"experts": 3, "width": 2048, "layers": 16, "vocabulary": 128256}  # Llama 3.2 1B's shapes


def llama_family(folder: Path, experts: int, width: int, layers: int, vocabulary: int = 1000) -> list[str]:
    """Writes a bfloat16 base and its experts, and returns them as arguments for merge."""
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": max(1, width // 256)}
    sizes = {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "vocab_size": vocabulary,
    }
    config = LlamaConfig(
        **sizes, **heads, tie_word_embeddings=True, architectures=["LlamaForCausalLM"], dtype="bfloat16"
    )
    slots = Architecture(config, LlamaForCausalLM, False).slots.values()
    specs = {slot.key: replace(slot.spec, dtype=torch.bfloat16) for slot in slots if slot.spec.tied_to is None}
    paths = [folder / name for name in ("base", *(f"expert{number}" for number in range(experts)))]
    writers = [WeightWriter(path, specs, 10**9) for path in paths]
    for writer in writers:
        config.save_pretrained(writer.folder)
        writer.create()
    torch.manual_seed(0)
    for key, spec in specs.items():
        base = 0.02 * torch.randn(spec.shape)
        for number, writer in enumerate(writers):
            writer.write(key, [torch.empty(spec.shape).uniform_(-2e-3, 2e-3).add_(base) if number else base])
    for writer in writers:
        writer.finish()
    return ["--base", str(paths[0]), "--experts", *map(str, paths[1:])]
