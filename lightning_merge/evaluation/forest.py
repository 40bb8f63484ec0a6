"""A chemist's first try, as a baseline: a random forest on Morgan counts, with scikit-learn's defaults."""

import torch
from torch import Tensor

from lightning_merge.reporting import progress
from lightning_merge.tasks.molecules.modality import MOLECULES
from lightning_merge.tasks.rows import Rows
from lightning_merge.tasks.task import Task

TREES = 300


def forest_outputs(task: Task, training: Rows, scored: Rows, seed: int = 0) -> Tensor:
    """Logits or numbers for the `scored` rows, from a forest for each label. A bound counts as its value."""
    from scipy.sparse import csr_array
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

    seen, asked = (
        MOLECULES.encode(each.inputs, cache=True, form=task.form, fingerprints=True) for each in (training, scored)
    )
    targets, counts, outputs = training.targets[seen.usable()], csr_array(seen.morgan)[seen.usable()], []
    for column in progress("Growing forests", task.by_label(targets[:, : task.outputs], targets), leave=False):
        known = (~column.truth.isnan()).nonzero()[:, 0].numpy()
        if len(column.truth[known].unique()) < 2:
            outputs.append(torch.zeros(len(scored)))
            continue
        kind = RandomForestClassifier if column.is_binary else RandomForestRegressor
        forest = kind(TREES, random_state=seed, n_jobs=torch.get_num_threads()).fit(
            counts[known], column.truth[known].numpy()
        )
        if column.is_binary:
            outputs.append(torch.from_numpy(forest.predict_proba(asked.morgan)[:, 1]).logit(1e-4).float())
        else:
            outputs.append(torch.from_numpy(forest.predict(asked.morgan)).float())
    return torch.stack(outputs, dim=1)
