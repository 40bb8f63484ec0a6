import gzip
import hashlib
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from rdkit import Chem
from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles
from sklearn import metrics

from lightning_merge import UserError
from lightning_merge.checkpoints import pretrained
from lightning_merge.checkpoints.opening import open_checkpoint
from lightning_merge.experts.pretraining import training_molecules
from lightning_merge.models.gnn import Encoder
from lightning_merge.tasks.catalog import BUILT_IN, load_splits, score
from lightning_merge.tasks.dataset import Dataset
from lightning_merge.tasks.kinds.binary import Binary
from lightning_merge.tasks.molecules import examples as molecules
from lightning_merge.tasks.molecules.featurise import featurise, parse
from lightning_merge.tasks.molecules.modality import MOLECULES
from lightning_merge.tasks.molecules.splits import scaffold_split
from lightning_merge.tasks.own_tasks import define_task
from lightning_merge.tasks.public import moleculenet as datasets
from tests import tiny
from tests.molecules.fixtures import AWKWARD, SMILES

SPLITS = ["train", "selection", "test"]
BINARY = Binary("t", MOLECULES, ("smiles",), ("a", "b", "c"))


def test_the_feature_mapping():
    assert featurise(["*[C@H](N)O"])["atoms"].tolist() == [[118, 0], [5, 2], [6, 0], [7, 0]]
    assert featurise(["F[Pt@SP1](Cl)(Br)I"])["atoms"][1].tolist() == [77, 0]
    assert featurise(["N->[Pt]", "C#N", "F/C=C\\F"])["bonds"][:, 2:].tolist() == [
        [0, 0],
        [2, 0],
        [0, 1],
        [1, 0],
        [0, 2],
    ]
    assert featurise(["[Na+].[Cl-]", " C "])["counts"].tolist() == [[2, 0, 0], [1, 0, 0]]


@pytest.mark.parametrize("form", ["as written", "parent"])
def test_features_are_what_rdkit_says_of_each_atom_and_bond(form):
    unusual = ["C~C", "[Mo]$[Mo]", "CN(C)(C)[Fe]", "c1ccccc1-c1ccccc1", "C:C", "[2H]C=CF", "C" * 200, "[H]/C(F)=C/F"]
    drawn = ["CC(N)O |(0,0,;1,0,;1.5,1,;1.5,-1,),wU:1.0|", "CC=CC |(0,1,;1,0,;2,0,;3,1,)|", "CC=CC |t:1|"]
    kinds, tags = {"DOUBLE": 1, "TRIPLE": 2, "AROMATIC": 3}, {"CHI_TETRAHEDRAL_CW": 1, "CHI_TETRAHEDRAL_CCW": 2}
    for smiles in (*SMILES[::7], *AWKWARD, *unusual, *drawn):
        molecule, found = parse(smiles, form)[0], featurise([smiles], form)
        assert found["atoms"].tolist() == [
            [(atom.GetAtomicNum() or 119) - 1, tags.get(atom.GetChiralTag().name, 0)] for atom in molecule.GetAtoms()
        ]
        assert sorted((*sorted(bond[:2]), *bond[2:]) for bond in found["bonds"].tolist()) == sorted(
            (
                *sorted([bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()]),
                kinds.get(bond.GetBondType().name, 0),
                {"ENDUPRIGHT": 1, "ENDDOWNRIGHT": 2}.get(bond.GetBondDir().name, 0),
            )
            for bond in molecule.GetBonds()
        )


def test_unreadable_molecules_keep_their_place():
    errors = molecules.Molecules.encode(["", "C(C", "CC O", "CCé", "C" * 2001, "C" * 2000, "C1" * 500_000]).errors
    assert [errors.get(index, "").split()[-1:] for index in range(7)] == [
        ["empty"],
        *[["SMILES"]] * 3,
        ["atoms"],
        [],
        ["atoms"],
    ]


def test_parallel_and_cached_features_equal_plain_ones(monkeypatch):
    monkeypatch.setattr(molecules, "_PARALLEL_FROM", 1)
    monkeypatch.setattr(molecules, "_CHUNK", 50)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    np.testing.assert_equal(molecules.cached(featurise, SMILES[:120]), featurise(SMILES[:120]))
    monkeypatch.delattr(molecules, "compute")
    np.testing.assert_equal(molecules.cached(featurise, SMILES[:120]), featurise(SMILES[:120]))


def test_the_scaffold_split():
    smiles = ["C1CC1", *["c1ccccc1" + "C" * n for n in range(7)], "bad", "C1CCC1", "C1CCCC1"]
    assert scaffold_split(smiles, [0.8, 0.1, 0.1]) == [[1, 2, 3, 4, 5, 6, 7, 10], [9], [0]]
    parts = scaffold_split(SMILES, [0.8, 0.1, 0.1])
    scaffolds = [{MurckoScaffoldSmiles(SMILES[index]) for index in part} for part in parts]
    assert sum(map(len, scaffolds)) == len(set.union(*scaffolds))


