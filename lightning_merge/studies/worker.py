"""Runs each step in a fresh process: ranks restart their whole program, and a crash must cost one step only."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from lightning_merge.studies import step_program


def run_in_process(folder: Path, waiting: Callable[[], None]) -> int:
    """Runs the step in a folder, and returns its exit status. `waiting` is called every second."""
    # Forking a server that has already imported torch and transformers saves seconds. A GPU's driver would not survive it.
    forkable = sys.platform == "linux" and torch.cuda.device_count() == 0
    context: Any = multiprocessing.get_context("forkserver" if forkable else "spawn")
    context.set_forkserver_preload([step_program.SLOW_IMPORTS])
    process = context.Process(target=step_program.run_as_child, args=(str(folder), dict(os.environ)))
    # multiprocessing and Lightning both run __main__ again in their new processes. That must not be the user's script.
    main, sys.modules["__main__"] = sys.modules["__main__"], step_program
    try:
        process.start()
    finally:
        sys.modules["__main__"] = main
    try:
        while process.is_alive():
            process.join(1)
            waiting()
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # and any rank that it left behind
        process.kill()
        process.join()
    return process.exitcode
