"""A merge's resumable state: the half-written model, and a journal with a line for each finished tensor."""

import json
import uuid
from pathlib import Path
from typing import Any


class Journal:
    """Each rank appends to a file of its own, and rank zero follows them all."""

    FILES = "work-*/*.jsonl"  # within the staging folder

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.model = folder / "model"
        self._positions: dict[Path, int] = {}

    @classmethod
    def entries_in(cls, staging: Path) -> list[dict[str, Any]]:
        """What an earlier run left."""
        return [entry for folder in staging.glob("work-*") for entry in cls(folder).new_entries()]

    @classmethod
    def take_over(cls, staging: Path) -> "Journal":
        """Moves earlier work to a new name, so that a rank which outlived its run can no longer write to it."""
        folder = staging / f"work-{uuid.uuid4().hex[:8]}"
        earlier = next(staging.glob("work-*"), None)
        if earlier is None:
            folder.mkdir()
        else:
            earlier.rename(folder)
        return cls(folder)

    def append(self, rank: int, entry: dict[str, Any]) -> None:
        with (self.folder / f"{self.folder.name}-rank-{rank}.jsonl").open("a", encoding="utf-8") as handle:
            handle.write(json.dumps(entry) + "\n")

    def new_entries(self) -> list[dict[str, Any]]:
        """Entries since the last call, oldest file first."""
        entries = []
        for path in sorted(self.folder.glob("*.jsonl"), key=lambda path: path.stat().st_mtime_ns):
            with path.open("rb") as handle:
                handle.seek(self._positions.get(path, 0))
                for line in handle:
                    try:
                        entries.append(json.loads(line[: line.index(b"\n")]))
                    except ValueError:  # still being written, or cut short by a kill
                        break
                    self._positions[path] = self._positions.get(path, 0) + len(line)
        return entries
