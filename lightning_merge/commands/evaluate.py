from typing import Any, Literal

from lightning_merge.errors import require
from lightning_merge.outputs import OutputFile, OutputFolder
from lightning_merge.ownership import OutputKind, is_disagreements_file, is_scores_file
from lightning_merge.reporting import note
from lightning_merge.settings import named_values, require_positive
from lightning_merge.storage import write_json
from lightning_merge.tables.objects import TableInput


def evaluate(
    model: str,
    *,
    data: str | None = None,
    max_examples: int | None = None,
    json: str | None = None,
    split: Literal["test", "selection"] = "test",
    only: list[str] | None = None,
    tasks: list[str] | dict[str, str] | None = None,
    classes: list[str] | dict[str, str] | None = None,
    files: list[str] | dict[str, TableInput] | None = None,
    inputs: list[str] | None = None,
    labels: list[str] | None = None,
    unlabelled: bool = False,
    experts: list[str] | dict[str, str] | None = None,
    bootstrap: int | None = None,
    disagreements: str | None = None,
    baseline: Literal["forest"] | None = None,
    plots: str | None = None,
    fail_under: float | None = None,
    router: dict[str, Any] | None = None,
    devices: int | str | list[int] = 1,
    accelerator: str = "auto",
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Score an expert or a merged model, and show what each task kept of its expert's score.

    Args:
        model: A merged model's or an expert's folder or Hub id.
        data: The root of the built-in tasks' files. By default $LIGHTNING_MERGE_DATA, or else a download.
        max_examples: Score only the first rows of each task.
        json: A file for the results.
        split: Which rows to score. Report on test (for GLUE, its validation split), and tune settings on selection.
        only: The tasks to score. By default, all.
        tasks: NAME=TASK says which built-in task to score a head on, if it was not trained here. For one head, TASK will do.
        classes: NAME=CLASS,CLASS,... says what a head's outputs mean, in their order.
        files: NAME=FILE scores a task on this table. By default its columns are those of training, or text, text_pair and label.
        inputs: The input columns of every file, or NAME=COLUMN,COLUMN for one task's.
        labels: The label columns, likewise.
        unlabelled: Read no labels, and estimate what each task kept from how its answers differ from its expert's.
        experts: NAME=PATH says where an expert is now, if it has moved since the merge.
        bootstrap: Resample the rows this many times for the 95% intervals. By default 200, or none for a task of over 8 labels.
        disagreements: A CSV file for the rows on which the model and the expert answer differently.
        baseline: For molecules, forest also scores a random forest on Morgan counts, grown on each task's training split.
        plots: A folder for ROC curves and parity plots.
        fail_under: Exit with status 1 if a task keeps less than this percentage. For one expert, if its score is less.
        router: For a G-Merging model, router settings that replace the stored ones.
        devices: How many devices, or which, share the rows.
        accelerator: cpu, cuda, mps or auto.
        trust_remote_code: Run Python code that the model brings with it.
    """
    from lightning_merge.evaluation.evaluator import Evaluator
    from lightning_merge.evaluation.plots import write_plots
    from lightning_merge.evaluation.report import log_results, require_scores
    from lightning_merge.evaluation.sets import RowChoice
    from lightning_merge.evaluation.tables import print_results
    from lightning_merge.serving.opening import StoredModel
    from lightning_merge.training.ranks import Ranks

    require_positive(max_examples=max_examples)
    require((bootstrap or 0) >= 0, f"--bootstrap must be 0 or more, not {bootstrap}.")
    stored = StoredModel(str(model), trust_remote_code, router)
    choice = RowChoice.parse(
        stored.tasks, {"tasks": tasks, "classes": classes, "files": files, "inputs": inputs, "labels": labels}
    )
    moved, tables = named_values(experts, "experts", stored.tasks), choice.files.values()
    scores_file = None if json is None else OutputFile(json, "--json", is_scores_file, tables)
    rows_file = (
        None if disagreements is None else OutputFile(disagreements, "--disagreements", is_disagreements_file, tables)
    )
    require(
        not rows_file or rows_file.path.suffix.lower() == ".csv", "--disagreements must be a file that ends in .csv."
    )
    require(not (plots and unlabelled), "--plots needs labels.")
    plots_folder = None if plots is None else OutputFolder(plots, OutputKind.PLOTS, True, [*stored.files(), *tables])
    evaluator = Evaluator(stored, choice, data, split, max_examples, labelled=not unlabelled, only=only)
    require(baseline in (None, "forest"), f"--baseline must be forest, not '{baseline}'.")
    if baseline:
        evaluator.add_forest()
    results = evaluator.evaluate(moved, bootstrap, devices, accelerator)

    def publish() -> None:
        print_results(str(model), results, stored.merged, not unlabelled)
        if scores_file is not None:
            with scores_file.claim() as path:
                write_json(path, results)
            note(f"Wrote {json}.")
        if rows_file is not None:
            with rows_file.claim() as path:
                note(f"Wrote {evaluator.write_disagreements(path)} rows to {disagreements}.")
        if plots_folder is not None:
            with plots_folder.build() as folder:
                write_plots(evaluator.comparisons, folder)
        log_results(model, split, results)

    ranks = Ranks.of(evaluator.trainer)
    ranks.on_first(publish)
    if fail_under is not None and ranks.index == 0:
        require_scores(results, fail_under, stored.merged is not None)
    return results
