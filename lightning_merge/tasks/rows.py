"""A task's examples in memory."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor

from lightning_merge.errors import UserError, require
from lightning_merge.reporting import note
from lightning_merge.tables.labels import Cells, parse_binary, parse_classes, parse_numbers
from lightning_merge.tables.table import Table
from lightning_merge.tasks.task import Task

Inputs = tuple[str, ...]

_TOTALS = ("total", "totals", "total:", "grand total", "sum")


@dataclass(frozen=True)
class Rows:
    inputs: list[Inputs]
    targets: Tensor  # (rows, labels), NaN where unlabelled

    @classmethod
    def unlabelled(cls, inputs: list[Inputs]) -> "Rows":
        return cls(inputs, torch.empty(len(inputs), 0))

    def __len__(self) -> int:
        return len(self.inputs)

    def take(self, indices: Sequence[int]) -> "Rows":
        return Rows([self.inputs[index] for index in indices], self.targets[list(indices)])

    def first(self, count: int | None) -> "Rows":
        return Rows(self.inputs[:count], self.targets[:count])

    def sample(self, count: int | None, seed: int) -> "Rows":
        if count is None or count >= len(self):
            return self
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        return self.take(sorted(order[:count].tolist()))

    def labelled(self) -> "Rows":
        return self.take((~self.targets.isnan()).any(1).nonzero()[:, 0].tolist())

    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(json.dumps(self.inputs).encode() + self.targets.numpy().tobytes())

    def split_off(self, count: int) -> tuple["Rows", "Rows"]:
        """(rest, about `count` rows), chosen by the text's hash: no seed or row order changes it, and repeats stay together."""
        keys = [
            xxhash.xxh3_64_intdigest(" ".join(" ".join(inputs).casefold().split()).encode(errors="surrogatepass"))
            for inputs in self.inputs
        ]
        cutoff = max(sorted(keys)[: max(1, count)], default=0)
        return (
            self.take([index for index, key in enumerate(keys) if key > cutoff]),
            self.take([index for index, key in enumerate(keys) if key <= cutoff]),
        )


def read_columns(table: Table, inputs: int, skip_broken: bool = False) -> tuple[list[Inputs], list[Cells]]:
    """The table's wanted columns: the first `inputs` of them row by row, and the others column by column."""
    rows, broken = [], []
    for row in table:
        if not row.error:
            rows.append((row.line, [row.cells[index] for index in table.wanted]))
        elif skip_broken or table.format == ".sdf":
            broken.append(row.line)
        else:
            raise UserError(f"{table.path}, line {row.line}: {row.error}.")
    if rows and _is_totals_row(row.cells, rows[-1][1][:inputs]):
        note(f"{table.path}: skipped the row of totals at line {rows.pop()[0]}.")
    if broken:
        note(f"{table.path}: skipped {len(broken)} rows that cannot be read, the first at {broken[0]}.")
    require(rows, f"{table.path} has no rows under its header.")
    columns = [[(line, cells[index]) for line, cells in rows] for index in range(inputs, len(table.wanted))]
    return [tuple(cells[:inputs]) for _, cells in rows], list(columns)


def _is_totals_row(cells: Sequence[str], inputs: Sequence[str]) -> bool:
    """A spreadsheet's last row: it starts with Total, and has no input. Its sums would pass for labels."""
    return cells[0].strip().casefold() in _TOTALS and all(cell.strip().casefold() in ("", *_TOTALS) for cell in inputs)


def read_rows(task: Task, table: Table, skip_broken: bool = False) -> Rows:
    """The rows of a table whose wanted columns are the task's inputs and then its labels."""
    inputs, columns = read_columns(table, len(task.inputs), skip_broken)
    targets = []
    for name, cells in zip(task.labels, columns, strict=True):
        if task.objective == "classes":
            targets.append(parse_classes(table, name, cells, task.classes, by_index=task.dataset is not None))
        else:
            targets.append((parse_binary if task.objective == "binary" else parse_numbers)(table, name, cells))
    return Rows(inputs, torch.tensor(targets).T.contiguous()) if targets else Rows.unlabelled(inputs)
