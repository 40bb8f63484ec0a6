"""One merge from start to finish. Every rank runs this, on its share of the tensors."""

import copy
import json
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from lightning_merge import defaults
from lightning_merge.checkpoints.checkpoint import Checkpoint, files_of
from lightning_merge.checkpoints.opening import Experts, layout_of, open_checkpoint, open_experts, require_single_model
from lightning_merge.devices import full_precision
from lightning_merge.errors import UserError, require
from lightning_merge.merging.alignability import obstacle_in_method
from lightning_merge.merging.input_hashes import InputHashes
from lightning_merge.merging.journal import Journal
from lightning_merge.merging.layout_cache import CachedLayout
from lightning_merge.merging.output import MergeOutput, weight_writer
from lightning_merge.merging.plan import MergePlan, Treatment
from lightning_merge.merging.schedule import Work, assign, batch_by_shape, check_memory, estimate_work
from lightning_merge.merging.worker import Worker, problems
from lightning_merge.methods import DEFAULT_METHOD, MethodChoice, build_method, describe_method
from lightning_merge.methods.base import MergeMethod
from lightning_merge.methods.task_vectors import TaskVectors
from lightning_merge.outputs import OutputFolder
from lightning_merge.ownership import OutputKind
from lightning_merge.reporting import note, progress
from lightning_merge.settings import parse_bytes
from lightning_merge.storage import writing
from lightning_merge.store.merged import is_merged
from lightning_merge.store.record import ConfigRecord, read_merge_record
from lightning_merge.training.ranks import Ranks
from lightning_merge.version import VERSION

_GPU_BATCH = 16


