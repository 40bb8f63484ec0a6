"""SMILES to the atom and bond indices of Hu et al.'s networks. Worker processes import this, so it avoids torch."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash
from rdkit import Chem, rdBase
from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles

from lightning_merge.tasks.molecules.fingerprints import fingerprint
from lightning_merge.tasks.molecules.structures import AS_WRITTEN, standardise

VERSION = 1
MAX_ATOMS = 2000
WILDCARD_ATOM = 118  # the row after the elements, which pre-training never used
ERRORS = ("", "the SMILES is empty", "RDKit rejects the SMILES", f"the molecule has over {MAX_ATOMS:,} atoms")

_ATOM = re.compile(r"\[[^\[\]]*\]|Br|Cl|[BCNOPSFIbcnops*]")
_MAX_CHARACTERS = 30 * MAX_ATOMS
# Any other chirality counts as unspecified, any other bond (dative, say) as single, any other direction as none.
_CHIRALITY = {Chem.ChiralType.CHI_TETRAHEDRAL_CW: 1, Chem.ChiralType.CHI_TETRAHEDRAL_CCW: 2}
_BOND = {Chem.BondType.DOUBLE: 1, Chem.BondType.TRIPLE: 2, Chem.BondType.AROMATIC: 3}
_DIRECTION = {Chem.BondDir.ENDUPRIGHT: 1, Chem.BondDir.ENDDOWNRIGHT: 2}


def parse(smiles: str, form: str = AS_WRITTEN) -> tuple[Any, int]:
    smiles = smiles.strip()
    if not smiles:
        return None, 1
    # Counted in the text, because ring perception on a huge molecule can take minutes.
    if len(smiles) > MAX_ATOMS and (len(smiles) > _MAX_CHARACTERS or len(_ATOM.findall(smiles)) > MAX_ATOMS):
        return None, 3
    options: Any = Chem.SmilesParserParams()
    options.parseName = False  # or "CC O" would be ethane, named O
    molecule = (
        Chem.MolFromSmiles(smiles, options) if smiles.isascii() else None
    )  # RDKit drops what follows such a character
    if molecule is not None and form != AS_WRITTEN:
        for atom in molecule.GetAtoms() if ":" in smiles else ():
            atom.SetAtomMapNum(0)  # it would take part in the canonical order
        molecule = standardise(molecule, form)
    return (molecule, 0) if molecule is not None and molecule.GetNumAtoms() else (None, 2)


def featurise(batch: Sequence[str], form: str = AS_WRITTEN, fingerprints: bool = False) -> dict[str, np.ndarray]:
    """`atoms` is (element, chirality) and `bonds` is (atom, atom, type, direction), molecule after molecule."""
    atoms: list[tuple[int, int]] = []
    bonds: list[tuple[int, int, int, int]] = []
    counts = np.zeros((len(batch), 3), dtype=np.int32)  # atoms, bonds, error
    with rdBase.BlockLogs():
        parsed = [parse(smiles, form) for smiles in batch]
        for index, (molecule, error) in enumerate(parsed):
            counts[index, 2] = error
            if molecule is None:
                continue
            counts[index, :2] = molecule.GetNumAtoms(), molecule.GetNumBonds()
            for atom in map(molecule.GetAtomWithIdx, range(molecule.GetNumAtoms())):
                atoms.append(((atom.GetAtomicNum() or WILDCARD_ATOM + 1) - 1, _CHIRALITY.get(atom.GetChiralTag(), 0)))
            for bond in map(molecule.GetBondWithIdx, range(molecule.GetNumBonds())):
                kind, direction = _BOND.get(bond.GetBondType(), 0), _DIRECTION.get(bond.GetBondDir(), 0)
                bonds.append((bond.GetBeginAtomIdx(), bond.GetEndAtomIdx(), kind, direction))
    arrays: dict[str, np.ndarray] = {
        "atoms": np.array(atoms, dtype=np.uint8).reshape(-1, 2),
        "bonds": np.array(bonds, dtype=np.int16).reshape(-1, 4),
        "counts": counts,
    }
    return arrays | (fingerprint([molecule for molecule, _ in parsed]) if fingerprints else {})


def identify(batch: Sequence[str], form: str = AS_WRITTEN) -> dict[str, np.ndarray]:
    """Hashes of each molecule's Bemis–Murcko scaffold, with chirality, and of its canonical SMILES. 0 if unreadable."""
    hashes = np.zeros((len(batch), 2), dtype=np.uint64)
    with rdBase.BlockLogs():
        for index, smiles in enumerate(batch):
            molecule, _ = parse(smiles, form)
            if molecule is not None:
                texts = MurckoScaffoldSmiles(mol=molecule, includeChirality=True), Chem.MolToSmiles(molecule)
                hashes[index] = [xxhash.xxh3_64_intdigest(text.encode()) for text in texts]
    return {"hashes": hashes}
