"""One of several classes for each input."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from lightning_merge.errors import require, warn
from lightning_merge.tables.columns import Inputs
from lightning_merge.tables.labels import (
    Cells,
    bad_cell,
    class_key,
    is_missing,
    is_number,
    is_signed,
    is_unlabelled,
    parse_classes,
    warn_of_minus_ones,
)
from lightning_merge.tables.lists import is_list
from lightning_merge.tables.table import Table
from lightning_merge.tasks.best_guess import best_guess
from lightning_merge.tasks.class_names import how_to_rename, takes_indices
from lightning_merge.tasks.kind import label_names
from lightning_merge.tasks.metrics import Metric, accuracy, accuracy_f1, class_measures, mcc, same_answers
from lightning_merge.tasks.modality import Modality
from lightning_merge.tasks.task import Score, Task

MOST_CLASSES = 1000


class Classes(Task):
    objective = "classes"
    problem_type = "single_label_classification"
    metrics: ClassVar[dict[str, Metric]] = {"accuracy": accuracy, "mcc": mcc, "accuracy_f1": accuracy_f1}

    @classmethod
    def from_config(cls, name: str, modality: Modality, config: Any) -> Self | None:
        fits = config.num_labels > 1 and config.problem_type in (None, cls.problem_type)
        return cls(name, modality, labels=("label",), classes=label_names(config)) if fits else None

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.classes

    def defined_by(self, table: Table, columns: Sequence[Cells]) -> Self:
        for line, cell in (each for each in columns[0] if is_list(each[1])):
            raise bad_cell(
                table, self.labels[0], line, cell, "holds a list. For several labels a row, pass --objective binary."
            )
        warn_of_minus_ones(table, columns)
        return replace(self, classes=_find_classes(table, columns[0]))

    def parse_labels(self, table: Table, column: str, cells: Cells) -> list[float]:
        by_index = self.dataset is not None or takes_indices(self, table, {cell for _, cell in cells})
        return parse_classes(table, column, cells, self.classes, by_index, how_to_rename(self))

    def label_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, targets[:, 0].long(), reduction="none")[:, None]

    def values(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1)

    def score(self, outputs: Tensor, targets: Tensor) -> Score:
        return Score(100 * float(self.metrics[self.metric](outputs, targets[:, 0])))

    def entropy(self, outputs: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, outputs.softmax(1))

    def sample_targets(self, outputs: Tensor) -> Tensor:
        return torch.multinomial(self.values(outputs), 1).float()

    def measures(self, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
        truth, answers = targets[:, 0].long(), outputs.argmax(1)
        counts = [each.bincount(minlength=self.outputs) for each in (truth[answers == truth], answers, truth)]
        named = {name: 100 * float(self.metrics[name](outputs, truth)) for name in ("accuracy", "mcc")}
        return named | class_measures(self.classes, torch.stack(counts, dim=1))

    def differs(self, outputs: Tensor, experts: Tensor, inputs: Sequence[Inputs]) -> Tensor:
        return outputs.argmax(1) != experts.argmax(1)

    def plausible_targets(self, outputs: Tensor, experts: Tensor, generator: torch.Generator) -> Tensor:
        ours, theirs = (each - each.mean(1, keepdim=True) for each in (outputs, experts))  # a shift changes no class
        return torch.multinomial(self.values(best_guess(ours, theirs, generator)), 1, generator=generator)

    def answer_columns(self, probabilities: bool = False) -> tuple[str, ...]:
        return "prediction", *(f"probability:{name}" for name in self.classes if probabilities)

    def answers(self, outputs: Tensor, inputs: Sequence[Inputs], probabilities: bool = False) -> list[Any]:
        if probabilities:
            return [dict(zip(self.classes, row, strict=True)) for row in self.values(outputs).tolist()]
        return [self.classes[index] for index in outputs.argmax(1).tolist()]

    def answer_cells(self, answer: Any, probabilities: bool = False) -> list[Any]:
        return [max(answer, key=answer.get), *answer.values()] if probabilities else [answer]

    def describe_targets(self, targets: Tensor, inputs: Inputs) -> str:
        return self.classes[int(targets)]

    @property
    def has_exclusive_classes(self) -> bool:
        return True

    def agreement(self, ours: Sequence[Tensor], experts: Sequence[Tensor]) -> float:
        return same_answers(*((each.argmax(1) for each in side) for side in (ours, experts)))

    def order_in(self, head: Task, classes: Sequence[str] | None) -> list[int]:
        """By the classes' names, which `classes` gives if the head's own will not do."""
        have, wanted = ([class_key(each) for each in names] for names in (classes or head.classes, self.classes))
        if sorted(have) == sorted(wanted):
            return [have.index(each) for each in wanted]
        fix = f"Give its outputs' order with --classes {head.name}={','.join(self.classes)}, rearranged as needed."
        require(
            classes is None and all(each in (f"label{index}", str(index)) for index, each in enumerate(have)),
            f"The classes of '{head.name}' ({', '.join(classes or head.classes)}) are not those of {self.name}. {fix}",
        )
        warn(f"'{head.name}' does not name its classes, so they are taken in {self.name}'s order. {fix}")
        return list(range(self.outputs))


def _find_classes(table: Table, cells: Cells) -> tuple[str, ...]:
    names: dict[str, str] = {}
    signed = is_signed(cells)
    for _, cell in cells:
        if not is_unlabelled(cell) or (signed and cell.strip()):
            names.setdefault(class_key(cell), class_key(cell) if is_number(cell) else cell.strip())
    if all(is_number(name) or is_missing(name) for name in names.values()):
        for line, cell in cells:
            require(
                is_number(cell) or is_unlabelled(cell),
                f"{table.path}, line {line}: '{cell}' stands among numbered classes. Empty the cell if it has no label.",
            )
    require(
        2 <= len(names) <= MOST_CLASSES,
        f"{table.path} has {len(names)} different labels, and a classifier needs 2 to {MOST_CLASSES}. Check --labels.",
    )
    order = sorted(names, key=lambda key: (0, float(key), key) if is_number(key) else (1, 0.0, key))
    return tuple(names[key] for key in order)
