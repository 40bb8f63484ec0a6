"""The one reader of users' tables: rows of text cells, streamed, whatever the file's format."""

import csv
import gzip
import json
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from lightning_merge.errors import UserError, first_line, require, unknown
from lightning_merge.tables import excel, records

MAX_CELL_CHARACTERS = 10_000_000
DELIMITED = (".csv", ".tsv", ".txt", ".tab")
WORKBOOKS = (".xlsx", ".xlsm")
FORMATS = (*DELIMITED, ".jsonl", ".ndjson", ".json", ".parquet", *WORKBOOKS, ".smi", ".sdf")

BROKEN_TEXT = "the text holds half of a Unicode character (a lone surrogate)"

_HEADER_WITHIN_LINES = 20
_NO_DELIMITER = "\x1f"
_SURROGATE = re.compile("[\ud800-\udfff]")
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')

csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))


class MissingColumn(UserError):
    """A table lacks a column that was asked for."""


class Row(NamedTuple):
    line: int
    cells: list[str]
    error: str = ""
    readable: bool = True  # if not, the cells are empty and only the error counts


class _Header(NamedTuple):
    number: int
    delimiter: str
    cells: list[str]
    found: int  # of the wanted columns
    filled: int


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != "\t"), [])


def _is_title(first: _Header, second: _Header, lines: Sequence[str]) -> bool:
    """Whether a lone cell that spells a column's name only heads a wider table, whose real header is `second`."""
    above, below = (
        [_split(line, second.delimiter) for line in part if line.strip()]
        for part in (lines[: second.number], lines[second.number + 1 :])
    )
    only_titles_above = all(sum(bool(cell.strip()) for cell in cells) <= 1 for cells in above)
    as_wide = sum(len(cells) == len(second.cells) for cells in below)
    return first.filled == 1 < second.filled and only_titles_above and 2 * as_wide > len(below)


