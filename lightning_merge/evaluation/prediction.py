"""The work of `predict`: a table in, and the same table with answers out, a chunk of rows at a time."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from lightning_merge.errors import UserError, unknown, warn
from lightning_merge.reporting import note, progress
from lightning_merge.serving.model import NO_ANSWERS, Answers, MultiTaskModel
from lightning_merge.serving.opening import StoredModel
from lightning_merge.tables.columns import Inputs
from lightning_merge.tables.table import MissingColumn, Row, Table
from lightning_merge.tables.writing import csv_writer, sdf_writer
from lightning_merge.tasks.catalog import find_built_in, open_table
from lightning_merge.tasks.task import Task

_CHUNK_ROWS = 4096


class TablePredictor:
    """Answers with one task, or with every task whose columns the table has."""

    def __init__(self, stored: StoredModel, task: str | None, path: str, inputs: list[str] | None) -> None:
        heads, self.is_single = stored.heads(), bool(task) or len(stored.tasks) == 1
        if task and task not in heads:
            raise unknown("task", task, heads)
        self.tasks: dict[str, Task] = {}
        self._columns: dict[str, list[int]] = {}
        problems = {}
        for name in [task] if task else heads:
            try:
                self._add(name, heads[name], path, inputs)
            except UserError as error:
                problems[name] = error
        if not self.tasks:
            raise next(iter(problems.values()))
        first = next(iter(self.tasks.values()))
        self.reads_text = first.modality.has_tokens
        for name, problem in problems.items():
            if self.reads_text:
                note(f"Skipping '{name}'. {problem}")
            else:  # any task can answer any molecule, whatever its column was called in training
                self._add(name, heads[name], path, list(first.inputs))
        self.tasks = {name: self.tasks[name] for name in heads if name in self.tasks}
        self.counts: Counter[str] = Counter()

    def _add(self, name: str, head: Task | None, path: str, inputs: list[str] | None) -> None:
        if head is None or head.generates:
            raise UserError(f"Task '{name}' {NO_ANSWERS} Export it instead.")
        known = None if head.inputs or inputs else find_built_in(name)
        try:
            task, table = open_table(replace(head, name=name), path, inputs, labels=())
        except MissingColumn:
            if known is None:
                raise
            task, table = replace(head, labels=()), open_table(known.task(None), path, labels=())[1]
        if not self.tasks or max(table.wanted) > max(self.table.wanted):  # the one that notices every short row
            self.table: Table = table
        self.tasks[name], self._columns[name] = task, table.wanted

    def write(self, model: MultiTaskModel, path: Path, batch_size: int, probabilities: bool, domain: bool) -> None:
        self._own = {
            name: [
                *model.definition(name).answer_columns(probabilities),
                *(model.domain_columns(name) if domain else ()),
            ]
            for name in self.tasks
        }
        added = [
            column if self.is_single and not (domain and column in own[-2:]) else f"{name}:{column}"
            for name, own in self._own.items()
            for column in own
        ] + ["error"]
        rows, structures = self.table.every_row(), next(iter(self._columns.values()))[0]
        writer = sdf_writer(path, self.table, structures) if path.suffix.lower() == ".sdf" else csv_writer(path)
        with writer as write, progress("Predicting", unit=" rows") as bar:
            write([*(f"input:{column}" if column in added else column for column in self.table.columns), *added])
            while chunk := list(islice(rows, _CHUNK_ROWS)):
                for cells in self._cells(
                    model, chunk, model.answer(self._inputs(chunk), batch_size, probabilities, domain), probabilities
                ):
                    write(cells)
                bar.update(len(chunk))
        if self.counts["errors"]:
            warn(
                f"{self.counts['errors']} of {self.counts['rows']} rows have no prediction. The error column says why."
            )
        if self.counts["cut"]:
            note(f"Cut {self.counts['cut']} of {self.counts['rows']} texts to the length limit.")

    def _inputs(self, chunk: list[Row]) -> dict[str, list[Inputs]]:
        """Tasks that read the same get the same list, so that it is encoded once."""
        inputs: dict[str, list[Inputs]] = {}
        for name, task in self.tasks.items():
            own = [
                task.read_inputs(tuple("" if row.error else row.cells[index] for index in self._columns[name]))
                for row in chunk
            ]
            inputs[name] = next((other for other in inputs.values() if other == own and not task.per_token), own)
        return inputs

    def _cells(
        self, model: MultiTaskModel, chunk: list[Row], results: dict[str, Answers], probabilities: bool
    ) -> Iterator[list[object]]:
        self.counts.update(rows=len(chunk), cut=max(each.truncated for each in results.values()))
        tasks = {name: model.definition(name) for name in results}
        blanks = {name: [""] * len(own) for name, own in self._own.items()}
        for index, row in enumerate(chunk):
            error = row.error or next((each.errors[index] for each in results.values() if index in each.errors), "")
            self.counts["errors"] += bool(error)
            cells: list[object] = [*row.cells]
            for name, each in results.items():
                cells += (
                    blanks[name]
                    if index in each.errors
                    else tasks[name].answer_cells(each.answers[index], probabilities)
                )
            yield [*cells, error]
