"""The molecule modality: one SMILES in each row. RDKit is imported only when a molecule is read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from lightning_merge import defaults
from lightning_merge.errors import require
from lightning_merge.reporting import note
from lightning_merge.tables.columns import Inputs
from lightning_merge.tasks.modality import HELD_OUT_SHARE, Modality
from lightning_merge.tasks.rows import Rows, Split

if TYPE_CHECKING:
    from lightning_merge.tasks.molecules.examples import Molecules


class MoleculeModality(Modality):
    name = "molecule"
    lr = defaults.MOLECULE_LR
    runs_on_mps = False  # it has no sparse CSR kernels
    refusals: ClassVar[dict[str, str]] = {
        "align": "align is for text models: gmerge does the same for molecules.",
        "export --format onnx": "ONNX export is for text models: serve this one with predict or load.",
    }
    default_inputs = ("smiles",)
    usual_inputs = (("smiles",), ("mol",))

    def check_columns(self, inputs: Sequence[str], labels: Sequence[str]) -> None:
        require(len(inputs) == 1, "Name one SMILES column with --inputs.")
        require(labels, "Name the label columns with --labels.")

    def choose_objective(self, asked: str | None, numbers: set[str], columns: int) -> str:
        """In a table of assays, each column has its own kind."""
        return "assays" if asked in (None, "classes", "binary", "number") else asked

    def encode(
        self,
        inputs: Sequence[Inputs],
        tokenizer: Any = None,
        max_length: int | None = None,
        cache: bool = False,
        form: str = "as written",
        fingerprints: bool = False,
    ) -> Molecules:
        from lightning_merge.tasks.molecules.examples import Molecules

        return Molecules.encode([smiles for (smiles,) in inputs], cache, form, fingerprints)

    def split(self, rows: Rows, held_out: Sequence[Split], task: str) -> dict[Split, Rows]:
        """By scaffold."""
        from lightning_merge.tasks.molecules.splits import scaffold_split

        return self.take_parts(
            rows, scaffold_split([smiles for (smiles,) in rows.inputs], shares_for(held_out)), held_out, task
        )

    def take_parts(
        self, rows: Rows, parts: Sequence[list[int]], held_out: Sequence[Split], task: str
    ) -> dict[Split, Rows]:
        """`parts` has the training rows, and then those of each held-out split."""
        kept = sum(map(len, parts))
        require(kept, f"RDKit rejects every SMILES of '{task}'. Check --inputs.")
        require(
            all(parts),
            f"'{task}' has too few scaffolds or groups to split by. Give --validation and --test files, or another --split_by.",
        )
        if kept < len(rows):
            note(
                f"'{task}': skipped {len(rows) - kept} of {len(rows)} molecules that are empty, too large or rejected by RDKit."
            )
        names: list[Split] = ["train", *held_out]
        return {split: rows.take(part) for split, part in zip(names, parts, strict=True)}


def shares_for(held_out: Sequence[Split]) -> list[float]:
    return [round(1 - HELD_OUT_SHARE * len(held_out), 2), *[HELD_OUT_SHARE] * len(held_out)]


MOLECULES = MoleculeModality()
