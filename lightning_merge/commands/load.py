from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_merge.serving.model import MultiTaskModel


def load(
    model: str | Path, *, device: str = "cpu", router: dict[str, Any] | None = None, trust_remote_code: bool = False
) -> MultiTaskModel:
    """Open a merged model, or one expert, to serve every task from one backbone in memory.

    Args:
        model: The model's folder or Hub id.
        device: Where to put it, such as cuda:0.
        router: For a G-Merging model, router settings that replace the stored ones.
        trust_remote_code: Run Python code that the model brings with it.
    """
    from lightning_merge.serving.opening import StoredModel, to_device

    return to_device(StoredModel(model, trust_remote_code, router).open(), device)
