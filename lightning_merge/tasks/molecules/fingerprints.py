"""What the kernel and the forest see of a molecule: Morgan counts, and a few descriptors that a count cannot show."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from rdkit.Chem import rdFingerprintGenerator
from rdkit.Chem import rdMolDescriptors as descriptors

BITS, RADIUS, DESCRIPTORS = 2048, 2, 9


@cache
def _morgan() -> Any:
    return rdFingerprintGenerator.GetMorganGenerator(radius=RADIUS, fpSize=BITS)


def _describe(molecule: Any) -> list[float]:
    return [
        *descriptors.CalcCrippenDescriptors(molecule),
        descriptors.CalcTPSA(molecule),
        molecule.GetNumHeavyAtoms(),
        descriptors.CalcNumLipinskiHBD(molecule),
        descriptors.CalcNumLipinskiHBA(molecule),
        descriptors.CalcNumRotatableBonds(molecule),
        descriptors.CalcNumAromaticRings(molecule),
        descriptors.CalcFractionCSP3(molecule),
    ]


def fingerprint(molecules: Sequence[Any]) -> dict[str, np.ndarray]:
    """A molecule that is None gets zeros."""
    morgan, described = np.zeros((len(molecules), BITS), np.uint8), np.zeros((len(molecules), DESCRIPTORS), np.float32)
    for index, molecule in enumerate(molecules):
        if molecule is not None:
            morgan[index], described[index] = (
                _morgan().GetCountFingerprintAsNumPy(molecule).clip(max=255),
                _describe(molecule),
            )
    return {"morgan": morgan, "descriptors": described}
