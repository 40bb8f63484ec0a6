"""The work of `predict`: a table in, and the same table with answers out, a chunk of rows at a time."""

from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch

from lightning_merge.errors import UserError, unknown, warn
from lightning_merge.evaluation.answering import Answered, ChunkAnswerer
from lightning_merge.reporting import note, progress
from lightning_merge.serving.model import NO_ANSWERS, MultiTaskModel
from lightning_merge.serving.opening import StoredModel
from lightning_merge.tables.table import MissingColumn, Row, Table, find_column
from lightning_merge.tables.writing import csv_line, line_writer, sdf_writer
from lightning_merge.tasks.catalog import find_built_in, open_table
from lightning_merge.tasks.task import Task

_CHUNK_ROWS = 4096
_CHUNKS_FOR_WORKERS = 4  # a shorter table is done before they would have started
_MOST_WORKERS = 16


class TablePredictor:
    """Answers with one task, or with every task whose columns the table has."""

    def __init__(self, stored: StoredModel, task: str | None, path: str, inputs: list[str] | None) -> None:
        heads, self.is_single = stored.heads(), bool(task) or len(stored.tasks) == 1
        if task and task not in heads:
            raise unknown("task", task, heads)
        self._stored = stored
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
            else:
                self._add(name, heads[name], path, inputs)
        self.tasks = {name: self.tasks[name] for name in heads if name in self.tasks}
        self.counts: Counter[str] = Counter()

    def _add(self, name: str, head: Task | None, path: str, inputs: list[str] | None) -> None:
        if head is None or head.generates:
            raise UserError(f"Task '{name}' {NO_ANSWERS} Export it instead.")
        if self.tasks and not head.modality.has_tokens:
            self.tasks[name], self._columns[name] = replace(head, name=name, labels=()), self._molecules(head, inputs)
            self.table.wanted = max(self.table.wanted, self._columns[name])  # to notice every short row
            return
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

    def _molecules(self, head: Task, inputs: list[str] | None) -> list[int]:
        """Any task can answer any molecule, whatever its column was called in training. Opening an SD file again would parse it."""
        names = () if inputs or self.table.format in (".smi", ".sdf") else head.input_choices
        found = (find_column(self.table.columns, name) for (name,) in names)
        return next((each for each in found if len(each) == 1), next(iter(self._columns.values())))

    def write(self, model: MultiTaskModel, path: Path, batch_size: int, probabilities: bool, domain: bool) -> None:
        own_columns = {
            name: [
                *model.definition(name).answer_columns(probabilities),
                *(model.domain_columns(name) if domain else ()),
            ]
            for name in self.tasks
        }
        added = [
            column if self.is_single and not (domain and column in own[-2:]) else f"{name}:{column}"
            for name, own in own_columns.items()
            for column in own
        ] + ["error"]
        structures, is_sdf = next(iter(self._columns.values()))[0], path.suffix.lower() == ".sdf"
        writer: Any = sdf_writer(path, self.table, structures) if is_sdf else line_writer(path)
        widths, render = {name: len(own) for name, own in own_columns.items()}, list if is_sdf else csv_line
        answerer = ChunkAnswerer(self.tasks, self._columns, widths, render, batch_size, probabilities, domain)
        kept = [f"input:{column}" if column in added else column for column in self.table.columns]
        with (
            writer as write,
            progress("Predicting", unit=" rows") as bar,
            closing(self._answers(answerer, model)) as chunks,
        ):
            write(render([*kept, *added]))
            for rows, counts in chunks:
                for row in rows:
                    write(row)
                self.counts.update(counts)
                bar.update(len(rows))
        if self.counts["errors"]:
            warn(
                f"{self.counts['errors']} of {self.counts['rows']} rows have no prediction. The error column says why."
            )
        if self.counts["cut"]:
            note(f"Cut {self.counts['cut']} of {self.counts['rows']} texts to the length limit.")

    def _answers(self, answerer: ChunkAnswerer, model: MultiTaskModel) -> Generator[Answered, None, None]:
        """Half the work on molecules is in Python, which only processes can share out."""
        rows, workers = self.table.every_row(), min(torch.get_num_threads(), _MOST_WORKERS)
        chunks: Iterator[list[Row]] = iter(lambda: list(islice(rows, _CHUNK_ROWS)), [])
        if not self.reads_text and workers > 1 and next(model.parameters()).is_cpu:
            first = list(islice(chunks, _CHUNKS_FOR_WORKERS))
            chunks = chain(first, chunks)
            if len(first) == _CHUNKS_FOR_WORKERS:
                yield from answerer.in_workers(self._stored.opener(), chunks, workers)
        yield from (answerer(model, chunk) for chunk in chunks)
