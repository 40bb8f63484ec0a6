"""Runs steps in fresh processes: ranks restart their whole program, and a crash must cost one step only.

As a program with a step's folder, this runs that step. Without one, it forks a process for each folder that it reads,
which saves every step the seconds that importing torch and transformers takes.
"""

import json
import os
import select
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from lightning_merge.errors import reported_errors
from lightning_merge.process import quieten_libraries, tune_process
from lightning_merge.studies.step import LOG_FILE

_PROGRAM = [sys.executable, "-m", "lightning_merge.studies.worker"]
_SLOW_IMPORTS = ("evaluation.evaluator", "serving.text", "merging.run", "studies.job")


class Worker:
    """The study's end of the pipe. When it closes, however that happens, the running step is killed."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None

    def run(self, folder: Path, waiting: Callable[[], None]) -> int:
        """The step's exit status. `waiting` is called every second."""
        if self._process is None or self._process.poll() is not None:
            pipes = subprocess.PIPE
            self._process = subprocess.Popen(_PROGRAM, stdin=pipes, stdout=pipes, text=True, start_new_session=True)
        assert self._process.stdin and self._process.stdout
        print(json.dumps(str(folder)), file=self._process.stdin, flush=True)
        while not select.select([self._process.stdout], [], [], 1)[0]:
            waiting()
        return int(self._process.stdout.readline() or self._process.wait() or 1)

    def close(self) -> None:
        if self._process is not None:
            self._process.communicate()


def _run_step(folder: str) -> None:
    from lightning_merge.studies.job import run_job

    with reported_errors():
        run_job(Path(folder))


def _become_step(folder: str, forkable: bool) -> None:
    status: object = 1
    try:
        os.setpgid(0, 0)
        log = os.open(Path(folder) / LOG_FILE, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
            os.dup2(source, target)
        if not forkable:
            os.execv(sys.executable, [*_PROGRAM, folder])
        sys.argv.append(folder)  # Lightning starts the other ranks with these arguments
        _run_step(folder)
        status = 0
    except SystemExit as stop:
        status = stop.code
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status if isinstance(status, int) else 1)


def _serve() -> None:
    import torch

    # A GPU's driver does not survive a fork.
    forkable = sys.platform == "linux" and torch.cuda.device_count() == 0
    for name in _SLOW_IMPORTS if forkable else ():
        import_module(f"lightning_merge.{name}")
    for line in sys.stdin:
        step = os.fork()
        if step == 0:
            _become_step(json.loads(line), forkable)
        ended, status = 0, 0
        while not ended and not select.select([sys.stdin], [], [], 0.05)[0]:
            ended, status = os.waitpid(step, os.WNOHANG)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(step, signal.SIGKILL)  # and any rank that it left behind
        if not ended:
            return
        print(os.waitstatus_to_exitcode(status), flush=True)


if __name__ == "__main__":
    tune_process()
    quieten_libraries()
    _run_step(sys.argv[1]) if sys.argv[1:] else _serve()
    sys.stdout.flush()
