"""One command of a study, and the files in its folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL, JOB_FILE, RESULT_FILE, LOG_FILE = "model", "job.json", "result.json", "log.txt"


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
