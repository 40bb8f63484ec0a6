"""What a molecular expert adds to its network: the fingerprint kernel, their blend, and the width of its intervals.

The kernel is fitted on the training rows, and the rest on the selection rows.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_merge.checkpoints.task_record import CalibrationRecord
from lightning_merge.models.kernel import FingerprintKernel, solve_ridge
from lightning_merge.tasks.label_measures import LabelColumn

COVERAGE = 0.9

_MOST_KERNEL_ROWS = 8192
_PRIOR_ROWS = 20  # a number's blend is an even one, and that belief counts as this many rows
_PRIOR_SPREAD = (0.25, 1.5, 0.5)  # of a yes-or-no blend's weights: the network's, the kernel's, and the offset
_DOMAIN_QUANTILE, _DOMAIN_BOUNDS, _DOMAIN_SAMPLE = 0.05, (0.1, 0.4), 1024


def fit_kernel(morgan: Tensor, descriptors: Tensor, columns: Sequence[LabelColumn]) -> tuple[FingerprintKernel, Tensor]:
    """The kernel, which predicts each label less its mean, and those means."""
    truth = torch.stack([each.truth for each in columns], dim=1).float()
    sides = torch.stack([0 * each.truth if each.sides is None else each.sides for each in columns], dim=1)
    means, kernel = truth.nanmean(0).nan_to_num(), FingerprintKernel.of(morgan, descriptors)
    # Where not all fit, the rows with unusual labels go first, such as the few actives of a screen.
    surprise = ((truth - means).abs() * torch.tensor([each.is_binary for each in columns])).nan_to_num().amax(1)
    order = torch.rand(len(truth), generator=torch.Generator().manual_seed(0)) + (surprise > 0.9)
    rows = order.argsort(descending=True)[:_MOST_KERNEL_ROWS]
    matrix = torch.cat([kernel.matrix(morgan[block], descriptors[block])[:, rows] for block in rows.split(256)])
    targets, sides = (truth - means)[rows], sides[rows]
    fitted = solve_ridge(matrix, targets)
    for _ in range(3 if sides.nan_to_num().any() else 0):  # a bound pulls only while it is broken
        fitted = solve_ridge(matrix, targets.masked_fill(sides * (matrix @ fitted - targets) > 0, torch.nan))
    kernel.coefficients = torch.zeros_like(truth).index_copy(0, rows, fitted)
    kernel.threshold = _domain_threshold(kernel, morgan)
    return kernel, means


def _domain_threshold(kernel: FingerprintKernel, morgan: Tensor) -> Tensor:
    """As near to the training molecules as nineteen in twenty of those are to each other."""
    sample = morgan[:: max(1, len(morgan) // _DOMAIN_SAMPLE)]
    nearest = torch.cat([kernel.tanimoto(block).topk(min(2, len(morgan))).values[:, -1] for block in sample.split(256)])
    return nearest.quantile(_DOMAIN_QUANTILE).clamp(*_DOMAIN_BOUNDS)


def blend(columns: Sequence[LabelColumn], kernel: tuple[Tensor, Tensor] | None) -> tuple[CalibrationRecord, Tensor]:
    """`columns` has the network's outputs, and `kernel` the kernel's with its means. Also returns the kernel's weights."""
    record = CalibrationRecord(scale=[], offset=[], half_width=[], fingerprints=kernel is not None)
    weights = []
    for index, column in enumerate(columns):
        own, mean = (kernel[0][:, index].double(), float(kernel[1][index])) if kernel else (None, 0.0)
        column = column._replace(values=column.values.double(), truth=column.truth.double())
        scale, weight, offset = (_blend_logits if column.is_binary else _blend_numbers)(column, own, mean)
        blended = column._replace(values=scale * column.values + offset + (0 if own is None else weight * own))
        record["scale"].append(scale)
        record["offset"].append(offset)
        record["half_width"].append(None if column.is_binary else conformal_half_width(*blended.exact()))
        weights.append(weight)
    return record, torch.tensor(weights)


def _blend_numbers(column: LabelColumn, kernel: Tensor | None, mean: float) -> tuple[float, float, float]:
    """A weighted mean, by least squares."""
    if kernel is None:
        return 1.0, 0.0, 0.0
    gap, wanted = column._replace(values=column.values - kernel - mean, truth=column.truth - kernel - mean).exact()
    fitted = float((gap @ wanted / (gap @ gap)).nan_to_num(0.5).clamp(0, 1))
    share = (len(gap) * fitted + _PRIOR_ROWS * 0.5) / (len(gap) + _PRIOR_ROWS)
    return share, 1 - share, (1 - share) * mean


def _blend_logits(column: LabelColumn, kernel: Tensor | None, mean: float) -> tuple[float, float, float]:
    """Platt's scaling of both. The prior decides where the selection rows have few actives."""
    known = ~column.truth.isnan()
    odds = math.log(max(mean, 1e-4) / max(1 - mean, 1e-4))
    prior = torch.tensor((1.0, 0.0, 0.0) if kernel is None else (0.5, 3.0, odds / 2)).double()
    inputs = torch.stack(
        [column.values, 0 * column.values if kernel is None else kernel, torch.ones_like(column.values)], dim=1
    )[known]
    weights, stiffness = prior.clone(), torch.tensor(_PRIOR_SPREAD).double() ** -2
    # Steps under the curvature's upper bound cannot overshoot, however wrong a confident network is.
    inverse = torch.linalg.inv(inputs.T @ inputs / 4 + stiffness.diag())
    for _ in range(200):
        weights -= inverse @ (
            inputs.T @ ((inputs @ weights).sigmoid() - column.truth[known]) + stiffness * (weights - prior)
        )
        weights[:2].clamp_(min=0)  # a ranking is never turned round
    scale, weight, offset = weights.tolist()
    return max(scale, 0.01), weight, offset


def conformal_half_width(values: Tensor, truth: Tensor) -> float | None:
    """Split conformal prediction. None if there are too few rows for this coverage."""
    rank = math.ceil(round(COVERAGE * (len(truth) + 1), 6))
    return float((values - truth).abs().kthvalue(rank).values) if rank <= len(truth) else None
