from typing import Any, Literal

from lightning_merge.outputs import OutputFile
from lightning_merge.ownership import is_scores_file
from lightning_merge.reporting import note
from lightning_merge.settings import named_values, require_positive
from lightning_merge.storage import write_json


def evaluate(
    model: str,
    *,
    data: str | None = None,
    max_examples: int | None = None,
    json: str | None = None,
    split: Literal["test", "selection"] = "test",
    tasks: list[str] | dict[str, str] | None = None,
    classes: list[str] | dict[str, str] | None = None,
    files: list[str] | dict[str, str] | None = None,
    experts: list[str] | dict[str, str] | None = None,
    bootstrap: int | None = None,
    router: dict[str, Any] | None = None,
    devices: int | str | list[int] = 1,
    accelerator: str = "auto",
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Score an expert or a merged model, and show what each task kept of its expert's score.

    Args:
        model: A merged model's folder, or an expert's folder or Hub id.
        data: The root of the built-in tasks' files. By default $LIGHTNING_MERGE_DATA, or else a download.
        max_examples: Score only the first rows of each task.
        json: A file for the results.
        split: Which rows to score. Report on test (for GLUE, its validation split), and tune settings on selection.
        tasks: NAME=TASK says which built-in task to score a head on, if it was not trained here. For one head, TASK will do.
        classes: NAME=CLASS,CLASS,... says what a head's outputs mean, in their order.
        files: NAME=FILE scores a task on this labelled table.
        experts: NAME=PATH says where an expert is now, if it has moved since the merge.
        bootstrap: Resample the rows this many times, such as 1000, to give each normalized score a 95% interval.
        router: For a G-Merging model, router settings that replace the stored ones.
        devices: How many devices, or which, share the rows.
        accelerator: cpu, cuda, mps or auto.
        trust_remote_code: Run Python code that the model brings with it.
    """
    from lightning_merge.evaluation.evaluator import Evaluator
    from lightning_merge.evaluation.report import log_results, print_results
    from lightning_merge.training.ranks import Ranks

    require_positive(max_examples=max_examples, bootstrap=bootstrap)
    evaluator = Evaluator(str(model), devices, accelerator, router, trust_remote_code)
    options = {"tasks": tasks, "classes": classes, "files": files, "experts": experts}
    chosen = {option: named_values(given, option, evaluator.model.tasks) for option, given in options.items()}
    target = None if json is None else OutputFile(json, "--json", is_scores_file, chosen["files"].values())
    results = evaluator.evaluate(data, split, max_examples, bootstrap, **chosen)

    def publish() -> None:
        print_results(str(model), results, evaluator.merged)
        if target is not None:
            with target.claim() as path:
                write_json(path, results)
            note(f"Wrote {json}.")
        log_results(model, split, results)

    Ranks.of(evaluator.trainer).on_first(publish)
    return results
