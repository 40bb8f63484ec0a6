"""Chooses a device, and the precision of the arithmetic on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def choose_device(requested: str = "auto", allow_mps: bool = True) -> str:
    """Resolves 'auto' to cuda, mps or cpu. Any other request comes back as it is."""
    if requested != "auto":
        return requested
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if allow_mps and torch.backends.mps.is_available() else "cpu"


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a tensor from the host to a device. From pinned memory, the host need not wait for CUDA."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def training_precision(accelerator: object) -> str:
    """Lightning's name for mixed precision on a CUDA device, and for float32 elsewhere."""
    if accelerator in ("auto", "gpu", "cuda") and choose_device() == "cuda":
        return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    return "32-true"


@contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    """Sets how float32 matrices are multiplied: 'ieee' is exact, and 'tf32' rounds on a GPU."""
    gpu: Any = torch.backends.cuda.matmul
    cpu: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = gpu.fp32_precision, cpu.fp32_precision
    gpu.fp32_precision, cpu.fp32_precision = precision, "ieee"
    try:
        yield
    finally:
        gpu.fp32_precision, cpu.fp32_precision = before


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turns off autocast, and the TF32 or bfloat16 products that set_float32_matmul_precision allows."""
    with torch.autocast(device.type, enabled=False), matmul_precision("ieee"):
        yield
