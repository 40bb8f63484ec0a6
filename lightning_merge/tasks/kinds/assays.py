"""A user's table of molecules, in which each column is a yes or no, or a measured value that may be only a bound."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from lightning_merge.errors import require, unknown, warn
from lightning_merge.reporting import note
from lightning_merge.tables.columns import Inputs
from lightning_merge.tables.labels import (
    Cells,
    bad_cell,
    class_key,
    is_number,
    is_signed,
    is_yes_or_no,
    parse_binary,
    warn_of_minus_ones,
)
from lightning_merge.tables.measurements import parse_measurements, split_qualifier
from lightning_merge.tables.table import Table, find_column
from lightning_merge.tasks.label_measures import LabelColumn, label_measures
from lightning_merge.tasks.metrics import Metric, pearson_spearman, roc_auc
from lightning_merge.tasks.molecules.modality import MOLECULES, shares_for
from lightning_merge.tasks.rows import Rows, Split
from lightning_merge.tasks.task import Score, Task

_YES_OR_NO = ("binary", "signed")  # in a signed column, −1 is no. Elsewhere it means not measured
_WIDE_RATIO = 1000  # between the 99th and the 1st percentile
_FEWEST_OF_A_CLASS = 5


@dataclass(frozen=True)
class Assays(Task):
    """A row's targets are a value for each column, and then a qualifier for each: −1 for <, 0 for = and 1 for >."""

    columns: tuple[str, ...] = ()  # each label's kind: binary, signed, number or log
    split_by: str = "scaffold"
    fold: tuple[int, ...] = ()  # under cross-validation: which fold is the test split, and of how many

    objective = "assays"
    metrics: ClassVar[dict[str, Metric]] = {"roc_auc": roc_auc, "pearson_spearman": pearson_spearman}

    def with_options(self, objective: str | None, options: Mapping[str, Any]) -> Self:
        columns = [{"classes": "binary", "assays": ""}.get(objective or "", objective or "")] * len(self.labels)
        log = options.get("log", ())
        for name in [log] if isinstance(log, str) else log:
            if not (found := find_column(self.labels, name)):
                raise unknown("label in --log:", name, self.labels)
            columns[found[0]] = "log"
        form = "parent" if options.get("standardise", True) else "canonical"
        return replace(
            self,
            columns=tuple(columns),
            split_by=options.get("split_by", self.split_by),
            fold=tuple(options.get("fold", ())),
            form=form,
        )

    def defined_by(self, table: Table, columns: Sequence[Cells]) -> Self:
        kinds = [_column_kind(asked, cells) for asked, cells in zip(self.columns, columns, strict=True)]
        warn_of_minus_ones(table, [cells for kind, cells in zip(kinds, columns, strict=True) if kind in _YES_OR_NO])
        for label, kind, cells in zip(self.labels, kinds, columns, strict=True):
            if kind == "number":
                _offer_logarithm(table, label, cells)
        binary = [label for label, kind in zip(self.labels, kinds, strict=True) if kind in _YES_OR_NO]
        if 0 < len(binary) < len(kinds):
            note(f"Reading {', '.join(binary[:10])} as yes or no, and the other labels as measured values.")
        metric = "roc_auc" if len(binary) == len(kinds) else "roc_auc_and_correlation" if binary else "pearson_spearman"
        return replace(self, columns=tuple(kinds), metric=metric)

    def _are(self, like: Tensor, *kinds: str) -> Tensor:
        return torch.tensor([kind in kinds for kind in self.columns], device=like.device)

    def parse_targets(self, table: Table, inputs: list[Inputs], columns: Sequence[Cells]) -> Tensor:
        parsed = [_parse(table, *each) for each in zip(self.labels, self.columns, columns, strict=True)]
        return torch.tensor(parsed).permute(2, 1, 0).flatten(1)

    def read_rows(self, table: Table) -> Rows:
        from lightning_merge.tasks.molecules.replicates import merge_replicates  # RDKit is slow to import

        rows, binary = super().read_rows(table), [kind in _YES_OR_NO for kind in self.columns]
        return merge_replicates(rows, binary if self.labels else [], self.form, table.path)

    def split(self, rows: Rows, held_out: Sequence[Split]) -> dict[Split, Rows]:
        from lightning_merge.tasks.molecules import replicates, split_column, splits

        shares = shares_for(held_out)
        if self.split_by not in splits.GROUPINGS:
            require(not self.fold, f"--folds needs --split_by {', '.join(splits.GROUPINGS)}, and not a column.")
            table = Table(self.files["train"]["path"], [*self.inputs, self.split_by])
            parts = split_column.split_by_column(
                table, replicates.molecule_keys(rows, self.form), self.form, held_out, shares
            )
            return MOLECULES.take_parts(rows, parts, held_out, self.name)
        keys = splits.GROUPINGS[self.split_by]([smiles for (smiles,) in rows.inputs], self.form)
        groups = splits.groups_of(keys, by_key=self.split_by != "scaffold")
        parts = splits.fold_parts(groups, *self.fold) if self.fold else splits.fill(groups, shares)
        return MOLECULES.take_parts(rows, parts, held_out, self.name)

    def check_split(self, what: str, rows: Rows, training: Rows) -> None:
        from lightning_merge.tasks.molecules.replicates import warn_of_leak

        warn_of_leak(training, rows, self.form, what)
        binary = (each for each in self.by_label(rows.targets[:, : self.outputs], rows.targets) if each.is_binary)
        counts = {each.name: min(int((each.truth == value).sum()) for value in (0, 1)) for each in binary}
        if few := [f"{label} ({count})" for label, count in counts.items() if count < _FEWEST_OF_A_CLASS]:
            note(
                f"{what} has too few actives or inactives to score well: {', '.join(few[:10])}. Try --split_by random, or --folds."
            )

    def scaled_to(self, targets: Tensor) -> Self:
        binary, values = self._are(targets, *_YES_OR_NO), targets[:, : self.outputs]
        if binary.all():
            return self
        mean = values.nanmean(0).nan_to_num().masked_fill(binary, 0)
        spread = (values - mean).square().nanmean(0).sqrt().nan_to_num()
        return replace(
            self, mean=tuple(mean.tolist()), spread=tuple(spread.masked_fill(binary | (spread == 0), 1).tolist())
        )

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        known = ~targets[:, : self.outputs].isnan()
        return (self.label_losses(outputs, targets.nan_to_num()) * known).sum() / known.sum().clamp(min=1)

    def label_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """A prediction on the right side of a bound costs nothing."""
        (values, sides), binary = targets.float().chunk(2, dim=1), self._are(outputs, *_YES_OR_NO)
        errors = (self.unscaled(outputs) - values) / values.new_tensor(self.spread or 1.0)
        surprise = functional.binary_cross_entropy_with_logits(outputs.float(), values * binary, reduction="none")
        return torch.where(binary, surprise, errors.masked_fill(errors * sides > 0, 0).square())

    def values(self, outputs: Tensor) -> Tensor:
        scored = self.unscaled(outputs)
        numbers = torch.where(self._are(outputs, "log"), 10**scored, scored)
        return torch.where(self._are(outputs, *_YES_OR_NO), scored.sigmoid(), numbers)

    def by_label(self, outputs: Tensor, targets: Tensor) -> list[LabelColumn]:
        """A log column stays a logarithm."""
        names = [
            f"log10 {label}" if kind == "log" else label for label, kind in zip(self.labels, self.columns, strict=True)
        ]
        values, sides = targets.chunk(2, dim=1)
        binary = [kind in _YES_OR_NO for kind in self.columns]
        return list(map(LabelColumn, names, binary, self.unscaled(outputs).T, values.T, sides.T))

    def score(self, outputs: Tensor, targets: Tensor) -> Score:
        scores, left_out = [], []
        for column in self.by_label(outputs, targets):
            values, truth = column.exact()
            if len(truth.unique()) < 2:
                left_out.append(column.name)
            else:
                scores.append(100 * float((roc_auc if column.is_binary else pearson_spearman)(values, truth)))
        return Score(fmean(scores) if scores else math.nan, tuple(left_out))

    def measures(self, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
        return label_measures(self.by_label(outputs, targets))

    def differs(self, outputs: Tensor, experts: Tensor, inputs: Sequence[Inputs]) -> Tensor:
        binary = self._are(outputs, *_YES_OR_NO)
        return ((outputs > 0) != (experts > 0))[:, binary].any(1) | super().differs(
            outputs * ~binary, experts * ~binary, inputs
        )

    def entropy(self, outputs: Tensor) -> Tensor | None:
        logits = outputs[:, self._are(outputs, *_YES_OR_NO)]
        return functional.binary_cross_entropy_with_logits(logits, logits.sigmoid()) if logits.numel() else None

    def sample_targets(self, outputs: Tensor) -> Tensor:
        numbers = self.unscaled(outputs + torch.randn_like(outputs))
        drawn = torch.where(self._are(outputs, *_YES_OR_NO), torch.bernoulli(outputs.sigmoid()), numbers)
        return torch.cat([drawn, torch.zeros_like(drawn)], dim=1)

    def describe_targets(self, targets: Tensor, inputs: Inputs) -> Any:
        values, sides = targets.chunk(2)
        cells = zip(
            self.labels, torch.where(self._are(values, "log"), 10**values, values).tolist(), sides.tolist(), strict=True
        )
        return {
            label: f"{'<>'[side > 0]}{value:g}" if side else value
            for label, value, side in cells
            if not math.isnan(value)
        }


def _column_kind(asked: str, cells: Cells) -> str:
    """Only numbers decide. A stray word among measurements is a typo to report."""
    parts = {split_qualifier(cell) for _, cell in cells}
    measured = any(
        side or (is_number(text) and not is_yes_or_no(text) and class_key(text) != "-1") for side, text in parts
    )
    kind = asked or ("number" if measured else "binary")
    return "signed" if kind == "binary" and is_signed(cells) else kind


def _offer_logarithm(table: Table, label: str, cells: Cells) -> None:
    values = torch.tensor(parse_measurements(table, label, cells)[0])
    low, high = values.nanquantile(torch.tensor([0.01, 0.99])).tolist()
    if low > 0 and high > _WIDE_RATIO * low:
        warn(
            f"'{label}' spans {math.log10(high / low):.0f} decades, so its few largest values would decide the training. "
            f"Pass --log {label} to learn its logarithm; predictions stay in its units."
        )


def _parse(table: Table, label: str, kind: str, cells: Cells) -> tuple[list[float], list[float]]:
    if kind in _YES_OR_NO:
        values = parse_binary(table, label, cells, signed=kind == "signed")
        return values, [0 * value for value in values]
    values, sides = parse_measurements(table, label, cells)
    if kind != "log":
        return values, sides
    for (line, cell), value in zip(cells, values, strict=True):
        if value <= 0:
            raise bad_cell(table, label, line, cell, "has no logarithm. Write a bound such as <0.1, or empty the cell.")
    return list(map(math.log10, values)), sides
