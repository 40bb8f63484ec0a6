"""One step, in a process of its own: its command, and what it cost."""

import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from lightning_merge.checkpoints.layout import HEADS, RESIDUALS
from lightning_merge.checkpoints.task_record import FINGERPRINT_FILE
from lightning_merge.reporting import is_first_process
from lightning_merge.storage import read_json, write_record
from lightning_merge.store.record import read_merge_record
from lightning_merge.studies.step import JOB_FILE, RESULT_FILE, STEP_COMMANDS


def run_job(folder: Path) -> None:
    job = read_json(folder / JOB_FILE)
    started, used = time.perf_counter(), time.process_time()
    output = STEP_COMMANDS[job["command"]](**job["options"])
    if not is_first_process():
        return
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    result: dict[str, Any] = {
        "seconds": time.perf_counter() - started,
        "processor_seconds": time.process_time() - used,
        "memory": peak,
        "gpu_memory": torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else None,
    }
    if job["command"] == "evaluate":
        result["scores"] = output
    elif job["command"] != "finetune":
        result["model"] = _describe(output)
    write_record(folder / RESULT_FILE, result)


def _describe(model: Path) -> dict[str, Any]:
    """What the report needs of a model, which may be deleted by then."""
    record = read_merge_record(model)
    count, diagnostics = len(record["experts"]), record["diagnostics"]
    own = [*(model / HEADS).rglob("*.safetensors"), *(model / RESIDUALS).glob("*.safetensors")]
    return {
        "needs": record["needs"],
        "stores": record["stores"],
        "shared_parameters": sum(map(_values_in, model.glob("model*.safetensors"))),
        "task_parameters": round(sum(map(_values_in, own)) / count),
        "task_bytes": round(sum(path.stat().st_size for path in own) / count),
        "weight_movement": diagnostics.get("weight_movement"),
        "router_weights": diagnostics.get("router_weights"),
    }


def _values_in(path: Path) -> int:
    """Counts a file's floating-point values, and every value of its fingerprints. A bit mask counts only toward the bytes."""
    with safe_open(path, "pt") as tensors:
        slices = map(tensors.get_slice, tensors.keys())
        return sum(
            torch.Size(each.get_shape()).numel()
            for each in slices
            if "F" in each.get_dtype() or path.name == FINGERPRINT_FILE
        )
