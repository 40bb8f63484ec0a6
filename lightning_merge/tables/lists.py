"""Cells that hold several values: as JSON, or as Python and NumPy print them into a CSV file."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++\.?\d*+""")
_FLAT_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM.pattern})\s*+,?\s*+)*+\]")
_ARRAY = re.compile(r"array\((\[.*?\])(?:,\s*dtype=[^)]*)?\)", re.DOTALL)


def parse_nested(cell: str) -> list[Any] | dict[str, Any] | None:
    """None for a cell that is plain text."""
    cell = cell.strip()
    if not cell.startswith(("[", "{")):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if _FLAT_LIST.fullmatch(cell):  # NumPy writes no commas, and Python would join the strings
            return [ast.literal_eval(item) for item in _ITEM.findall(cell)]
        value = ast.literal_eval(_ARRAY.sub(r"\1", cell))
        return value if isinstance(value, list | dict) else None
    return None


def is_list(cell: str) -> bool:
    return parse_nested(cell) is not None


def parse_items(cell: str, separator: str = r"\s+") -> list[str]:
    """A list's items as text or, for plain text, its parts between matches of `separator`."""
    items = parse_nested(cell)
    if isinstance(items, list):
        return ["" if item is None else str(item) for item in items]
    return [part for each in re.split(separator, cell) if (part := each.strip())]
