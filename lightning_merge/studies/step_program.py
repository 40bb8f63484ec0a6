"""The program that runs one step of a study, given the step's folder."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_merge.errors import reported_errors
from lightning_merge.studies.step import LOG_FILE

SLOW_IMPORTS = f"{__package__}.preload"


def run_as_child(folder: str, environment: Mapping[str, str]) -> None:
    """Runs the step in a process group of its own, with its output in its log. The group dies with the study."""
    os.setpgid(0, 0)
    threading.Thread(target=_die_with_study, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)  # the fork server's is that of the first study in this program
    log = os.open(Path(folder) / LOG_FILE, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    for stream in (1, 2):
        os.dup2(log, stream)
    sys.argv[1:] = [folder]  # Lightning starts the other ranks with these arguments
    _run(folder)


def _die_with_study() -> None:
    study: Any = multiprocessing.parent_process()
    study.join()
    os.killpg(0, signal.SIGKILL)


def _run(folder: str) -> None:
    from lightning_merge.studies import preload  # noqa: F401  (before anything imports torch)
    from lightning_merge.studies.job import run_job

    with reported_errors():
        run_job(Path(folder))


if __name__ == "__main__":
    _run(sys.argv[1])
