"""Writes a study's record as HTML, Markdown, CSV and TensorBoard's HParams."""

import io
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from lightning_merge.storage import staged_file
from lightning_merge.studies.design import MEANS
from lightning_merge.studies.report.outline import Chart, outline
from lightning_merge.studies.report.pages import Part, Picture, html_page, markdown_page
from lightning_merge.studies.report.tables import Line, all_lines
from lightning_merge.tables.writing import csv_writer

_PAGE_DPI = 96
_COSTS = ("seconds", "processor_seconds", "memory", "gpu_memory")
_SIZES = ("needs", "shared_parameters", "task_parameters", "task_bytes", "weight_movement")


def write_report(folder: Path, results: Mapping[str, Any]) -> None:
    _write_pages(folder, results)
    records = [
        _flatten(line, split, list(results["experts"])) for line in all_lines(results) for split in _splits(line)
    ]
    with csv_writer(folder / "report.csv") as write:
        write(records[0])
        for record in records:
            write(record.values())
    _write_hparams(folder / "logs" / "hparams", results)


def _write_pages(folder: Path, results: Mapping[str, Any]) -> None:
    for old in folder.glob("figures/figure-*.png"):
        if old.stem.removeprefix("figure-").isdigit():
            old.unlink()
    parts: list[Part] = []
    for block in outline(results):
        count = sum(isinstance(part, Picture) for part in parts)
        parts.append(_draw(block, folder, f"figures/figure-{count + 1}.png") if isinstance(block, Chart) else block)
    for name, render in (("report.html", html_page), ("report.md", markdown_page)):
        with staged_file(folder / name) as staged:
            staged.write_text(render(results["title"], parts), encoding="utf-8")


def _draw(chart: Chart, folder: Path, path: str) -> Picture:
    png = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the table beside it has the same names
        chart.figure.savefig(png, dpi=1.5 * _PAGE_DPI)
    with staged_file(folder / path) as staged:
        staged.write_bytes(png.getvalue())
    return Picture(chart.caption, path, png.getvalue(), round(chart.figure.get_figwidth() * _PAGE_DPI))


def _splits(line: Line) -> list[str | None]:
    return [split for split in ("test", "selection") if line.variant[split]] or [None]


def _flatten(line: Line, split: str | None, tasks: list[str]) -> dict[str, Any]:
    scores = line.variant[split] if split else {"seeds": [], "spread": {}, "tasks": {}}
    record: dict[str, Any] = {"row": line.name, "variant": line.label, "split": split, "seeds": len(scores["seeds"])}
    for key in MEANS:
        record |= {key: scores.get(key), f"{key}_spread": scores["spread"].get(key)}
    for key in ("score", "normalized"):
        record |= {f"{task}/{key}": scores["tasks"].get(task, {}).get(key) for task in tasks}
    record |= {key: (line.variant["cost"] or {}).get(key) for key in _COSTS}
    record |= {key: (line.variant["model"] or {}).get(key) for key in _SIZES}
    return record | {"error": line.variant["error"]}


def _write_hparams(folder: Path, results: Mapping[str, Any]) -> None:
    """TensorBoard takes its columns from one run, so every run names them all."""
    for old in folder.glob("*/events.out.tfevents.*"):
        old.unlink()
        with suppress(OSError):
            old.parent.rmdir()
    lines = [line for line in all_lines(results) if line.test or line.variant["selection"]]
    keys = dict.fromkeys((key for line in lines for key in line.variant["settings"]), "")
    names = [(split, key) for split in ("test", "selection") for key in MEANS]
    for index, line in enumerate(lines):
        settings = {key: str(value) for key, value in line.variant["settings"].items()}
        metrics = {f"{split}/{key}": (line.variant[split] or {}).get(key) for split, key in names}
        metrics |= {
            "seconds": line.variant["cost"]["seconds"],
            "task_parameters": line.variant["model"]["task_parameters"],
        }
        with SummaryWriter(str(folder / str(index))) as board:
            board.add_hparams(
                {"row": line.name, "needs": line.variant["model"]["needs"], **keys, **settings},
                {name: float("nan") if value is None else value for name, value in metrics.items()},
                run_name=".",
            )
