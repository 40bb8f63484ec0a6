"""Merge many fine-tuned experts into one multi-task model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_merge.commands.align import align
from lightning_merge.commands.evaluate import evaluate
from lightning_merge.commands.export import export
from lightning_merge.commands.finetune import finetune
from lightning_merge.commands.gmerge import gmerge
from lightning_merge.commands.inspect import inspect
from lightning_merge.commands.load import load
from lightning_merge.commands.merge import merge
from lightning_merge.commands.predict import predict
from lightning_merge.commands.pretrain import pretrain
from lightning_merge.commands.upload import upload
from lightning_merge.config_files import read_config
from lightning_merge.errors import InputWarning, UserError
from lightning_merge.methods.base import Merged, MergeMethod
from lightning_merge.studies.command import study
from lightning_merge.version import VERSION as __version__

if TYPE_CHECKING:
    from lightning_merge.experts.data_module import ExpertDataModule
    from lightning_merge.experts.molecule import MoleculeExpertModule
    from lightning_merge.experts.text import TextExpertModule
    from lightning_merge.gmerging.module import GMergingModule
    from lightning_merge.merging.module import MergeModule
    from lightning_merge.methods.task_vectors import TaskVectors

# These need torch, so they are imported on first use.
_LAZY = {
    "ExpertDataModule": "experts.data_module",
    "MoleculeExpertModule": "experts.molecule",
    "TextExpertModule": "experts.text",
    "GMergingModule": "gmerging.module",
    "MergeModule": "merging.module",
    "TaskVectors": "methods.task_vectors",
}
__all__ = [  # noqa: RUF022  (in the order of the workflow)
    "pretrain", "finetune", "inspect", "merge", "align", "gmerge", "evaluate", "predict", "export", "upload", "load",
    "study",
    "TextExpertModule", "MoleculeExpertModule", "ExpertDataModule", "MergeModule", "GMergingModule",
    "MergeMethod", "Merged", "TaskVectors", "read_config", "UserError", "InputWarning", "__version__",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
