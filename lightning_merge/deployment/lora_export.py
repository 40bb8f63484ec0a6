"""The work of `export --format lora`: a merged model's difference from its base, as one PEFT adapter."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from lightning_merge.checkpoints.differences import read_matrix
from lightning_merge.checkpoints.side_files import GENERATION_FILE, copy_files, tokenizer_files
from lightning_merge.errors import require, warn
from lightning_merge.reporting import note, progress
from lightning_merge.specs import ALL_ROWS, Role
from lightning_merge.storage import write_json, write_record
from lightning_merge.store.merged import MergedFolder

_LARGE_ERROR = 0.5


def factorise(change: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """(up, down), whose product is the nearest matrix of this rank. They are padded with zeros if it is smaller than that."""
    is_tall = change.shape[0] > change.shape[1]
    wide = (change.T if is_tall else change).double()
    basis = torch.linalg.eigh(wide @ wide.T).eigenvectors[
        :, -rank:
    ]  # of the short side, at a fraction of an SVD's cost
    basis = torch.nn.functional.pad(basis, (0, rank - basis.shape[1]))
    left, right = basis.float(), (basis.T @ wide).float()
    return (right.T, left.T) if is_tall else (left, right)


class LoraExport:
    def __init__(self, merged: MergedFolder, base: str | None) -> None:
        self.merged, self.model = merged, merged.backbone
        has_own = "residuals" in merged.record or any(merged.head(task).weights.tensors for task in merged.tasks)
        require(
            not has_own,
            f"{merged.path} keeps weights for each task, which one adapter cannot hold. Export each with --task.",
        )
        self.base: Any = merged.open_base(base)
        for name, spec in self.model.specs.items():
            require(
                name in self.base.specs and self.base.specs[name].shape == spec.shape,
                f"{name} has another shape in the base, as after added tokens, so no adapter can give it.",
            )

    def write(self, folder: Path, rank: int) -> None:
        factors: dict[str, Tensor] = {}
        architecture, modules, is_transposed = self.base.architecture, [], False
        squares = dict.fromkeys(("change", "past the rank", "not linear"), 0.0)
        for name in progress("Factorising", self.model.stored_names()):
            spec, module = self.model.specs[name], architecture.module_of(name)
            if spec.role is not Role.LINEAR or spec.per_token or module is None:
                blocks = (
                    self.model.read(name, rows).float() - self.base.read(name, rows).float()
                    for rows in spec.row_blocks()
                )
                size = sum(float(block.square().sum()) for block in blocks)
                squares["change"], squares["not linear"] = squares["change"] + size, squares["not linear"] + size
                continue
            change = read_matrix(self.model, spec, ALL_ROWS).float() - read_matrix(self.base, spec, ALL_ROWS).float()
            up, down = factorise(change, rank)
            squares["change"] += float(change.square().sum())
            squares["past the rank"] += float((change - up @ down).square().sum())
            factors |= {
                f"base_model.model.{module}.lora_{side}.weight": own.contiguous()
                for side, own in (("A", down), ("B", up))
            }
            modules.append(module)
            is_transposed |= spec.transposed
        total = squares.pop("change") or 1.0
        error, shares = (sum(squares.values()) / total) ** 0.5, {cause: size / total for cause, size in squares.items()}
        (folder / "adapter_model.safetensors").write_bytes(save(factors))
        config = {
            "peft_type": "LORA",
            "r": rank,
            "lora_alpha": rank,
            "target_modules": modules,
            "fan_in_fan_out": is_transposed,
        }
        task_type = (
            "CAUSAL_LM" if architecture.model.can_generate() and not self.base.config.is_encoder_decoder else None
        )
        write_json(
            folder / "adapter_config.json",
            config | {"task_type": task_type, "base_model_name_or_path": self.base.source.label},
        )
        write_record(folder / "error.json", {"rank": rank, "relative_error": error, "share_of_squares": shares})
        generation = {GENERATION_FILE: path} if (path := self.merged.path / GENERATION_FILE).exists() else {}
        copy_files(tokenizer_files(self.merged.path) | generation, folder)
        (warn if error > _LARGE_ERROR else note)(
            f"The adapter's error is {error:.1%} of the merge's change. By squared norm, {shares['past the rank']:.1%} of that change "
            f"is past rank {rank}, and {shares['not linear']:.1%} is in embeddings, norms and biases, which the adapter leaves out."
        )
