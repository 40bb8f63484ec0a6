"""Methods that go on to run the experts on data. Each class is the first, data-free stage, and holds the settings of the second."""

from dataclasses import dataclass

from lightning_merge.errors import require
from lightning_merge.methods.base import Merged, MergeMethod, Size
from lightning_merge.methods.linalg import leading_triplets
from lightning_merge.methods.task_vectors import TaskVectors


@dataclass
class StatisticsMethod(MergeMethod):
    """Starts from the mean of the experts, and then weighs them by statistics of `examples` inputs of each task."""

    examples: int = 512
    probes: bool = False  # use align's synthetic inputs for the tasks that have no file

    needs = "unlabelled data"
    by_rows = True

    def __post_init__(self) -> None:
        require(self.examples > 0, f"examples must be above 0, not {self.examples}.")

    def merge(self, tasks: TaskVectors) -> Merged:
        return Merged(tasks.stacked.mean(0))


@dataclass
class RegMean(StatisticsMethod):
    """Each linear weight is (Σ WᵢGᵢ)(Σ Gᵢ)⁻¹, where Gᵢ is the mean of xxᵀ over expert i's inputs to it (Jin et al., 2023)."""

    off_diagonal: float = 0.9  # multiplies the entries of Gᵢ off its diagonal

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            0 <= self.off_diagonal < 1, f"regmean: off_diagonal must be from 0 to below 1, not {self.off_diagonal}."
        )


@dataclass
class Fisher(StatisticsMethod):
    """Each parameter is the experts' mean, weighted by its diagonal Fisher information (Matena and Raffel, 2022)."""


@dataclass
class TrainedMethod(MergeMethod):
    steps: int = 200
    lr: float = 1e-3
    batch_size: int = 16
    scale: float = 0.3  # of the sum of task vectors that training starts from

    needs = "unlabelled data"
    by_rows = True

    def __post_init__(self) -> None:
        require(min(self.steps, self.lr, self.batch_size) > 0, "steps, lr and batch_size must be above 0.")

    def merge(self, tasks: TaskVectors) -> Merged:
        return Merged(tasks.stacked.sum(0).mul_(self.scale))


@dataclass
class AdaMerging(TrainedMethod):
    """A coefficient per expert and tensor, trained to make predictions confident (Yang et al., 2024)."""


@dataclass
class MultiTask(TrainedMethod):
    """No merge: the base and the experts' heads, trained on every task's labels. `lr` 0 means finetune's default."""

    steps: int = 1000
    lr: float = 0.0
    batch_size: int = 32
    scale: float = 0.0

    needs = "labels"

    def __post_init__(self) -> None:
        require(
            min(self.steps, self.batch_size) > 0 <= self.lr, "steps and batch_size must be above 0, and lr not below."
        )


@dataclass
class Twin(TrainedMethod):
    """A shared model, each expert's low-rank remainder, and a router that mixes them per input (Lu et al., 2024)."""

    steps: int = 300
    batch_size: int = 32
    rank_share: float = 0.1

    stores = "a head and low-rank factors"
    whole_matrices = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.rank_share <= 1, f"twin: rank_share must be above 0 and at most 1, not {self.rank_share}.")

    def merge(self, tasks: TaskVectors) -> Merged:
        shared = super().merge(tasks).vector
        if not tasks.linear:
            return Merged(shared)
        rows, columns = tasks.shape
        rank = max(1, int(self.rank_share * min(rows, columns)))
        up, down = shared.new_zeros(tasks.experts, rows, rank), shared.new_zeros(tasks.experts, rank, columns)
        for expert, vector in enumerate(tasks.stacked):
            left, values, right = leading_triplets(vector - shared, rank)
            up[expert, :, : len(values)], down[expert, : len(values)] = left * values, right
        return Merged(shared, constants={"up": up, "down": down})

    def flops(self, size: Size) -> float:
        return size.experts * size.svd_flops / 3
