"""Excel workbooks. Formulas are read as the values that Excel last saved for them."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, time
from itertools import islice
from typing import Any

from lightning_merge.extras import require_extra
from lightning_merge.tables.records import Opener


@contextmanager
def _workbook(open_file: Opener) -> Iterator[Any]:
    require_extra("excel", "Reading an Excel workbook")
    from openpyxl import load_workbook

    with open_file("rb") as handle:
        try:
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no data
                workbook = load_workbook(handle, read_only=True, data_only=True)
        except (zipfile.BadZipFile, KeyError) as error:
            raise ValueError("it is damaged, has a password, or is not an .xlsx workbook") from error
        yield workbook


def _rows(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # some programs record a wrong size, which would cut the sheet short
    return ([_text(value) for value in row] for row in sheet.iter_rows(values_only=True))


def _text(value: object) -> str:
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    return "" if value is None else str(value)


def first_rows(open_file: Opener, count: int) -> dict[str, list[list[str]]]:
    """Of each visible sheet."""
    with _workbook(open_file) as workbook:
        visible = (sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible")
        return {sheet.title: list(islice(_rows(sheet), count)) for sheet in visible}


def sheet_rows(open_file: Opener, sheet: str) -> Iterator[tuple[int, list[str]]]:
    with _workbook(open_file) as workbook:
        yield from enumerate(_rows(workbook[sheet]), start=1)
