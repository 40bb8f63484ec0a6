from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_merge.commands.load import load
from lightning_merge.errors import UserError, require, warn
from lightning_merge.outputs import OutputFile
from lightning_merge.ownership import is_predictions_file
from lightning_merge.reporting import note, progress
from lightning_merge.settings import require_positive

if TYPE_CHECKING:
    from lightning_merge.serving.model import MultiTaskModel
    from lightning_merge.tables.table import Row, Table
    from lightning_merge.tasks.task import Task

_CHUNK_ROWS = 4096


def predict(
    model: str,
    input: str,
    output: str,
    task: str | None = None,
    *,
    inputs: list[str] | None = None,
    batch_size: int = 64,
    device: str = "auto",
    router: dict[str, Any] | None = None,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> Path:
    """Write a prediction for each row of a table, streaming.

    Args:
        model: A merged model's folder, or an expert's.
        input: The table to read.
        output: The CSV file to write: the input's columns, the predictions, and an error column.
        task: Which task. Needed if a text model has several; a molecular model scores all by default.
        inputs: The text or SMILES columns, if they are not named as in training.
        batch_size: Rows that go through the network at once.
        device: Such as cpu or cuda:1.
        router: For a G-Merging model, router settings that replace the stored ones.
        overwrite: Replace the predictions at --output.
        trust_remote_code: Run Python code that the model brings with it.
    """
    from lightning_merge.tables.writing import csv_writer

    require_positive(batch_size=batch_size)
    target = OutputFile(output, "--output", is_predictions_file, [input])
    require(Path(output).suffix.lower() == ".csv", f"--output {output} must be a file that ends in .csv.")
    require(overwrite or not target.path.exists(), f"--output {output} exists. Pass --overwrite to replace it.")
    served = load(model, device=device, router=router, trust_remote_code=trust_remote_code)
    names = [task] if task else served.tasks
    definitions = {
        name: served.definition(name) for name in names if task or name in served.definitions or len(names) == 1
    }
    single = len(names) == 1
    require(
        single or (definitions and all(each.modality == "molecule" for each in definitions.values())),
        f"{model} has the tasks {', '.join(served.tasks)}. Choose one with --task.",
    )
    table = _open_table(input, list(definitions.values()), inputs, names[0])
    added = [
        each if single else f"{name}:{each}"
        for name, definition in definitions.items()
        for each in definition.answer_columns
    ]
    added.append("error")
    kept = [f"input:{column}" if column in added else column for column in table.columns]
    rows = table.every_row()
    counts = {"rows": 0, "errors": 0, "cut": 0}
    with target.claim() as path, csv_writer(path) as write, progress("Predicting", unit=" rows") as bar:
        write([*kept, *added])
        while chunk := list(islice(rows, _CHUNK_ROWS)):
            for cells in _predict_chunk(served, definitions, table, chunk, batch_size, counts):
                write(cells)
            bar.update(len(chunk))
    if counts["errors"]:
        warn(f"{counts['errors']} of {counts['rows']} rows have no prediction. The error column says why.")
    if counts["cut"]:
        note(f"Cut {counts['cut']} of {counts['rows']} texts to the length limit.")
    note(f"Wrote {counts['rows']} rows to {output}.")
    return Path(output).expanduser()


def _open_table(path: str, definitions: list["Task"], inputs: list[str] | None, name: str) -> "Table":
    from lightning_merge.tables.table import Table
    from lightning_merge.tasks.catalog import built_in_name
    from lightning_merge.tasks.text.glue import GLUE, glue_table

    first = definitions[0]
    if inputs:
        wanted = (len(first.inputs),) if first.inputs else (1, 2)
        require(
            len(inputs) in wanted,
            f"'{name}' reads {' or '.join(map(str, wanted))} columns, and --inputs has {len(inputs)}.",
        )
        return Table(path, inputs)
    dataset = first.dataset if first.inputs else built_in_name(name)
    choices = [each.inputs for each in definitions] + ([("smiles",), ("mol",)] if first.modality == "molecule" else [])
    errors = []
    for columns in dict.fromkeys(choices):
        try:
            if dataset in GLUE:
                return glue_table(dataset, Path(path), labelled=False)
            require(columns, f"'{name}' does not say which columns it reads.")
            return Table(path, columns)
        except UserError as error:
            errors.append(str(error))
    raise UserError(errors[0] + (" Name the input columns with --inputs." if "column" in errors[0] else ""))


def _predict_chunk(
    served: "MultiTaskModel",
    definitions: dict[str, "Task"],
    table: "Table",
    chunk: list["Row"],
    batch_size: int,
    counts: dict[str, int],
) -> Iterator[list[object]]:
    texts = [tuple("" if row.error else row.cells[index] for index in table.wanted) for row in chunk]
    examples = served.encode(next(iter(definitions)), texts)
    results = [(definition, served.run(name, examples, batch_size)) for name, definition in definitions.items()]
    counts["rows"] += len(chunk)
    counts["cut"] += examples.truncated
    for index, row in enumerate(chunk):
        error = row.error or next((result.errors[index] for _, result in results if index in result.errors), "")
        counts["errors"] += bool(error)
        cells: list[object] = [*row.cells]
        for definition, result in results:
            if error:
                cells += [""] * len(definition.answer_columns)
            elif definition.objective == "classes":
                cells.append(definition.answer(result.values[index].tolist()))
            else:
                cells += result.values[index].tolist()
        yield [*cells, error]
