import re
from itertools import product

import pytest

from lightning_merge import finetune, gmerge, pretrain
from tests import tiny

RINGS = ["c1ccccc1", "c1ccncc1", "C1CCCCC1", "C1CCNCC1", "c1ccsc1", "C1CCOC1", "C1CC1", "c1ccoc1"]
GROUPS = ["Cl", "O", "N", "C", "ClCC(O)", "NC(=O)"]
SMILES = [group + first + "C" + second for group, first, second in product(GROUPS, RINGS, RINGS)]
AWKWARD = ["[Na+].[Cl-]", "C", "*CC", "N->[Pt](Cl)(Cl)<-N", "F[Pt@SP1](Cl)(Br)I", "C[C@H](N)O", "F/C=C/F", "[Og]"]
TASKS = {"chloro": ["has_cl", "has_s"], "nitro": ["has_n"], "carbon": ["share"]}
ADAPTERS = {"steps": 150, "batch_size": 32, "lr": 0.02, "rank": 12}  # from random weights, the experts drift far apart


def carbon_share(smiles):
    """In percent. Unlike a count, a share shows in the mean of the atoms' states."""
    atoms = re.findall("Cl|[A-Za-z]", smiles)
    return 100 * sum(atom in "Cc" for atom in atoms) / len(atoms)


@pytest.fixture(scope="session")
def assays(tmp_path_factory):
    rows = [
        (each, int("Cl" in each), int("s" in each) if number % 3 else "", int("n" in each.lower()), carbon_share(each))
        for number, each in enumerate(SMILES)
    ]
    header = ["SMILES", "has_cl", "has_s", "has_n", "share"]
    return tiny.write_csv(
        tmp_path_factory.mktemp("assays") / "assays.csv", header, [*rows, ("C(C", 1, 1, 1, 1), ("", 0, 0, 0, 0)]
    )


@pytest.fixture(scope="session")
def gnn(assays, tmp_path_factory):
    """A tiny pre-trained GIN and three experts, as arguments for merge."""
    root = tmp_path_factory.mktemp("gnn")
    base = str(pretrain(root / "base", train=assays, layers=2, width=24, trainer={"max_epochs": 2}))
    options = {"train": assays, "lr": 5e-3, "dropout": 0.125, "trainer": {"max_epochs": 6}}
    return {
        "base": base,
        "experts": {
            task: str(finetune(task, base, root / task, labels=labels, **options)) for task, labels in TASKS.items()
        },
    }


@pytest.fixture(scope="session")
def gmerged(gnn, tmp_path_factory):
    return str(gmerge(**gnn, out=tmp_path_factory.mktemp("gmerged") / "model", **ADAPTERS))
