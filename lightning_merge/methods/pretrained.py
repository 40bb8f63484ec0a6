from dataclasses import dataclass

import torch

from lightning_merge.methods.base import Merged, MergeMethod
from lightning_merge.methods.task_vectors import TaskVectors


@dataclass
class Pretrained(MergeMethod):
    """The unmerged base under the experts' heads. It is the baseline that any merge should beat."""

    by_rows = True

    def merge(self, tasks: TaskVectors) -> Merged:
        return Merged(torch.zeros(tasks.shape, device=tasks.device))
