"""The work of `predict`: a table in, and the same table with answers out, a chunk of rows at a time."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from lightning_merge.errors import UserError, require, warn
from lightning_merge.reporting import note, progress
from lightning_merge.serving.model import MultiTaskModel
from lightning_merge.tables.table import Row, Table
from lightning_merge.tables.writing import csv_writer
from lightning_merge.tasks.catalog import dataset_of, find_built_in
from lightning_merge.tasks.dataset import Dataset

_CHUNK_ROWS = 4096


class TablePredictor:
    """Answers with one task or, where all tasks read the same inputs, with every task."""

    def __init__(
        self, model: MultiTaskModel, origin: str, task: str | None, path: str, inputs: list[str] | None
    ) -> None:
        self.model, self.is_single = model, bool(task) or len(model.tasks) == 1
        require(
            self.is_single or model.modality.tasks_share_inputs,
            f"{origin} has the tasks {', '.join(model.tasks)}. Choose one with --task.",
        )
        self.tasks = {name: model.definition(name) for name in ([task] if task else model.tasks)}
        self.table = self._open_table(path, inputs)
        self.counts: Counter[str] = Counter()

    def _open_table(self, path: str, inputs: list[str] | None) -> Table:
        name, first = next(iter(self.tasks.items()))
        if inputs:
            wanted = (len(first.inputs),) if first.inputs else (1, 2)
            require(
                len(inputs) in wanted,
                f"'{name}' reads {' or '.join(map(str, wanted))} columns, and --inputs has {len(inputs)}.",
            )
            return Table(path, inputs)
        dataset = dataset_of(first) if first.inputs else find_built_in(name) or Dataset()
        errors = []
        for columns in dict.fromkeys([*(task.inputs for task in self.tasks.values()), *first.modality.usual_inputs]):
            try:
                return dataset.table(replace(first, name=name, inputs=columns, labels=()), path)
            except UserError as error:
                errors.append(str(error))
        raise UserError(errors[0] + (" Name the input columns with --inputs." if "column" in errors[0] else ""))

    def write(self, path: Path, batch_size: int) -> None:
        added = [
            column if self.is_single else f"{name}:{column}"
            for name, task in self.tasks.items()
            for column in task.answer_columns
        ] + ["error"]
        rows = self.table.every_row()
        with csv_writer(path) as write, progress("Predicting", unit=" rows") as bar:
            write([*(f"input:{column}" if column in added else column for column in self.table.columns), *added])
            while chunk := list(islice(rows, _CHUNK_ROWS)):
                for cells in self._answer(chunk, batch_size):
                    write(cells)
                bar.update(len(chunk))
        if self.counts["errors"]:
            warn(
                f"{self.counts['errors']} of {self.counts['rows']} rows have no prediction. The error column says why."
            )
        if self.counts["cut"]:
            note(f"Cut {self.counts['cut']} of {self.counts['rows']} texts to the length limit.")

    def _answer(self, chunk: list[Row], batch_size: int) -> Iterator[list[object]]:
        inputs = [tuple("" if row.error else row.cells[index] for index in self.table.wanted) for row in chunk]
        examples = self.model.encode(next(iter(self.tasks)), inputs)
        results = [(task, self.model.run(name, examples, batch_size)) for name, task in self.tasks.items()]
        self.counts.update(rows=len(chunk), cut=examples.truncated)
        for index, row in enumerate(chunk):
            error = row.error or next((result.errors[index] for _, result in results if index in result.errors), "")
            self.counts["errors"] += bool(error)
            cells: list[object] = [*row.cells]
            for task, result in results:
                cells += [""] * len(task.answer_columns) if error else task.answer_cells(result.values[index].tolist())
            yield [*cells, error]
