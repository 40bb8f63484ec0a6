from pathlib import Path
from typing import Any

from lightning_merge import defaults
from lightning_merge.commands.load import load
from lightning_merge.errors import require
from lightning_merge.outputs import OutputFile
from lightning_merge.ownership import is_predictions_file
from lightning_merge.reporting import note
from lightning_merge.settings import require_positive


def predict(
    model: str,
    input: str,
    output: str,
    task: str | None = None,
    *,
    inputs: list[str] | None = None,
    batch_size: int = defaults.INFERENCE_BATCH,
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
    from lightning_merge.evaluation.prediction import TablePredictor

    require_positive(batch_size=batch_size)
    target = OutputFile(output, "--output", is_predictions_file, [input])
    require(Path(output).suffix.lower() == ".csv", f"--output {output} must be a file that ends in .csv.")
    require(overwrite or not target.path.exists(), f"--output {output} exists. Pass --overwrite to replace it.")
    served = load(model, device=device, router=router, trust_remote_code=trust_remote_code)
    predictor = TablePredictor(served, model, task, input, inputs)
    with target.claim() as path:
        predictor.write(path, batch_size)
    note(f"Wrote {predictor.counts['rows']} rows to {output}.")
    return Path(output).expanduser()
