"""Process-wide settings. The program may change them; the library must not."""

import atexit
import ctypes
import gc
import logging
import os
import platform
import sys
import threading
import warnings
from typing import Any

from lightning_merge.errors import InputWarning
from lightning_merge.reporting import note

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    # Importing torch and transformers makes millions of objects that never die, and collecting them takes seconds.
    gc.set_threshold(200_000, 50, 100)
    atexit.register(gc.freeze)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large tensors: far fewer page faults
    if platform.libc_ver()[0] == "glibc":
        # Reuse freed blocks: by default each goes back to the kernel, which must zero it again.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def _explain_dead_rank(record: logging.LogRecord) -> bool:
    """Lightning kills every rank right after this message, so it is the last chance to say what to do."""
    if "Forcefully terminating" in str(record.msg):
        cause = str(record.msg).partition(" Forcefully")[0]
        record.msg = f"error: {cause} Finished work is kept: run the same command again to continue."
    return True


def quieten_libraries() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for name in ("pytorch_lightning.utilities.rank_zero", "lightning_fabric.utilities.distributed"):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("lightning_fabric.strategies.launchers.subprocess_script").addFilter(_explain_dead_rank)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *details: Any, **more: Any) -> None:
        if issubclass(category, InputWarning):
            note(f"warning: {message}")
        else:
            show_others(message, category, *details, **more)

    warnings.showwarning = show
    report_others = threading.excepthook
    # TensorBoard's writer thread prints a failed write, which it then raises again in the main thread.
    threading.excepthook = lambda failure: None if issubclass(failure.exc_type, OSError) else report_others(failure)