def simplify(name: str) -> str:
    """A column's name, without its case, spaces or separators."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold() or name


def find_column(columns: Sequence[str], name: str) -> list[int]:
    exact = [index for index, column in enumerate(columns) if column.strip() == name]
    return exact or [index for index, column in enumerate(columns) if simplify(column) == simplify(name)]


class Table:
    """A file with the `wanted` columns. They also tell where the header is, and what separates the cells."""

    def __init__(
        self, path: str | Path, wanted: Sequence[str], header: Sequence[str] | None = None, quoted: bool = True
    ) -> None:
        self.path = Path(path).expanduser()
        require(self.path.is_file(), f"{path} is not a file. Check the path.")
        self.format = Path(self.path.name.lower().removesuffix(".gz")).suffix
        require(
            self.format in FORMATS,
            f"{path} is not a table that can be read. Save it as one of {', '.join(FORMATS)}; any may end in .gz.",
        )
        self.delimiter = "," if self.format == ".csv" else "\t"
        self.quoted, self._skip = quoted, 0
        self._whole_lines = False  # in a file of one column, a comma is text
        with self._reading():
            self.columns = list(header) if header else self._find_header(wanted)
        self.wanted = [self.index(name) for name in wanted]

    def index(self, name: str) -> int:
        matches = find_column(self.columns, name)
        if not matches:
            raise MissingColumn(str(unknown(f"column in {self.path}:", name, self.columns)))
        require(len(matches) == 1, f"{self.path} has {len(matches)} columns named '{name}'. Rename all but one.")
        return matches[0]

    def __iter__(self) -> Iterator[Row]:
        """The rows to learn from: not the empty ones, nor the header where joined files repeat it."""
        repeats_header = self.format in DELIMITED + WORKBOOKS
        for row in self.every_row():
            is_empty = row.readable and not "".join(row.cells).strip()
            if not is_empty and not (repeats_header and row.cells == self.columns):
                yield row

    def every_row(self) -> Iterator[Row]:
        with self._reading():
            for line, cells in self._cells():
                if isinstance(cells, str):
                    yield Row(line, [""] * len(self.columns), cells, readable=False)
                else:
                    yield self._fit(line, cells)

    def _cells(self) -> Iterator[tuple[int, list[str] | str]]:
        if self.format in WORKBOOKS:
            return self._sheet_rows()
        return self._delimited_rows() if self.format in DELIMITED else self._record_rows()

    def _fit(self, line: int, cells: list[str]) -> Row:
        width, error = len(self.columns), ""
        if len(cells) == width:
            return Row(line, cells)
        if any(cell.strip() for cell in cells[width:]):
            error = f"{len(cells)} cells under {width} columns; put quotes around a cell that holds {self.delimiter!r}"
            cells = [*cells[: width - 1], self.delimiter.join(cells[width - 1 :])]
        elif len(cells) <= max(self.wanted, default=-1):
            error = f"{len(cells)} cells under {width} columns"
        return Row(line, cells[:width] + [""] * (width - len(cells)), error)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError as error:
            raise UserError(
                f"{self.path} is not UTF-8 text. Save it again as UTF-8 (in Excel: 'CSV UTF-8')."
            ) from error
        except (OSError, EOFError, ValueError, csv.Error, zlib.error) as error:
            raise UserError(f"{self.path} cannot be read as {self.format}: {first_line(error)}") from error

    def open(self, mode: str = "rt") -> IO[Any]:
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        return opener(self.path, mode, **({"encoding": "utf-8-sig", "newline": ""} if mode == "rt" else {}))

    def _find_header(self, wanted: Sequence[str]) -> list[str]:
        if self.format in WORKBOOKS:
            return self._find_sheet(wanted)
        if self.format not in DELIMITED:
            return self._record_columns(wanted)
        with self.open() as handle:
            lines = list(islice(handle, _HEADER_WITHIN_LINES))
        candidates = [self._as_header(number, line, wanted) for number, line in enumerate(lines) if line.strip()]
        require(any(each.filled for each in candidates), f"{self.path} is empty.")
        fitting = [each for each in candidates if each.found == len(wanted) and each.filled]
        if not fitting:  # the nearest line, so that the error can list its columns
            header = max(candidates, key=lambda each: (each.found, each.filled))
        else:
            header = fitting[1] if fitting[1:] and _is_title(fitting[0], fitting[1], lines) else fitting[0]
        self._skip, self.delimiter = header.number + 1, header.delimiter
        cells = list(header.cells)
        self._whole_lines = len(cells) == 1
        while not cells[-1].strip():
            cells.pop()
        return cells

    def _as_header(self, number: int, line: str, wanted: Sequence[str]) -> _Header:
        """A line, split by the delimiter under which it looks most like the header."""
        readings = []
        for delimiter in dict.fromkeys([self.delimiter, *",\t;|"]):
            cells = _split(line, delimiter)
            found = sum(bool(find_column(cells, name)) for name in wanted)
            readings.append(_Header(number, delimiter, cells, found, sum(bool(cell.strip()) for cell in cells)))
        return max(readings, key=lambda each: (each.found, each.filled))

    def _has_stray_quotes(self) -> bool:
        """Tab-separated files often use no quoting at all: every line is one row, and a quote is just a character."""
        stray = False
        with self.open() as handle:
            for line in islice(handle, self._skip, None):
                cells = line.rstrip("\r\n").split("\t")
                if line.strip() and len(cells) < len(self.columns):
                    return False
                stray = stray or any('"' in cell and not _QUOTED_CELL.fullmatch(cell) for cell in cells)
        return stray

    def _delimited_rows(self) -> Iterator[tuple[int, list[str] | str]]:
        tabs = self.delimiter == "\t"
        quoted = self.quoted and not (tabs and self._has_stray_quotes())
        with self.open() as handle:
            last_line = ""
            reader = csv.reader(
                (last_line := each for each in islice(handle, self._skip, None)),
                delimiter=_NO_DELIMITER if self._whole_lines else self.delimiter,
                quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
                skipinitialspace=not tabs,
                strict=True,
            )
            line = self._skip + 1
            try:
                for cells in reader:
                    if len(cells) > 1 or (cells and last_line.strip()):  # a wholly blank line is no row
                        yield line, [cell.replace("\r\n", "\n") for cell in cells]
                    line = self._skip + reader.line_num + 1
            except csv.Error as error:
                raise UserError(
                    f'{self.path}, line {line}: {error}. A cell that starts with " must end with one, double any inside, '
                    f"and hold at most {MAX_CELL_CHARACTERS:,} characters."
                ) from error

    def _find_sheet(self, wanted: Sequence[str]) -> list[str]:
        """The header of the one sheet that has the wanted columns, or else the nearest, so that the error can list it."""

        def fit(cells: list[str]) -> tuple[int, bool]:
            return sum(bool(find_column(cells, name)) for name in wanted), sum(map(bool, cells)) > 1

        headers = {
            sheet: max(enumerate(rows), key=lambda numbered: fit(numbered[1]))
            for sheet, rows in excel.first_rows(self.open, _HEADER_WITHIN_LINES).items()
            if any(map(any, rows))
        }
        require(headers, f"{self.path} is empty.")
        fitting = [sheet for sheet, (_, cells) in headers.items() if fit(cells)[0] == len(wanted)]
        require(
            len(fitting) < 2,
            f"{self.path} has these columns on {len(fitting)} sheets: {', '.join(fitting)}. Hide or delete all but one.",
        )
        self._sheet = max(headers, key=lambda sheet: fit(headers[sheet][1]))
        number, cells = headers[self._sheet]
        self._skip = number + 1
        return cells[: max((index + 1 for index, cell in enumerate(cells) if cell), default=0)]

    def _sheet_rows(self) -> Iterator[tuple[int, list[str] | str]]:
        width = len(self.columns)
        for line, cells in islice(excel.sheet_rows(self.open, self._sheet), self._skip, None):
            if any(cells):  # a sheet's formatting often runs far past its data
                yield line, (cells + [""] * width)[:width]

    def _records(self, smiles_column: str) -> Iterable[tuple[int, dict[str, Any] | str]]:
        """Rows of the formats that name their fields. A string stands for a row that cannot be read."""
        if self.format in (".smi", ".sdf"):
            reader = records.smiles_lines if self.format == ".smi" else records.sdf_records
            return reader(self.open, smiles_column)
        return records.parquet_records(self.open) if self.format == ".parquet" else records.json_records(self.open)

    def _record_columns(self, wanted: Sequence[str]) -> list[str]:
        self._smiles_column = wanted[0] if wanted else "smiles"
        columns: dict[str, None] = {}
        hint = " JSON needs one object per line, or one array of objects." if "json" in self.format else ""
        # Any record may bring a new field, except in Parquet.
        for _, record in islice(self._records(self._smiles_column), 1 if self.format == ".parquet" else None):
            columns.update(dict.fromkeys(record) if isinstance(record, dict) else {})
        require(columns, f"{self.path} holds no row that can be read as {self.format}." + hint)
        return list(columns)

    def _record_rows(self) -> Iterator[tuple[int, list[str] | str]]:
        for line, record in self._records(self._smiles_column):
            yield line, record if isinstance(record, str) else [_text(record.get(column)) for column in self.columns]


def is_broken_text(text: str) -> bool:
    """JSON can spell half of a character, such as \\ud83d, which no tokenizer or file takes."""
    return not text.isascii() and _SURROGATE.search(text) is not None


def _text(value: Any) -> str:
    if value is None or value != value:
        return ""
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, bool | list | dict) else str(value)


def first_table(path: str | Path, choices: Iterable[Sequence[str]]) -> tuple[Table, int]:
    """The file with the first of several choices of columns that it has, and that choice's number."""
    errors = []
    for number, wanted in enumerate(choices):
        try:
            return Table(path, wanted), number
        except MissingColumn as error:
            errors.append(error)
    raise errors[0]
