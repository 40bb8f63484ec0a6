from pathlib import Path
from typing import Any

from lightning_merge import defaults
from lightning_merge.errors import require
from lightning_merge.outputs import OutputFile
from lightning_merge.ownership import is_predictions_file
from lightning_merge.reporting import note
from lightning_merge.settings import require_positive
from lightning_merge.tables.objects import TableInput, as_file


def predict(
    model: str,
    input: TableInput,
    output: str,
    task: str | None = None,
    *,
    inputs: list[str] | None = None,
    probabilities: bool = False,
    domain: bool = False,
    batch_size: int = defaults.INFERENCE_BATCH,
    device: str = "auto",
    router: dict[str, Any] | None = None,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> Path:
    """Write a prediction for each row of a table, streaming.

    Args:
        model: A merged model's or an expert's folder or Hub id.
        input: The table to read.
        output: The CSV file, or for molecules SD file, to write: the input's columns, the predictions, and an error column.
        task: Which task. By default, every task that fits the columns, from one pass of the backbone.
        inputs: The text or SMILES columns, if they are not named as in training.
        probabilities: Add the probability of every class, and of each entity or answer.
        domain: For molecules, add each one's similarity to the nearest training molecule, whether that puts it in the
            task's domain, and a 90% interval for each number.
        batch_size: Rows that go through the network at once.
        device: Such as cpu or cuda:1.
        router: For a G-Merging model, router settings that replace the stored ones.
        overwrite: Replace the predictions at --output.
        trust_remote_code: Run Python code that the model brings with it.
    """
    from lightning_merge.evaluation.prediction import TablePredictor
    from lightning_merge.serving.opening import StoredModel, to_device

    require_positive(batch_size=batch_size)
    input, ending = as_file(input), Path(output).suffix.lower()
    target = OutputFile(output, "--output", is_predictions_file, [input])
    require(ending in (".csv", ".sdf"), f"--output {output} must be a file that ends in .csv, or for molecules .sdf.")
    require(overwrite or not target.path.exists(), f"--output {output} exists. Pass --overwrite to replace it.")
    stored = StoredModel(model, trust_remote_code, router)
    predictor = TablePredictor(stored, task, input, inputs)
    require(ending == ".csv" or not predictor.reads_text, f"--output {output} must end in .csv for a text model.")
    served = to_device(stored.open(), device)
    with target.claim() as path:
        predictor.write(served, path, batch_size, probabilities, domain)
    note(f"Wrote {predictor.counts['rows']} rows to {output}.")
    return Path(output).expanduser()
