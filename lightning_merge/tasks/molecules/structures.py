"""One form for a molecule, however its SMILES is spelt and whatever its counter-ion."""

from functools import cache
from typing import Any

from rdkit import Chem
from rdkit.Chem.MolStandardize import rdMolStandardize
from rdkit.Chem.SaltRemover import SaltRemover

AS_WRITTEN, CANONICAL, PARENT = "as written", "canonical", "parent"

# What RDKit's standardisation can change: a charge, a less common element such as a metal, or a sulfoxide.
_MAY_CHANGE = Chem.MolFromSmarts("[!+0,!#1&!#6&!#7&!#8&!#9&!#16&!#17&!#35&!#53,$([SX3]=O),$([S;X3,X4]=N)]")
_LARGE_COUNTER_IONS = {
    "besylate": "OS(=O)(=O)c1ccccc1",
    "citrate": "OC(=O)CC(O)(CC(=O)O)C(=O)O",
    "gluconate": "OCC(O)C(O)C(O)C(O)C(=O)O",
    "meglumine": "CNCC(O)C(O)C(O)C(O)CO",
    "napsylate": "OS(=O)(=O)c1ccc2ccccc2c1",
    "pamoate": "OC(=O)c1cc2ccccc2c(Cc2c(O)c(C(=O)O)cc3ccccc23)c1O",
    "succinate": "OC(=O)CCC(=O)O",
}


@cache
def _removers() -> tuple[Any, Any]:
    """RDKit has two lists of salts and solvents. Each lacks some of the other's, and both lack some large counter-ions."""
    salts: Any = SaltRemover()
    salts.salts += map(Chem.MolFromSmarts, _LARGE_COUNTER_IONS.values())
    return rdMolStandardize.FragmentRemover(), salts


def _parent(molecule: Any) -> Any:
    """Known salts and solvents go first, because a counter-ion can be larger than its drug."""
    if len(Chem.GetMolFrags(molecule)) == 1 and not molecule.HasSubstructMatch(_MAY_CHANGE):
        return molecule  # standardising takes ten times as long as parsing
    cleaned = Chem.MolFromSmiles(Chem.MolToSmiles(rdMolStandardize.Cleanup(molecule)))
    fragments, salts = _removers()
    return rdMolStandardize.ChargeParent(salts.StripMol(fragments.remove(cleaned), dontRemoveEverything=True))


def standardise(molecule: Any, form: str) -> Any:
    """None if RDKit cannot. Stereo tags are relative to the order of the atoms, so it is read again from its canonical SMILES."""
    if form == AS_WRITTEN:
        return molecule
    try:
        smiles = Chem.MolToSmiles(_parent(molecule) if form == PARENT else molecule)
    except (ValueError, RuntimeError, TypeError):
        return None
    return Chem.MolFromSmiles(smiles)
