"""`finetune --folds`: an expert for each fold, scored on that fold and then deleted."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from lightning_merge.evaluation.evaluator import Evaluator
from lightning_merge.evaluation.sets import RowChoice
from lightning_merge.evaluation.tables import cell
from lightning_merge.ownership import OutputKind, kind_of
from lightning_merge.reporting import note, print_table
from lightning_merge.serving.opening import StoredModel


@contextmanager
def cross_validated(
    out: Path, count: int, identity: str, train: Callable[[int, Path], None]
) -> Iterator[dict[str, Any]]:
    """Gives the scores. The folds' experts wait beside `out` until the block ends, so that a killed run keeps them."""
    folders = [out.with_name(f".{out.name}.fold-{identity}-{fold + 1}") for fold in range(count)]
    folds = []
    for fold, folder in enumerate(folders):
        note(f"Fold {fold + 1} of {count}.")
        if not folder.exists() or kind_of(folder) is not OutputKind.EXPERT:
            train(fold, folder)
        [figures] = (
            Evaluator(StoredModel(folder), RowChoice(), None, "test", None).evaluate({}, 0, 1, "auto")["tasks"].values()
        )
        skipped = ("expert_score", "normalized")
        folds.append({key: value for key, value in figures.items() if isinstance(value, float) and key not in skipped})
    names = list(dict.fromkeys(name for fold in folds for name in fold))
    values = {name: [fold[name] for fold in folds if name in fold] for name in names}
    summary = {
        "mean": {name: fmean(own) for name, own in values.items()},
        "spread": {name: stdev(own) for name, own in values.items() if own[1:]},
    }
    rows = {**{str(number): fold for number, fold in enumerate(folds, start=1)}, **summary}
    print_table(
        "Cross-validation",
        ["fold", *names],
        [[label, *(cell(row.get(name)) for name in names)] for label, row in rows.items()],
    )
    yield {"folds": folds, **summary}
    for folder in folders:
        shutil.rmtree(folder)
