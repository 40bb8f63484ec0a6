"""Turns chunks of a table's rows into rows with answers, in this process or in one for each core."""

import io
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import redirect_stderr
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_merge.errors import UserError
from lightning_merge.process import tune_process
from lightning_merge.serving.model import MultiTaskModel
from lightning_merge.tables.columns import Inputs
from lightning_merge.tables.table import Row
from lightning_merge.tasks.task import Task

_IDLE_SECONDS = 60  # then a worker ends, even if its parent was killed


class Answered(NamedTuple):
    rows: list[Any]
    counts: Counter[str]  # of rows, errors and cut texts


@dataclass
class ChunkAnswerer:
    tasks: Mapping[str, Task]
    input_columns: Mapping[str, list[int]]  # each task's
    widths: Mapping[str, int]  # how many cells each task adds
    render: Callable[[list[object]], Any]  # from a row's cells to what is written
    batch_size: int
    probabilities: bool
    domain: bool

    def __call__(self, model: MultiTaskModel, chunk: list[Row]) -> Answered:
        results = model.answer(self._inputs(chunk), self.batch_size, self.probabilities, self.domain, as_cells=True)
        answered = Answered([], Counter(rows=len(chunk), cut=max(each.truncated for each in results.values())))
        for index, row in enumerate(chunk):
            error = row.error or next((each.errors[index] for each in results.values() if index in each.errors), "")
            answered.counts["errors"] += bool(error)
            cells: list[object] = [*row.cells]
            for name, each in results.items():
                cells += [""] * self.widths[name] if index in each.errors else each.answers[index]
            answered.rows.append(self.render([*cells, error]))
        return answered

    def _inputs(self, chunk: list[Row]) -> dict[str, list[Inputs]]:
        """Tasks that read the same get the same list, so that it is encoded once."""
        inputs: dict[str, list[Inputs]] = {}
        for name, task in self.tasks.items():
            columns = self.input_columns[name]
            own = [task.read_inputs(tuple(["" if row.error else row.cells[at] for at in columns])) for row in chunk]
            inputs[name] = next((other for other in inputs.values() if other == own and not task.per_token), own)
        return inputs

    def in_workers(
        self, open_model: Callable[[], MultiTaskModel], chunks: Iterable[list[Row]], workers: int
    ) -> Iterator[Answered]:
        """In order. Each worker has one thread and its own copy of the model, and only a few chunks wait at a time."""
        from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor

        one_thread = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        pool = ProcessPoolExecutor(workers, timeout=_IDLE_SECONDS, env=one_thread)
        waiting: deque[Future[Answered]] = deque()
        try:
            for chunk in chunks:
                waiting.append(pool.submit(_answer, self, open_model, chunk))
                if len(waiting) > workers + 1:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        except BrokenProcessPool as error:
            raise UserError(
                f"One of predict's {workers} worker processes died, perhaps for lack of memory. "
                "Set OMP_NUM_THREADS to use fewer."
            ) from error
        finally:
            pool.shutdown(kill_workers=bool(waiting))


_opened: list[MultiTaskModel] = []  # a worker's model


def _answer(answerer: ChunkAnswerer, open_model: Callable[[], MultiTaskModel], chunk: list[Row]) -> Answered:
    with redirect_stderr(io.StringIO()):  # the parent shows the progress
        if not _opened:
            tune_process()
            _opened.append(open_model())
        return answerer(_opened[0], chunk)
