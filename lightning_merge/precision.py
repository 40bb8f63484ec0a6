"""Keeps a caller's precision settings away from maths that needs float32."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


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
