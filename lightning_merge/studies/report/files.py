"""Writes a study's record as HTML, Markdown, CSV and TensorBoard's HParams."""

import base64
import io
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.tensorboard import SummaryWriter

from lightning_merge.pages import render
from lightning_merge.storage import staged_file
from lightning_merge.studies.record import MEANS, StudyRecord
from lightning_merge.studies.report.outline import Chart, outline
from lightning_merge.studies.report.tables import ResultLine, all_lines
from lightning_merge.tables.writing import csv_writer

_PAGE_DPI = 96
_COSTS = ("seconds", "processor_seconds", "memory", "gpu_memory")
_SIZES = ("needs", "shared_parameters", "task_parameters", "task_bytes", "weight_movement")


class Picture(NamedTuple):
    caption: str
    path: str  # relative to the report
    png: str  # in base 64
    width: int


def write_report(folder: Path, results: StudyRecord) -> None:
    _write_pages(folder, results)
    records = [
        _flatten(line, split, list(results["experts"])) for line in all_lines(results) for split in _splits(line)
    ]
    with csv_writer(folder / "report.csv") as write:
        write(records[0])
        for record in records:
            write(record.values())
    _write_hparams(folder / "logs" / "hparams", results)


def _write_pages(folder: Path, results: StudyRecord) -> None:
    for old in folder.glob("figures/figure-*.png"):
        if old.stem.removeprefix("figure-").isdigit():
            old.unlink()
    parts: list[Any] = []
    for block in outline(results):
        count = sum(isinstance(part, Picture) for part in parts)
        parts.append(_draw(block, folder, f"figures/figure-{count + 1}.png") if isinstance(block, Chart) else block)
    for name in ("report.html", "report.md"):
        page = render(Path(__file__).with_name(f"{name}.jinja"), title=results["title"], parts=parts)
        with staged_file(folder / name) as staged:
            staged.write_text(page, encoding="utf-8")


def _draw(chart: Chart, folder: Path, path: str) -> Picture:
    png = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the table beside it has the same names
        chart.figure.savefig(png, dpi=1.5 * _PAGE_DPI)
    with staged_file(folder / path) as staged:
        staged.write_bytes(png.getvalue())
    return Picture(
        chart.caption, path, base64.b64encode(png.getvalue()).decode(), round(chart.figure.get_figwidth() * _PAGE_DPI)
    )


def _splits(line: ResultLine) -> list[str | None]:
    return [split for split in ("test", "selection") if line.scores(split)] or [None]


def _flatten(line: ResultLine, split: str | None, tasks: list[str]) -> dict[str, Any]:
    scores = line.scores(split) if split else {"seeds": [], "spread": {}, "tasks": {}}
    record: dict[str, Any] = {"row": line.name, "variant": line.label, "split": split, "seeds": len(scores["seeds"])}
    for key in MEANS:
        record |= {key: scores.get(key), f"{key}_spread": scores["spread"].get(key)}
    for measure in ("score", "normalized"):
        record |= {f"{task}/{measure}": scores["tasks"].get(task, {}).get(measure) for task in tasks}
    record |= {key: line.cost.get(key) for key in _COSTS}
    record |= {key: line.model.get(key) for key in _SIZES}
    return record | {"error": line.variant["error"]}


def _write_hparams(folder: Path, results: StudyRecord) -> None:
    """TensorBoard takes its columns from one run, so every run names them all."""
    for old in folder.glob("*/events.out.tfevents.*"):
        old.unlink()
        with suppress(OSError):
            old.parent.rmdir()
    lines = [line for line in all_lines(results) if line.test or line.scores("selection")]
    keys = dict.fromkeys((key for line in lines for key in line.variant["settings"]), "")
    names = [(split, key) for split in ("test", "selection") for key in MEANS]
    for index, line in enumerate(lines):
        settings = {key: str(value) for key, value in line.variant["settings"].items()}
        metrics = {f"{split}/{key}": line.scores(split).get(key) for split, key in names}
        metrics |= {
            "seconds": line.cost["seconds"],
            "task_parameters": line.model["task_parameters"],
        }
        with SummaryWriter(str(folder / str(index))) as board:
            board.add_hparams(
                {"row": line.name, "needs": line.model["needs"], **keys, **settings},
                {name: float("nan") if value is None else value for name, value in metrics.items()},
                run_name=".",
            )
