import os
from typing import Any

from lightning_merge.errors import require
from lightning_merge.outputs import resolve_output
from lightning_merge.reporting import note
from lightning_merge.settings import require_positive
from lightning_merge.storage import write_record
from lightning_merge.studies.design import known_names, mapping, read_rows, read_sections
from lightning_merge.studies.folder import STEPS, first_release, locked, merge_defaults_of, require_study_folder
from lightning_merge.studies.record import STUDY_FILE, StudyRecord
from lightning_merge.version import VERSION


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
) -> StudyRecord:
    """Train or reuse experts, compare merges over grids and seeds, and write a report.

    Args:
        base: The pretrained model: a folder, a weight file or a Hub id.
        experts: NAME=PATH reuses an expert, and a built-in task's name trains one. A config may give finetune's options.
        rows: The merges to compare, as methods' names. A config may instead give each row its options, grid and seeds.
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
    require_study_folder(folder)
    begun_with = first_release(folder)

    from lightning_merge.studies.planner import Planner
    from lightning_merge.studies.report.files import write_report
    from lightning_merge.studies.results import gather_experts, gather_rows
    from lightning_merge.studies.runner import Runner
    from lightning_merge.studies.schedule import Schedule
    from lightning_merge.studies.selection import plan_row

    hardware: dict[str, Any] = {} if devices == 1 else {"devices": devices}
    hardware |= {} if accelerator == "auto" else {"accelerator": accelerator}
    planner = Planner(
        folder / STEPS, str(base), data and str(data), hardware, trust_remote_code, merge_defaults_of(begun_with)
    )
    planner.add_experts(experts, mapping(finetune, "finetune"))
    planned = {row.name: plan_row(planner, row, row.name in choose, selection_examples) for row in design}
    schedule = Schedule(Runner(folder / "logs" / STEPS, planner.input_files), planner.training, planned, choose, keep)

    def record() -> StudyRecord:
        return {
            "title": title,
            "base": planner.origin.source.default_name,
            "version": VERSION,
            "begun_with": begun_with,
            "sections": layout,
            "experts": gather_experts(schedule, planner.experts),
            "rows": gather_rows(schedule, folder),
            "choose": choose,
        }

    if dry_run:
        schedule.print_plan(only)
        return record()
    with locked(folder):
        schedule.run(only)
        results = record()
        write_record(folder / STUDY_FILE, results)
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
