"""Merge many fine-tuned experts into one multi-task model."""

from importlib import import_module
from typing import Any

from lightning_merge.version import VERSION as __version__

# Resolved on first use, so that importing the package loads neither torch nor transformers.
_EXPORTS = {
    "merge": "commands.merge",
    "export": "commands.export",
    "finetune": "commands.finetune",
    "evaluate": "commands.evaluate",
    "predict": "commands.predict",
    "gmerge": "commands.gmerge",
    "pretrain": "commands.pretrain",
    "inspect": "commands.inspect",
    "align": "commands.align",
    "study": "studies.command",
    "read_config": "config_files",
    "load": "commands.load",
    "MergeModule": "merging.module",
    "TextExpertModule": "experts.text",
    "MoleculeExpertModule": "experts.molecule",
    "GMergingModule": "gmerging.module",
    "ExpertDataModule": "training.batches",
    "MergeMethod": "methods.base",
    "Merged": "methods.base",
    "TaskVectors": "methods.task_vectors",
    "UserError": "errors",
    "InputWarning": "errors",
}
__all__ = ["__version__", *_EXPORTS]


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
