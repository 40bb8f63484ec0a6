"""What each tensor costs, how many of its rows to hold at once, and which rank takes it."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from lightning_merge.errors import UserError, require
from lightning_merge.merging.plan import Job, Treatment
from lightning_merge.methods.base import MergeMethod, Size
from lightning_merge.methods.row_by_row import RowByRow
from lightning_merge.methods.task_arithmetic import TaskArithmetic
from lightning_merge.reporting import format_bytes
from lightning_merge.specs import BLOCK_VALUES, Role

# Python, torch, Lightning, transformers and the tokenizers, before any tensor is read.
PROCESS_BYTES = 700_000_000

_FLOPS_PER_VALUE_READ = 200  # reading, checking and subtracting one value takes about this much arithmetic's time
_SOLVER_BLOCK_VALUES = 1 << 23
_GPU_BLOCK_VALUES = 1 << 26  # a whole matrix of a model of 8 billion parameters
_FEWEST_ROWS = 32
_BATCH_BYTES = 4 << 30


@dataclass(frozen=True)
class Work:
    job: Job
    block_rows: int
    flops: float
    bytes_held: int
    fewest_rows: int  # that a block can have

    @property
    def is_whole(self) -> bool:
        return not self.job.slices and self.block_rows >= self.job.shape[0]

    def halved(self, device: object) -> "Work":
        """For after the device ran out of memory."""
        require(
            self.block_rows > self.fewest_rows,
            f"{self.job.key} does not fit in the memory of {device} with this method. Free some, --exclude that tensor, "
            "or pass --accelerator cpu; finished work is kept.",
        )
        return replace(self, block_rows=-(-self.block_rows // 2))


def method_for(job: Job, method: MergeMethod, others_scale: float = 1.0) -> MergeMethod:
    if job.treatment is Treatment.METHOD:
        return method
    if job.treatment is Treatment.ROWS:
        return RowByRow(weights=getattr(getattr(method, "method", method), "weights", None))
    return TaskArithmetic(others_scale, "mean" if job.treatment is Treatment.MEAN else "sum")


def estimate_work(job: Job, method: MergeMethod, experts: int, max_memory: int | None, on_gpu: bool = False) -> Work:
    method = method_for(job, method)
    reads = 1 if job.treatment is Treatment.BASE and not job.left_out else experts + 2
    size = Size(experts, *job.shape)
    rows = max(1, size.rows)
    # A transposed result is put together before it is written, and a slice of a stack is read whole.
    whole_copies = (job.matrix.transposed + (job.slices is not None)) * job.matrix.size
    by_rows = method.by_rows and not (method.whole_matrices and job.matrix.role is Role.LINEAR)
    if by_rows:
        values = _GPU_BLOCK_VALUES if on_gpu else _SOLVER_BLOCK_VALUES if method.matrices_only else BLOCK_VALUES
        rows = min(rows, max(1, values // max(1, size.columns)))
    fewest = (_FEWEST_ROWS if method.matrices_only else 1) if by_rows else rows

    def held() -> int:
        return 4 * (method.values_held(size, rows) + whole_copies)

    while max_memory is not None and PROCESS_BYTES + held() > max_memory and rows > fewest:
        rows = -(-rows // 2)
    solving = method.flops(size) * (job.slices or 1) if job.matrix.role is Role.LINEAR or method.matrices_only else 0.0
    return Work(job, rows, solving + _FLOPS_PER_VALUE_READ * reads * job.spec.size, held(), fewest)


def check_memory(work: Sequence[Work], max_memory: int | None) -> None:
    largest = max(work, key=lambda each: each.bytes_held)
    if max_memory is not None and PROCESS_BYTES + largest.bytes_held > max_memory:
        raise UserError(
            f"--max_memory is {format_bytes(max_memory)}, but {largest.job.key} needs "
            f"{format_bytes(PROCESS_BYTES + largest.bytes_held + 5e6)} with this method. "
            "Raise the budget, --exclude that tensor, or choose an elementwise method."
        )


def assign(work: Iterable[Work], ranks: int) -> list[list[Work]]:
    """Gives the costliest tensor left to the least loaded rank, until none is left."""
    shards: list[list[Work]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for each in sorted(work, key=lambda each: -each.flops):
        load, rank = heapq.heappop(loads)
        shards[rank].append(each)
        heapq.heappush(loads, (load + each.flops, rank))
    return shards


def imbalance(shards: Sequence[Sequence[Work]]) -> float:
    """How far the busiest rank is above the mean load, as a share of the mean."""
    loads = [sum(each.flops for each in shard) for shard in shards]
    return max(loads) * len(loads) / sum(loads) - 1


def batch_by_shape(shard: Sequence[Work], most: int, max_memory: int | None) -> list[list[Work]]:
    """Groups of up to `most` whole matrices of one shape that fit in memory together."""
    room = _BATCH_BYTES if max_memory is None else max_memory - PROCESS_BYTES
    batches: list[list[Work]] = []
    open_batches: dict[tuple[int, int], list[Work]] = defaultdict(list)
    for each in shard:
        if each.job.treatment is not Treatment.METHOD or not each.is_whole:
            batches.append([each])
            continue
        batch = open_batches[each.job.shape]
        if not batch or len(batch) >= most or (len(batch) + 1) * each.bytes_held > room:
            batch = open_batches[each.job.shape] = []
            batches.append(batch)
        batch.append(each)
    return batches
