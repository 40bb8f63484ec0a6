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
_BOND_BY_HALVES = np.array([0, 0, 0, 3, 1, 0, 2, 0, 0])  # of its order
_MAY_BE_CHIRAL, _MAY_BE_DIRECTED = re.compile(r"[@|]"), re.compile(r"[/\\|]")  # CXSMILES has more stereo between bars
_LARGEST_MATRIX = 150  # atoms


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


def _atoms(molecules: Sequence[Any], may_be_chiral: Sequence[object]) -> np.ndarray:
    numbers, tags = list[int](), list[int]()
    for molecule, has_tags in zip(molecules, may_be_chiral, strict=True):
        atoms = list(map(molecule.GetAtomWithIdx, range(molecule.GetNumAtoms())))
        numbers += map(Chem.Atom.GetAtomicNum, atoms)
        tags += [_CHIRALITY.get(atom.GetChiralTag(), 0) for atom in atoms] if has_tags else [0] * len(atoms)
    elements = np.array(numbers, dtype=np.uint8)
    return np.stack([np.where(elements, elements - 1, WILDCARD_ATOM), np.array(tags, dtype=np.uint8)], axis=1)


def _bonds(molecule: Any, may_be_directed: object) -> np.ndarray:
    """Asking RDKit about each bond takes as long as parsing, so the matrix of bond orders serves where it says everything."""
    count, size = molecule.GetNumBonds(), molecule.GetNumAtoms()
    if not may_be_directed and size <= _LARGEST_MATRIX:
        orders = Chem.GetAdjacencyMatrix(molecule, useBO=True).ravel()
        [places] = (orders > 0).nonzero()
        if len(places) == 2 * count:  # a dative bond has no order at one end
            found = np.zeros((4, 2 * count), dtype=np.int16)
            found[:2], found[2] = divmod(places, size), _BOND_BY_HALVES[(2 * orders[places]).astype(int)]
            return found.T[found[0] < found[1]]
    rows = [
        (
            bond.GetBeginAtomIdx(),
            bond.GetEndAtomIdx(),
            _BOND.get(bond.GetBondType(), 0),
            _DIRECTION.get(bond.GetBondDir(), 0),
        )
        for bond in map(molecule.GetBondWithIdx, range(count))
    ]
    return np.array(rows, dtype=np.int16).reshape(-1, 4)


def featurise(batch: Sequence[str], form: str = AS_WRITTEN, fingerprints: bool = False) -> dict[str, np.ndarray]:
    """`atoms` is (element, chirality) and `bonds` is (atom, atom, type, direction), molecule after molecule."""
    with rdBase.BlockLogs():
        parsed = [
            parse(smiles, form) for smiles in batch
        ]  # a stage at a time, whose code stays in the processor's cache
    read = [(molecule, smiles) for (molecule, error), smiles in zip(parsed, batch, strict=True) if not error]
    bonds = [_bonds(molecule, _MAY_BE_DIRECTED.search(smiles)) for molecule, smiles in read]
    counts = [(0, 0, error) if error else (each.GetNumAtoms(), each.GetNumBonds(), 0) for each, error in parsed]
    arrays = {
        "atoms": _atoms([molecule for molecule, _ in read], [_MAY_BE_CHIRAL.search(smiles) for _, smiles in read]),
        "bonds": np.concatenate([np.zeros((0, 4), dtype=np.int16), *bonds]),
        "counts": np.array(counts, dtype=np.int32).reshape(-1, 3),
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
