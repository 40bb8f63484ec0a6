import os
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lightning_merge.errors import UserError, require
from lightning_merge.outputs import resolve_output
from lightning_merge.reporting import note
from lightning_merge.settings import require_positive
from lightning_merge.storage import read_record, write_record, writing
from lightning_merge.studies.design import known_names, mapping, read_rows, read_sections
from lightning_merge.studies.step import JOB_FILE
from lightning_merge.version import VERSION

_STEPS, _RECORD = "steps", "study.json"


def study(
    base: str,
    experts: list[str] | dict[str, Any],
    rows: list[str] | dict[Any, Any],
    out: str,
    *,
    data: str | None = None,
    finetune: dict[str, Any] | None = None,
    merge: dict[str, Any] | None = None,
    gmerge: dict[str, Any] | None = None,
    align: dict[str, Any] | None = None,
    evaluate: dict[str, Any] | None = None,
    seeds: list[int] | None = None,
    selection_examples: int | None = None,
    choose: list[str] | None = None,
    keep: list[str] | None = None,
    only: list[str] | None = None,
    title: str = "Merging study",
    sections: dict[Any, Any] | None = None,
    devices: int | str | list[int] = 1,
    accelerator: str = "auto",
    dry_run: bool = False,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Train or reuse experts, compare merges over grids and seeds, and write a report.

    Args:
        base: The pretrained model: a folder, a weight file or a Hub id.
        experts: NAME=PATH reuses an expert, and a built-in task's name trains one. A config may give finetune's options.
        rows: Methods' names. Or, in a config, each row's merge, gmerge, align and evaluate options, grid and seeds.
        out: The study's folder. Steps that it already holds are not run again.
        data: The root of the built-in tasks' files. By default $LIGHTNING_MERGE_DATA, or else a download.
        finetune: Options for every expert that the study trains.
        merge: Options for every row's merge.
        gmerge: Options for every row that has gmerge.
        align: Options for every row that has align.
        evaluate: Options for every evaluation.
        seeds: Each row that draws random numbers runs once for each. By default, seed 0.
        selection_examples: Score only this many rows of each selection split. By default, evaluate's max_examples.
        choose: Rows among which to recommend one, by the selection split. Its model is kept.
        keep: Rows whose models are kept. The others' are deleted once they are scored.
        only: Run just these rows. The report still holds every row that has been run.
        title: The report's title.
        sections: For each of the report's headings, its rows and text.
        devices: How many devices, or which, each step uses.
        accelerator: cpu, cuda, mps or auto.
        dry_run: Check everything, list the steps that would run, and write nothing.
        trust_remote_code: Run Python code that a model brings with it.
    """
    require(os.name == "posix", "study runs on Linux and macOS. On Windows, use WSL.")
    require_positive(selection_examples=selection_examples)
    given = {"merge": merge, "gmerge": gmerge, "align": align, "evaluate": evaluate}
    design = read_rows(rows, {stage: mapping(options, stage) for stage, options in given.items()}, seeds or [0])
    names = [row.name for row in design]
    layout = read_sections(sections, names)
    choose, keep = known_names(choose, names, "choose"), known_names(keep, names, "keep")
    only = known_names(only, names, "only") or names
    folder = resolve_output(out, "--out")
    _require_study_folder(folder)
    earlier = read_record(folder / _RECORD) if (folder / _RECORD).exists() else {"version": VERSION}
    begun_with = earlier.get("begun_with", earlier["version"])
    defaults = {"others": "base"} if begun_with.startswith("0.1.") else {}
    if defaults:
        note(
            f"This study was begun with release {begun_with}. Its finished steps stand, and its merges go on leaving embeddings, "
            "norms and biases at the base. For today's two_sided, ace, iso_c, tsv and emr, use a new --out."
        )

    from lightning_merge.studies.planner import Planner
    from lightning_merge.studies.report.files import write_report
    from lightning_merge.studies.results import gather
    from lightning_merge.studies.runner import Runner
    from lightning_merge.studies.schedule import Schedule
    from lightning_merge.studies.selection import plan_row

    hardware: dict[str, Any] = {} if devices == 1 else {"devices": devices}
    hardware |= {} if accelerator == "auto" else {"accelerator": accelerator}
    planner = Planner(folder / _STEPS, str(base), data and str(data), hardware, trust_remote_code, defaults)
    planner.add_experts(experts, mapping(finetune, "finetune"))
    planned = {row.name: plan_row(planner, row, row.name in choose, selection_examples) for row in design}
    schedule = Schedule(Runner(folder / "logs" / _STEPS, planner.input_files), planner.training, planned, choose, keep)

    def record() -> dict[str, Any]:
        about = {"title": title, "base": planner.origin.source.default_name, "version": VERSION, "sections": layout}
        return about | {"begun_with": begun_with} | gather(schedule, list(planner.experts), folder)

    if dry_run:
        schedule.print_plan(only)
        return record()
    with writing(folder):
        (folder / _STEPS).mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(folder / _STEPS / ".lock").acquire(timeout=0)
        except Timeout as error:
            raise UserError(f"Another study is running in {folder}. Wait for it, or choose another --out.") from error
        with lock:
            schedule.run(only)
            results = record()
            write_record(folder / _RECORD, results)
            write_report(folder, results)
    note(f"Wrote {folder / 'report.html'}.")
    variants = {name: results["rows"][name]["variants"] for name in only}
    failed = [
        name
        for name, row in variants.items()
        if any(each["error"] for each in row) or not any(each["test"] for each in row)
    ]
    require(
        not failed,
        f"The report lacks results for {', '.join(failed)}, and says why. The same command tries them again.",
    )
    return results


def _require_study_folder(folder: Path) -> None:
    require(not folder.is_file(), f"--out {folder} is a file. Choose a folder.")
    if not (folder / _RECORD).exists() and not any(folder.glob(f"{_STEPS}/*/{JOB_FILE}")):
        taken = [*folder.glob("report.*"), *folder.glob("figures"), *folder.glob("logs")]
        require(not taken, f"--out {folder} holds other files, which the report might replace. Choose a new folder.")