def test_csv_smi_and_sdf_give_the_same_rows():
    rows = [("CCO", "1"), ("c1ccccc1", ""), ("C[C@H](N)O", "0.0")]
    tiny.write_csv("t.csv", ["smiles", "active"], rows)
    Path("t.smi").write_text("SMILES\tactive\n" + "".join(f"{smiles}\t{label}\n" for smiles, label in rows))
    with Chem.SDWriter("t.sdf") as writer:
        for smiles, label in rows:
            molecule = Chem.MolFromSmiles(smiles)
            molecule.SetProp("active", label)
            writer.write(molecule)
    Path("t.sdf.gz").write_bytes(gzip.compress(Path("t.sdf").read_bytes()))
    for file in ("t.csv", "t.smi", "t.sdf", "t.sdf.gz"):
        read = Dataset().read(define_task("t", MOLECULES, {"train": file}, ["smiles"], ["active"], None), file)
        assert read.inputs == [(smiles,) for smiles, _ in rows]
        np.testing.assert_equal(read.targets[:, 0].numpy(), [1, np.nan, 0])


def test_missing_labels_are_masked_and_one_class_labels_left_out():
    torch.manual_seed(0)
    outputs = (50 * torch.randn(40, 3)).requires_grad_()
    targets = torch.randint(2, (40, 3)).float()
    targets[::3, 0], targets[:, 2] = torch.nan, 1
    known = ~targets.isnan()
    expected = [metrics.roc_auc_score(targets[known[:, n], n], outputs.detach()[known[:, n], n]) for n in (0, 1)]
    assert score(BINARY, outputs.detach(), targets) == (pytest.approx(50 * sum(expected)), ("c",))
    loss = BINARY.loss(outputs, targets)
    loss.backward()
    torch.testing.assert_close(
        loss, torch.nn.functional.binary_cross_entropy_with_logits(outputs[known], targets[known])
    )
    assert not outputs.grad[~known].any()


def test_moleculenet_downloads_once_and_pretraining_avoids_held_out_molecules(server, monkeypatch):
    folder, address = server
    monkeypatch.setattr(datasets, "MOLECULENET_URL", address)
    file = tiny.write_csv(
        folder / "BBBP.csv", ["num", "p_np", "smiles"], [(n, n % 2, each) for n, each in enumerate(SMILES)]
    )
    task = BUILT_IN["bbbp"].task(None)
    Path(file).unlink()
    splits = load_splits(task, None, SPLITS)
    assert sum(map(len, splits.values())) == len(SMILES)
    respelled = Chem.MolToSmiles(Chem.MolFromSmiles(splits["test"].inputs[0][0]), rootedAtAtom=4)
    chosen = training_molecules(
        ["bbbp"], tiny.write_csv("own.csv", ["smiles"], [[respelled], ["CCCCCBr"]]), ["smiles"], None
    )
    assert set(chosen.inputs) - set(splits["train"].inputs) == {("CCCCCBr",)}
    with pytest.raises(UserError, match=r"Offline, put bace\.csv in ROOT/moleculenet"):
        BUILT_IN["bace"].task(None)


def test_ogb_downloads_and_uses_its_own_split_and_evaluator(server, monkeypatch):
    folder, address = server
    monkeypatch.setattr(datasets, "OGB_URL", address)
    files = {"mapping/mol": "y,smiles,mol_id\n1.5,C,a\n2.5,CC,b\n4,CCC,c\n7,CCCC,d\n"}
    files |= {"split/scaffold/train": "3\n", "split/scaffold/valid": "0\n", "split/scaffold/test": "1\n2\n"}
    for name, content in files.items():
        Path("esol", name).parent.mkdir(parents=True, exist_ok=True)
        Path("esol", f"{name}.csv.gz").write_bytes(gzip.compress(content.encode()))
    shutil.make_archive(folder / "esol", "zip", ".", "esol")
    task = BUILT_IN["ogbg-molesol"].task(None)
    test = load_splits(task, None, SPLITS)["test"]
    assert test.inputs == [("CC",), ("CCC",)]
    assert score(task, test.targets + 2, test.targets).value == pytest.approx(2)
    assert sys.modules["ogb.version"].check_outdated is None


def test_pretrained_encoders_download_and_are_checked(server, monkeypatch):
    folder, address = server
    torch.save(Encoder("gin", 1, 4).state_dict(), folder / "e.pth")
    monkeypatch.setattr(pretrained, "URL", address)
    monkeypatch.setitem(pretrained.PRETRAINED, "gin_contextpred", ("e.pth", "0" * 64))
    with pytest.raises(UserError, match="checksum"):
        open_checkpoint("gin_contextpred")
    monkeypatch.setitem(
        pretrained.PRETRAINED, "gin_contextpred", ("e.pth", hashlib.sha256((folder / "e.pth").read_bytes()).hexdigest())
    )
    assert open_checkpoint("gin_contextpred").network == {"conv": "gin", "layers": 1, "width": 4}


@pytest.mark.data
@pytest.mark.parametrize(("name", "sizes"), [("bbbp", [1631, 204, 204]), ("bace", [1210, 151, 152])])
def test_real_splits_have_ogbs_sizes(name, sizes, real_data):
    for each in (name, f"ogbg-mol{name}"):
        assert list(map(len, load_splits(BUILT_IN[each].task(real_data), real_data, SPLITS).values())) == sizes


@pytest.mark.data
def test_real_label_columns(real_data):
    counts = {"tox21": 12, "toxcast": 617, "sider": 27, "clintox": 2, "bbbp": 1, "bace": 1, "hiv": 1, "muv": 17}
    assert {name: BUILT_IN[name].task(real_data).outputs for name in counts} == counts
