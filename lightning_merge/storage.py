"""Versioned JSON records, and files that appear under their final name only when complete."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

from lightning_merge.errors import UserError, first_line, require

FORMAT_VERSION = 1

Record = TypeVar("Record")

_FAILED_WRITE = re.compile(r"\(os error \d+\)|PytorchStreamWriter failed|inline_container")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read as JSON: {error}. Restore or fix the file.") from error
    require(isinstance(content, dict), f"{path} must hold a JSON object. Restore or fix the file.")
    return content


def check_version(record: dict[str, Any], origin: object) -> dict[str, Any]:
    version = record.get("format_version")
    require(isinstance(version, int), f"{origin} has no format_version, so lightning_merge did not write it.")
    require(
        record["format_version"] <= FORMAT_VERSION,
        f"{origin} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
        "Upgrade lightning_merge.",
    )
    return record


def read_record(path: Path) -> dict[str, Any]:
    return check_version(read_json(path), path)


def parse_record(record: dict[str, Any], schema: type[Record], origin: object) -> Record:
    """Checks a record against its TypedDict. Keys that the schema does not name are kept."""
    import pydantic

    try:
        pydantic.TypeAdapter(schema).validate_python(check_version(record, origin), strict=True)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise UserError(f"{origin} is damaged at '{place}': {first['msg'].lower()}. Restore the file.") from error
    return cast(Record, record)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with staged_file(path) as staged:
        staged.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, **record})


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a full disk or a missing permission into a message."""
    try:
        yield
    except Exception as error:
        # safetensors, tokenizers and torch report a failed write with error classes of their own.
        failed_write = isinstance(error, OSError) or _FAILED_WRITE.search(str(error))
        if not failed_write or isinstance(error, UserError | InterruptedError):
            raise
        raise UserError(
            f"Cannot write {path}: {getattr(error, 'strerror', None) or first_line(error)}. "
            "Fix that and run the same command again; finished work is kept."
        ) from error


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    staged = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield staged
            staged.replace(path)
        finally:
            staged.unlink(missing_ok=True)


def cache_folder(*parts: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightning_merge"
    return Path(os.environ.get("LIGHTNING_MERGE_CACHE") or default).joinpath(*parts)