class MergeRun:
    def __init__(
        self,
        base: str | Path | Checkpoint,
        experts: Experts | Mapping[str, Checkpoint],
        out: str | Path,
        method: MethodChoice = DEFAULT_METHOD,
        *,
        others: str | None = None,
        exclude: Sequence[str] | None = None,
        dtype: str | None = None,
        own_poolers: bool = False,
        max_memory: int | str | None = None,
        max_shard_size: int | str = defaults.SHARD_SIZE,
        overwrite: bool = False,
        trust_remote_code: bool = False,
        first_stage: bool = False,
        add_files: Callable[[Path], None] | None = None,
    ) -> None:
        self.method = build_method(method)
        require(
            first_stage or self.method.needs == "no data",
            f"{describe_method(self.method)['name']} needs {self.method.needs}, so only the merge command can run it.",
        )
        self._max_memory = None if max_memory is None else parse_bytes(max_memory, "--max_memory")
        self._shard_bytes = parse_bytes(max_shard_size, "--max_shard_size")
        self._add_files = add_files
        self._cached: CachedLayout | None = None
        if isinstance(base, Checkpoint):  # from a recipe, with its experts
            layout = layout_of(base, cast(dict[str, Checkpoint], experts))
        elif first_stage:  # what follows needs the inputs' architectures
            origin = open_checkpoint(base, trust_remote_code=trust_remote_code)
            require_single_model(origin)
            layout = layout_of(origin, open_experts(cast(Experts, experts), origin, trust_remote_code))
        else:
            self._cached = CachedLayout(base, cast(Experts, experts), dtype, trust_remote_code)
            layout = self._cached.layout
        self.method.check(list(layout.experts))
        self.folder = OutputFolder(out, OutputKind.MERGED, overwrite, files_of([layout.base, *layout.experts.values()]))
        exclude = [exclude] if isinstance(exclude, str) else list(exclude or ())
        self.plan = MergePlan(layout, self.method, others, exclude, dtype, own_poolers)
        if len(layout.experts) > 1 and self._cached and self._cached.can_align and not obstacle_in_method(self.method):
            note("These experts can be aligned: --align recovers most of what a merge loses, and needs no data.")
        if len(layout.experts) > 1 and not own_poolers and layout.shared_pooler():
            note(
                "The tasks will share one pooler. --own_poolers stores one for each, which can keep much more of them."
            )
        self.work = self.work_on(torch.device("cpu"))
        check_memory(self.work, self._max_memory)
        config = {"method": describe_method(self.method), "others": others, "exclude": exclude, "dtype": dtype}
        self.config: ConfigRecord = json.loads(json.dumps(config, default=str)) | (
            {"own_poolers": True} if own_poolers else {}
        )
        self._output: MergeOutput | None = None
        self._worker: Worker | None = None

    def work_on(self, device: torch.device) -> list[Work]:
        settings = self.method, len(self.plan.experts), self._max_memory, device.type == "cuda"
        return [estimate_work(job, *settings) for job in self.plan.jobs]

    @property
    def reads_once(self) -> bool:
        """Whether the method takes about as long as reading the inputs, and needs no pass over them first."""
        method = self.method
        return not (method.matrices_only or method.whole_matrices) and type(method).survey is MergeMethod.survey

    def steps(self, ranks: Ranks, device: torch.device) -> Generator[int, None, None]:
        """The whole merge. It pauses before each step and before the end, and yields how many steps are left."""
        try:
            count = self.start(ranks, device)
            for index in range(count):
                yield count - index
                self.step(index)
            yield 0
            self.finish()
        finally:
            self.abandon()

    def is_done(self) -> bool:
        """Whether the output folder holds this very merge: of the same weights, with the same settings and release."""
        if not is_merged(self.folder.path):
            return False
        record = read_merge_record(self.folder.path)
        stored = [(name, each["hash"]) for name, each in (("", record["base"]), *record["experts"].items())]
        wanted = [(name, each.digest()) for name, each in (("", self.plan.base), *self.plan.experts.items())]
        return (stored, record["config"], record["versions"]["lightning_merge"]) == (wanted, self.config, VERSION)

    def run_alone(self) -> None:
        """On the CPU, without a Trainer."""
        for _ in self.steps(Ranks(), torch.device("cpu")):
            pass

    def start(self, ranks: Ranks, device: torch.device) -> int:
        """Checks the inputs, finds earlier work and takes a share of the rest. Returns this rank's number of steps."""
        self._ranks, self._device = ranks, device
        self._started = time.perf_counter()
        self._failure: UserError | None = None
        ranks.on_first(self.folder.acquire)
        self.work, self._hashes = self.work_on(device), InputHashes(self.plan, ranks, self.reads_once)
        folder, done = ranks.on_first(self._open_output)
        self._journal = Journal(folder)
        method = copy.deepcopy(self.method)  # a survey leaves state behind
        method.survey(self._sweep)
        self._worker = Worker(self.plan, method, weight_writer(self._journal, self.plan, self._shard_bytes), device)
        most = _GPU_BATCH if method.batched and device.type != "cpu" else 1
        shard = self._shard([work for work in self.work if work.job.key not in done])
        self._batches = batch_by_shape(shard, most, self._max_memory)
        return len(self._batches)

    def _shard(self, work: Sequence[Work]) -> list[Work]:
        return assign(work, self._ranks.count)[self._ranks.index]

    def _open_output(self) -> tuple[Path, set[str]]:
        with writing(self.folder.path):
            self._output = MergeOutput(self.folder, self.plan, self.work, self.config, self._hashes, self._shard_bytes)
            if self._add_files is not None:
                self._add_files(self._output.journal.model)
        if self._cached is not None:
            self._cached.remember(self.plan.dtype)
        return self._output.journal.folder, self._output.done

    def _sweep(self, statistic: Callable[[TaskVectors], Tensor]) -> Tensor:
        def surveyed(work: Work) -> list[Tensor]:
            with suppress(torch.OutOfMemoryError):
                return [statistic(each).cpu() for each in problems(self.plan, work, self._device)]
            return surveyed(work.halved(self._device))

        def sweep_share() -> Tensor | int:
            shard = self._shard([work for work in self.work if work.job.treatment is Treatment.METHOD])
            values = (value for work in progress("Surveying", shard) for value in surveyed(work))
            return sum(value.double() if value.is_floating_point() else value for value in values)

        with self._full_precision():
            return torch.as_tensor(sum(self._ranks.on_all(sweep_share)))

    @contextmanager
    def _full_precision(self) -> Iterator[None]:
        # A Trainer's mixed precision, or TF32, would silently round the task vectors.
        with torch.no_grad(), full_precision(self._device):
            yield

    def step(self, index: int) -> None:
        if self._worker is None or self._failure is not None or index >= len(self._batches):
            return
        try:
            with self._full_precision(), writing(self.folder.path):
                for upcoming in self._batches[index + 1 : index + 2]:
                    self._worker.prefetch(upcoming)
                for entry in self._worker.run(self._batches[index], is_last=index + 1 == len(self._batches)):
                    self._journal.append(self._ranks.index, entry | self._hashes.of_tensor(entry["key"]))
                if self._output is not None:
                    self._output.follow()
        except UserError as error:
            self._failure = error  # raised at the end, where the other ranks can hear it

    def finish(self) -> None:
        self._ranks.on_all(self._raise_failure)
        self._ranks.on_first(self._publish)

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _publish(self) -> None:
        assert self._output is not None
        seconds = time.perf_counter() - self._started
        with writing(self.folder.path):
            self._output.finish(
                self.method, {"seconds": seconds, "ranks": self._ranks.count, "device": self._device.type}
            )
        self._output = None

    def abandon(self) -> None:
        """Releases the lock on --out. Finished tensors stay in the staging folder, for the next run."""
        if self._worker is not None:
            self._worker.close()
        if self._output is not None:
            with suppress(OSError):  # a full disk has been reported already
                self._output.monitor.close()
            self._output = None
        self.folder.release()
