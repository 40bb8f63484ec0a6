"""Keeps a GPU solving while the next matrices are read and copied to it, and the last ones are written."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from lightning_merge.methods.task_vectors import TaskVectors


class Overlap:
    def __init__(self, device: torch.device) -> None:
        self._reader, self._writer = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._copying, self._solving = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def load(self, matrices: Callable[[], Sequence[TaskVectors]]) -> Future[Sequence[TaskVectors]]:
        return self._reader.submit(self._load, matrices)

    def _load(self, matrices: Callable[[], Sequence[TaskVectors]]) -> Sequence[TaskVectors]:
        with torch.cuda.stream(self._copying):
            batch = matrices()
            tensors = [each for tasks in batch for each in (tasks.stacked, tasks.origin)]
        self._copying.synchronize()  # only this thread waits
        for tensor in tensors:
            tensor.record_stream(self._solving)  # or a later load could get its memory while a solve still reads it
        return batch

    def store(self, write: Callable[[], str]) -> Future[str]:
        """`write` must use only tensors on the host."""
        return self._writer.submit(write)

    def close(self) -> None:
        for pool in (self._reader, self._writer):
            pool.shutdown(cancel_futures=True)
