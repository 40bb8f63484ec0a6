from dataclasses import dataclass

from lightning_merge.methods.base import Merged, Size
from lightning_merge.methods.every_matrix import EveryMatrixMethod
from lightning_merge.methods.linalg import svd
from lightning_merge.methods.task_vectors import TaskVectors
from lightning_merge.methods.weighted import WeightedMethod


@dataclass
class IsoC(EveryMatrixMethod, WeightedMethod):
    """The sum of the task vectors, with every singular value set to their mean (Marczak et al., 2025).

    Zeros count in the mean. Their singular vectors, which are arbitrary, get no weight.
    """

    scale: float = 1.0

    def merge(self, tasks: TaskVectors) -> Merged:
        left, values, right = svd(self.weighted_sum(tasks))
        return Merged(left @ right * (self.scale * values.sum() / min(tasks.shape)))

    def flops(self, size: Size) -> float:
        return size.svd_flops
