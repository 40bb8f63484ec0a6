"""One command of a study, and the files in its folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_merge.commands.align import align
from lightning_merge.commands.evaluate import evaluate
from lightning_merge.commands.finetune import finetune
from lightning_merge.commands.gmerge import gmerge
from lightning_merge.commands.merge import merge

MODEL, JOB_FILE, RESULT_FILE, LOG_FILE = "model", "job.json", "result.json", "log.txt"
STEP_COMMANDS: dict[str, Any] = {
    "finetune": finetune,
    "merge": merge,
    "gmerge": gmerge,
    "align": align,
    "evaluate": evaluate,
}


@dataclass(eq=False)
class Step:
    command: str
    label: str
    folder: Path
    options: dict[str, Any]  # the command's arguments
    source: "Step | None" = None  # makes the model that this step reads

    @property
    def model(self) -> Path:
        return self.folder / MODEL

    @property
    def chain(self) -> list["Step"]:
        return [*(self.source.chain if self.source else ()), self]
