"""A study's folder: what may be written into, and one run at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lightning_merge.errors import UserError, require
from lightning_merge.reporting import note
from lightning_merge.storage import writing
from lightning_merge.studies.record import STUDY_FILE, read_study_record
from lightning_merge.studies.step import JOB_FILE
from lightning_merge.version import VERSION

STEPS = "steps"


def require_study_folder(folder: Path) -> None:
    require(not folder.is_file(), f"--out {folder} is a file. Choose a folder.")
    if not (folder / STUDY_FILE).exists() and not any(folder.glob(f"{STEPS}/*/{JOB_FILE}")):
        taken = [*folder.glob("report.*"), *folder.glob("figures"), *folder.glob("logs")]
        require(not taken, f"--out {folder} holds other files, which the report might replace. Choose a new folder.")


def first_release(folder: Path) -> str:
    """The release with which the study in a folder was begun."""
    earlier = read_study_record(folder)
    return earlier.get("begun_with", earlier["version"]) if earlier else VERSION


def merge_defaults_of(release: str) -> dict[str, Any]:
    """Where a release's defaults differ from today's. A study keeps them, so that all its rows stay comparable."""
    if not release.startswith("0.1."):
        return {}
    note(
        f"This study was begun with release {release}. Its finished steps stand, and its merges go on leaving embeddings, "
        "norms and biases at the base. For today's two_sided, ace, iso_c, tsv and emr, use a new --out."
    )
    return {"others": "base"}


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    with writing(folder):
        (folder / STEPS).mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(folder / STEPS / ".lock").acquire(timeout=0)
        except Timeout as error:
            raise UserError(f"Another study is running in {folder}. Wait for it, or choose another --out.") from error
        with lock:
            yield
