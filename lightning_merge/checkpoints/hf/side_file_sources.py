"""Whose config, tokenizer and other side files a merged folder gets. Each task keeps its own expert's as well."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from lightning_merge.checkpoints.hf.model_config import differences
from lightning_merge.checkpoints.hf.transformer import TransformerCheckpoint
from lightning_merge.checkpoints.side_files import Files, contents, copy_files
from lightning_merge.checkpoints.tensor_files import Weights
from lightning_merge.errors import warn

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_MODULE_WEIGHTS = (".safetensors", ".bin")


class SideFileSources:
    """What the experts agree on wins over the base, so that a merge of one expert is that expert."""

    def __init__(
        self,
        base: TransformerCheckpoint,
        experts: Mapping[str, TransformerCheckpoint],
        tokenizer: TransformerCheckpoint,
    ) -> None:
        self._base, self._experts, self.tokenizer = base, experts, tokenizer
        first, *others = experts.values()
        self.config = self._choose_config(first, others)
        alike = all(_generation_settings(each) == _generation_settings(first) for each in others)
        generates = (
            first.architecture.class_name == base.architecture.class_name or first.architecture.model.can_generate()
        )
        self.generation = first if tokenizer is base and alike and generates and not base.leads else tokenizer
        self._sentence_models = {task: files for task, each in experts.items() if (files := each.sentence_files())}
        self._sentence_modules_fit = self._check_sentence_models()

    def _choose_config(
        self, first: TransformerCheckpoint, others: list[TransformerCheckpoint]
    ) -> TransformerCheckpoint:
        base, cls = self._base, self._base.architecture.backbone_class
        changed = {task: differences(base.config, each.config, cls) for task, each in self._experts.items()}
        agreed = any(changed.values()) and not any(differences(first.config, each.config, cls) for each in others)
        outcome = (
            "The merged model has the experts' value."
            if agreed
            else "The merged folder has the base's value. That task keeps its expert's in export and load."
        )
        for task, found in changed.items():
            for key, (ours, theirs) in found.items():
                warn(
                    f"{key} is {theirs} in expert '{task}' ({self._experts[task]}), but {ours} in the base ({base}). {outcome}"
                )
        return first if agreed else base

    def _check_sentence_models(self) -> bool:
        """Whether the experts' modules are the same apart from weights that they trained from the base's."""
        if not self._sentence_models:
            return False
        (first_task, first), *others = self._sentence_models.items()
        trained = _module_weights(self._base.sentence_files()).keys()

        def fixed(files: Files) -> dict[str, Any]:
            return contents({name: path for name, path in files.items() if name not in trained})

        for task, files in others:
            if differing := sorted(
                name for name in first.keys() | files.keys() if fixed(first).get(name) != fixed(files).get(name)
            ):
                warn(
                    f"Experts '{first_task}' and '{task}' differ in sentence-transformers' {', '.join(differing)}. "
                    f"The merged folder has the modules of '{first_task}', and export gives each task its own."
                )
                return False
        return True

    def write_shared_files(self, folder: Path) -> None:
        models = list(self._sentence_models.values())
        sentence_files = models[0] if models else self._base.sentence_files()
        copy_files(self.generation.other_files() | self.tokenizer.tokenizer_files() | sentence_files, folder)
        for name in _module_weights(sentence_files) if self._sentence_modules_fit else ():
            if all(name in files for files in models) and len({files[name].read_bytes() for files in models}) > 1:
                _write_mean([Weights(files[name]) for files in models], folder / name)

    def write_own_files(self, expert: TransformerCheckpoint, folder: Path) -> None:
        """The tokenizer is left out if it is the merged folder's. export sets a length limit from task.json."""
        ignored = ("model_max_length",) if (expert.task or {}).get("max_length") else ()
        own = expert.tokenizer_files()
        is_shared = contents(own, ignored) == contents(self.tokenizer.tokenizer_files(), ignored)
        copy_files(expert.other_files() | expert.sentence_files() | ({} if is_shared else own), folder)


def _generation_settings(checkpoint: TransformerCheckpoint) -> tuple[Any, ...]:
    return contents(checkpoint.other_files()), [getattr(checkpoint.config, key, None) for key in TOKEN_IDS]


def _module_weights(files: Files) -> Files:
    return {name: path for name, path in files.items() if path.suffix in _MODULE_WEIGHTS}


def _write_mean(modules: list[Weights], path: Path) -> None:
    mean = {
        key: torch.stack([each.read(key).float() for each in modules]).mean(0).to(stored.dtype)
        for key, stored in modules[0].tensors.items()
    }
    if path.suffix == ".bin":
        torch.save(mean, path)
    else:
        path.write_bytes(save(mean))
