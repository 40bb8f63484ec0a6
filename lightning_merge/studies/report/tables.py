"""A study's record as tables of plain text, which the HTML and Markdown reports both show."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from lightning_merge.reporting import format_bytes
from lightning_merge.studies.design import describe_point
from lightning_merge.studies.record import MEANS, RowRecord, StudyRecord, VariantRecord
from lightning_merge.tasks.metrics import LOWER_IS_BETTER


class Table(NamedTuple):
    caption: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # the rest hold numbers
    marked: int | None = None  # the row to stress


class ResultLine(NamedTuple):
    """One line of a results table: a row of the study, at one point of its grid."""

    label: str
    name: str
    row: RowRecord
    variant: VariantRecord

    def scores(self, split: str) -> Mapping[str, Any]:
        """Empty, like the properties below, if the step that gives them has not run."""
        return self.variant["test" if split == "test" else "selection"] or {}

    @property
    def test(self) -> Mapping[str, Any]:
        return self.scores("test")

    @property
    def cost(self) -> Mapping[str, Any]:
        return self.variant["cost"] or {}

    @property
    def model(self) -> Mapping[str, Any]:
        return self.variant["model"] or {}


def all_lines(results: StudyRecord, names: Sequence[str] | None = None) -> Iterator[ResultLine]:
    for name in results["rows"] if names is None else names:
        row = results["rows"][name]
        for variant in row["variants"]:
            label = f"{name} ({describe_point(variant['settings'])})" if variant["settings"] else name
            yield ResultLine(label, name, row, variant)


def tested_lines(results: StudyRecord, names: Sequence[str] | None = None) -> list[ResultLine]:
    return [line for line in all_lines(results, names) if line.test]


def number(value: float | None, digits: int = 1) -> str:
    return "" if value is None else f"{value:,.{digits}f}".replace("-", "−")


def _with_spread(scores: Mapping[str, Any], key: str) -> str:
    spread = scores["spread"][key]
    return number(scores[key]) + (f" ± {number(spread)}" if spread is not None else "")


def score_table(lines: Sequence[ResultLine]) -> Table:
    tasks = {name: each for line in lines for name, each in line.test["tasks"].items()}
    published = list(dict.fromkeys(key for line in lines for key in line.row["published"]))
    moving = any(line.model["weight_movement"] is not None for line in lines)
    header = ["", *tasks, "mean score", "mean kept", "worst kept", *["weight movement"] * moving]
    header += [f"published {key}" for key in published]
    experts = ["Experts", *(number(each["expert_score"]) for each in tasks.values())]
    scores = [each["expert_score"] for each in tasks.values() if each["metric"] not in LOWER_IS_BETTER]
    experts.append(number(sum(scores) / len(scores)) if scores and None not in scores else "")
    rows = [experts + [""] * (len(header) - len(experts))]
    for line in lines:
        cells = [line.label, *(number(line.test["tasks"].get(name, {}).get("score")) for name in tasks)]
        cells += [_with_spread(line.test, key) for key in MEANS]
        cells += [number(line.model["weight_movement"], 4)] * moving
        rows.append(cells + [str(line.row["published"].get(key, "")).replace("-", "−") for key in published])
    marked = next((index for index, line in enumerate(lines, 1) if line.variant["recommended"]), None)
    return Table("Scores on the test split", header, rows, marked=marked)


def cost_table(lines: Sequence[ResultLine]) -> Table:
    on_gpu = any(line.cost["gpu_memory"] for line in lines)
    header = ["", "needs", "seeds", "seconds", "processor seconds", "memory", *["GPU memory"] * on_gpu]
    rows = []
    for line in lines:
        cost, model = line.cost, line.model
        rows.append(
            [
                line.label,
                model["needs"],
                str(len(line.test["seeds"])),
                number(cost["seconds"], 0),
                number(cost["processor_seconds"], 0),
                format_bytes(cost["memory"]),
                *[format_bytes(cost["gpu_memory"] or 0)] * on_gpu,
                number(model["task_parameters"], 0),
                number(model["task_bytes"] / 1e3, 0),
            ]
        )
    return Table("The cost of making one model", [*header, "parameters per task", "kB per task"], rows, text_columns=2)


def selection_table(caption: str, lines: Sequence[ResultLine], chosen: Sequence[bool]) -> Table:
    rows = [
        [line.label, *(_with_spread(line.scores("selection"), key) for key in ("mean_normalized", "worst_normalized"))]
        for line in lines
    ]
    return Table(caption, ["", "mean kept", "worst kept"], rows, marked=chosen.index(True) if any(chosen) else None)


def expert_table(results: StudyRecord) -> Table:
    tasks = {name: each for line in tested_lines(results) for name, each in line.test["tasks"].items()}
    rows = []
    for name, cost in results["experts"].items():
        task = tasks.get(name, {"metric": "", "examples": None, "expert_score": None})
        times = [number(cost[key], 0) or "reused" for key in ("seconds", "processor_seconds")]
        rows.append([name, task["metric"], number(task["examples"], 0), number(task["expert_score"]), *times])
    return Table("", ["task", "metric", "test rows", "score", "seconds", "processor seconds"], rows, text_columns=2)


def gap_table(results: StudyRecord) -> Table:
    """What failed, or has not been run."""
    rows = [[line.label, line.variant["error"]] for line in all_lines(results) if line.variant["error"]]
    for name, row in results["rows"].items():
        if not any(each["test"] or each["error"] for each in row["variants"]):
            tried = any(each["selection"] for each in row["variants"])
            rows.append([name, "No setting has a normalized score to select by." if tried else "Not run yet."])
    return Table("", ["row", "why it has no score"], rows, text_columns=2)
