"""The text modality: one text or a pair in each row."""

from collections.abc import Sequence
from typing import Any, ClassVar

from lightning_merge import defaults
from lightning_merge.errors import require
from lightning_merge.tables.columns import Inputs
from lightning_merge.tables.labels import number_in
from lightning_merge.tasks.modality import HELD_OUT_SHARE, Modality
from lightning_merge.tasks.rows import Rows, Split
from lightning_merge.tasks.text.tokens import DEFAULT_MAX_LENGTH, Tokens

_MOST_WHOLE_NUMBER_CLASSES = 20
_MOST_SELECTION_ROWS = 1000


class TextModality(Modality):
    name = "text"
    lr = defaults.TEXT_LR
    refusals: ClassVar[dict[str, str]] = {"gmerge": "gmerge is for molecule models: use merge, and then align."}
    usual_inputs = (("text", "text_pair"), ("text",))
    has_tokens = True
    answer_column = "prediction"

    def check_columns(self, inputs: Sequence[str], labels: Sequence[str]) -> None:
        require(1 <= len(inputs) <= 2, "Name one or two text columns with --inputs.")
        require(labels, "Name the label column with --labels.")

    def choose_objective(self, asked: str | None, numbers: set[str], columns: int) -> str:
        measured = any(not number_in(key).is_integer() for key in numbers) or len(numbers) > _MOST_WHOLE_NUMBER_CLASSES
        require(asked != "assays", "--objective assays is for molecules.")
        if columns > 1:
            require(asked in (None, "binary", "number"), f"--objective {asked} takes one label column, not {columns}.")
            return asked or ("binary" if numbers <= {"0", "1", "-1"} else "number")
        return asked or ("number" if measured else "classes")

    def encode(
        self, inputs: Sequence[Inputs], tokenizer: Any = None, max_length: int | None = None, cache: bool = False
    ) -> Tokens:
        return Tokens.encode(tokenizer, inputs, max_length or DEFAULT_MAX_LENGTH)

    def split(self, rows: Rows, held_out: Sequence[Split], task: str) -> dict[Split, Rows]:
        """By a hash of each row's text, so that repeats stay together."""
        rows = rows.labelled(f"The training file of '{task}'")
        count = int(HELD_OUT_SHARE * len(rows))
        splits: dict[Split, Rows] = {}
        if "test" in held_out:
            rows, splits["test"] = rows.split_off(count)
        if "selection" in held_out:
            rows, splits["selection"] = rows.split_off(min(count, _MOST_SELECTION_ROWS))
        return {"train": rows, **splits}


TEXT = TextModality()
