"""The report's headings, paragraphs, tables and charts in order, for the HTML and Markdown templates."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lightning_merge.studies.record import StudyRecord
from lightning_merge.studies.report import charts
from lightning_merge.studies.report.tables import (
    ResultLine,
    Table,
    all_lines,
    cost_table,
    expert_table,
    gap_table,
    number,
    score_table,
    selection_table,
    tested_lines,
)

_MOST_BARS = 40
_HOW_TO_READ = (
    "Scores are in percent, except errors such as RMSE. Kept is a task's score over its expert's, on the same rows. "
    "± is the standard deviation over seeds. Every choice of a setting was made on the selection split, and a sweep on the "
    "test split is there to look at, not to choose from. A model's cost covers each step that made it, without Python's start-up "
    "and without scoring. Processor time and memory are those of the first rank. Parameters per task are those stored "
    "beside the shared backbone."
)


class Heading(NamedTuple):
    text: str


class Chart(NamedTuple):
    caption: str
    figure: Any


Block = Heading | Chart | Table | str


def outline(results: StudyRecord) -> Iterator[Block]:
    yield f"{len(results['experts'])} experts of {results['base']}, merged with lightning_merge {results['version']}."
    yield from _recommendation(results)
    if (gaps := gap_table(results)).rows:
        yield from (Heading("Missing results"), gaps)
    drawn: set[str] = set()
    for section in results["sections"]:
        blocks = list(_section(results, section["rows"], drawn))
        if blocks:
            yield from (Heading(section["title"]), *filter(None, [section["text"]]), *blocks)
    if lines := tested_lines(results):
        yield from (Heading("Time, memory and size"), cost_table(lines))
    yield from (Heading("The experts"), expert_table(results), Heading("How to read this"), _HOW_TO_READ)
    kept = [[line.label, path] for line in all_lines(results) for path in line.variant["models"]]
    if kept:
        yield Table("Models kept in the study's folder", ["row", "folder"], kept, text_columns=2)


def _recommendation(results: StudyRecord) -> Iterator[Block]:
    lines = [line for line in all_lines(results, results["choose"]) if line.scores("selection")]
    for best in (line for line in lines if line.variant["recommended"] and line.test):
        yield Heading("Which to ship")
        yield (
            f"{best.label} did best on the selection split. On the test split it keeps {number(best.test['mean_normalized'])}% "
            f"of the experts' scores, and {number(best.test['worst_normalized'])}% on its worst task. "
            f"It needs {best.model['needs']}, and stores {best.model['stores']} per task."
            + "".join(f" The model is in {path}." for path in best.variant["models"][:1])
        )
        yield selection_table("The candidates, on the selection split", lines, [line is best for line in lines])


def _section(results: StudyRecord, names: Sequence[str], drawn: set[str]) -> Iterator[Block]:
    """One section's blocks. `drawn` has the rows whose own charts an earlier section has shown."""
    lines = tested_lines(results, names)
    if not lines:
        return
    yield score_table(lines)
    if len({line.name for line in lines}) > 1 and len(lines) <= _MOST_BARS:
        yield Chart("What each merge kept, on the test split", charts.bars(lines))
    moving = [line for line in lines if line.model["weight_movement"] is not None]
    if 1 < len(moving) <= _MOST_BARS:
        yield Chart("Weight movement against score", charts.movement(moving))
    for name in (name for name in names if name not in drawn):
        drawn.add(name)
        yield from _sweep(name, list(all_lines(results, [name])))
    routed = next((line for line in lines if line.model["router_weights"]), None)
    if routed and "/router" not in drawn:
        drawn.add("/router")
        yield Chart(
            "Mean router weights, on training molecules, for the first seed",
            charts.router(routed.model["router_weights"]),
        )


def _sweep(name: str, lines: Sequence[ResultLine]) -> Iterator[Block]:
    split = "selection" if lines[0].row["select"] else "test"
    lines = [line for line in lines if line.scores(split)]
    if len(lines) > 1:
        yield Chart(f"{name}: the sweep, on the {split} split", charts.sweep(lines, split))
    if lines and split == "selection":
        yield selection_table(
            f"{name}: the settings tried, on the selection split", lines, [bool(line.test) for line in lines]
        )
