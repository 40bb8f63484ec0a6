"""Assay tables as chemists keep them."""

import math
import random
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from rdkit import Chem
from rdkit.Chem import AllChem
from rdkit.Chem.MolStandardize import rdMolStandardize
from rdkit.ML.Scoring.Scoring import CalcEnrichment
from sklearn import metrics
from sklearn.kernel_ridge import KernelRidge

from lightning_merge import InputWarning, UserError, evaluate, finetune, load, merge, predict
from lightning_merge.experts.calibration import blend, conformal_half_width, fit_kernel
from lightning_merge.tasks.catalog import dataset_of, find_task, load_splits
from lightning_merge.tasks.label_measures import LabelColumn
from lightning_merge.tasks.metrics import enrichment
from lightning_merge.tasks.molecules.featurise import parse
from lightning_merge.tasks.molecules.modality import MOLECULES
from lightning_merge.tasks.registry import task_from_record
from tests import tiny
from tests.molecules.fixtures import SMILES, carbon_share

SPLITS = ["train", "selection", "test"]
ONE_EPOCH = {"trainer": {"max_epochs": 1}}


def define(rows, labels=("y",), extra=(), **options):
    return find_task(
        "t", MOLECULES, None, tiny.write_csv("t.csv", ["smiles", *labels, *extra], rows), labels=labels, **options
    )


def read(task, file="t.csv"):
    return dataset_of(task).read(task, file)


def spellings(smiles, count=12):
    return Chem.MolToRandomSmilesVect(Chem.MolFromSmiles(smiles), count, randomSeed=1)


@pytest.mark.parametrize(
    ("molecule", "salts"),
    [
        (
            "C[C@H](N)[C@@H](O)/C=C/c1ccccc1",
            ["C[C@H]([NH3+])[C@@H](O)/C=C/c1ccccc1.[Cl-]", "O.Cl.C[C@H](N)[C@@H](O)/C=C/c1ccccc1"],
        ),
        (
            "C[C@H](N)CC",
            [
                "C[C@H](N)CC.Cc1ccc(cc1)S(=O)(=O)O",
                "C[C@H]([NH3+])CC.[O-]C(=O)CC(O)(CC(=O)O)C(=O)O",
                "[CH3:4][C@H](N)[CH2:1]C",
            ],
        ),
        ("CC(=O)Oc1ccccc1C(=O)O", ["CC(=O)Oc1ccccc1C(=O)[O-].[Na+]", "CC(=O)Oc1ccccc1C(=O)O[Na]"]),
        ("CS(=O)c1ccccc1", ["C[S+]([O-])c1ccccc1"]),
    ],
)
def test_one_molecule_has_one_answer(gmerged, molecule, salts):
    first, *others = load(gmerged).predict_all([Chem.MolFromSmiles(molecule), *spellings(molecule), *salts])
    for task, answer in first.items():
        assert [each[task] for each in others] == [pytest.approx(answer, abs=1e-4)] * len(others)


def test_enantiomers_stay_apart_and_salts_can_be_kept(gnn, assays):
    left, right = load(gnn["experts"]["carbon"]).predict("carbon", ["C[C@H](N)CC", "C[C@@H](N)CC"])
    assert left != right
    finetune("t", gnn["base"], "t", train=assays, labels=["share"], standardise=False, fingerprints=False, **ONE_EPOCH)
    base, salt, *spelt = load("t").predict("t", ["C[C@H](N)CC", "C[C@H](N)CC.Cl", *spellings("C[C@H](N)CC")])
    assert base != salt and spelt == [pytest.approx(base, abs=1e-4)] * 12
    assert not list(Path("t").glob("finger*"))
    with pytest.raises(UserError, match="--fingerprints true"):
        load("t").predict("t", ["C"], domain=True)


@pytest.mark.data
def test_skipping_standardisation_where_it_cannot_matter(real_data):
    for smiles in pd.read_csv(real_data / "moleculenet/sider.csv.gz")["smiles"][::3]:
        if "." not in smiles and (molecule := Chem.MolFromSmiles(smiles)).GetNumAtoms() > 1:
            assert Chem.MolToSmiles(parse(smiles, "parent")[0]) == Chem.CanonSmiles(
                Chem.MolToSmiles(rdMolStandardize.ChargeParent(molecule))
            )


def test_each_column_has_its_own_kind():
    rows = [
        ("C", 1, -1, "7.5", "1e4"),
        ("CC", 0, 1, "> 10", "10"),
        ("CCC", "", -1, "≤4", "<1"),
        ("CCCC", "yes", "", "", ""),
    ]
    task = define(rows, ("active", "signed", "pIC50", "IC50"), log=["ic50"])
    nan = math.nan
    values = [[1, 0, 7.5, 4], [0, 1, 10, 1], [nan, 0, 4, 0], [1, nan, nan, nan]]
    sides = [[0, 0, 0, 0], [0, 0, 1, 0], [nan, 0, -1, -1], [0, nan, nan, nan]]
    torch.testing.assert_close(read(task).targets, torch.tensor(np.hstack([values, sides])).float(), equal_nan=True)
    assert task.answers(torch.tensor([[0.0, 0.0, 6.0, 2.0]]), []) == [
        {"active": 0.5, "signed": 0.5, "pIC50": 6, "IC50": 100}
    ]
    only_inactive = tiny.write_csv("test.csv", ["smiles", *task.labels], [("N", 0, -1, 5, 5)])
    assert read(task, only_inactive).targets[0, 1] == 0
    assert task_from_record(task.to_record(), "here") == task
    with pytest.raises(UserError, match="line 2: '0' in column 'y' has no logarithm"):
        read(define([("C", 0), ("CC", 5)], log=["y"]))


def test_a_bound_costs_only_when_it_is_broken():
    task = define([("C", ">10"), ("CC", "<4"), ("CCC", "6")])
    targets = read(task).targets
    assert task.loss(torch.tensor([[12.0], [1.0], [6.0]]), targets) == 0
    assert task.loss(torch.tensor([[8.0], [5.0], [9.0]]), targets) == pytest.approx((4 + 1 + 9) / 3)


def test_a_column_over_many_decades_is_offered_its_logarithm():
    with pytest.warns(InputWarning, match="spans 6 decades.*--log y"):
        define([(smiles, 10 ** (number % 7)) for number, smiles in enumerate(SMILES)])


def test_duplicates_are_counted_and_resolved():
    rows = [
        ("CCO", 1, 5),
        ("OCC", 0, 7),
        ("CCN", 1, ">9"),
        ("CCN.Cl", 1, 4),
        ("NCC", 0, ""),
        ("CCC", 0, ">8"),
        ("C(C)C", "", ">8"),
    ]
    with pytest.warns(InputWarning, match="4 duplicate rows, of 3 molecules, and 2 have opposite labels"):
        found = read(define(rows, ("active", "value")))
    expected = torch.tensor([[math.nan, 6, math.nan, 0], [1, 4, 0, 0], [0, 8, 0, 1]])
    torch.testing.assert_close(found.targets, expected, equal_nan=True)


def test_a_test_file_with_training_molecules_and_too_few_actives_is_said_first(gnn, capsys):
    tiny.write_csv("train.csv", ["smiles", "y"], [(each, int("s" in each)) for each in SMILES[:100]])
    tiny.write_csv("test.csv", ["smiles", "y"], [(spellings(SMILES[0])[3], 0), ("CCO", 1), ("CCN", 0)])
    options = {
        "train": "train.csv",
        "labels": ["y"],
        "validation": tiny.write_csv("v.csv", ["smiles", "y"], [("CCCl", 0), ("CS", 1)]),
    }
    with pytest.warns(InputWarning, match="1 of its 3 molecules are also in the training rows"):
        finetune("t", gnn["base"], "t", test="test.csv", **options, **ONE_EPOCH)
    assert "test split of 't' has too few actives or inactives to score well: y (1)" in capsys.readouterr().err
    with pytest.warns(InputWarning, match="test.csv: 1 of its 3"):
        evaluate("t", files=["test.csv"], bootstrap=0)


def members(task):
    return [{smiles for (smiles,) in rows.inputs} for rows in load_splits(task, None, SPLITS).values()]


@pytest.mark.parametrize("way", ["random", "cluster"])
def test_splits_that_no_row_order_changes(way):
    rows = [(each, 0.5 * number) for number, each in enumerate(SMILES)]
    parts = members(define(rows, split_by=way))
    assert parts == members(define(rows[::-1], split_by=way)) and sum(map(len, parts)) == len(set.union(*parts)) == len(
        SMILES
    )
    assert 0.7 < len(parts[0]) / len(SMILES) <= 0.8 and all(parts)


def test_splits_by_a_column():
    days = random.Random(0).sample(range(1000), 100)
    dates = {each: str(np.datetime64("2020-01-01") + day) for each, day in zip(SMILES, days, strict=False)}
    parts = members(define([(each, 0.5, date) for each, date in dates.items()], extra=["when"], split_by="when"))
    in_order = sorted(dates, key=dates.get)
    assert parts == [set(in_order[:80]), set(in_order[80:90]), set(in_order[90:])]
    named = [(each, 0.5, "Test" if number < 7 else "train") for number, each in enumerate(SMILES[:57])]
    train, selection, test = members(define(named, extra=["set"], split_by="set"))
    assert (len(train), len(selection), test) == (45, 5, set(SMILES[:7]))
    with pytest.raises(UserError, match="'03/04/2021' in column 'when' is no number, no date"):
        members(define([("C", 0.5, "03/04/2021")], extra=["when"], split_by="when"))


def test_cross_validation_tests_every_molecule_once(gnn, assays):
    task = define([(each, 0.5) for each in SMILES])
    folds = [members(replace(task, fold=(fold, 3))) for fold in range(3)]
    assert sorted(each for *_, test in folds for each in test) == sorted(SMILES)
    assert all(sum(map(len, parts)) == len(set.union(*parts)) == len(SMILES) for parts in folds)
    finetune("t", gnn["base"], "t", train=assays, labels=["share"], folds=2, **ONE_EPOCH)
    scores = tiny.read_json("t/task.json")["training"]["cross_validation"]
    assert (
        scores["mean"]["rmse"] == pytest.approx(np.mean([fold["rmse"] for fold in scores["folds"]]))
        and len(scores["folds"]) == 2
    )
    assert not list(Path().glob(".t.*"))


def test_the_kernel_is_scikit_learns_ridge_on_its_definition():
    molecules = MOLECULES.encode([(each,) for each in SMILES[::4]], fingerprints=True)
    counts, described = molecules.morgan.astype(float), molecules.descriptors.astype(float)
    truth = torch.randn(len(counts), generator=torch.Generator().manual_seed(0))
    gaps = truth.masked_fill(torch.arange(len(truth)) % 3 == 0, torch.nan)
    shared, standard = np.sqrt(counts) @ np.sqrt(counts).T, (described - described.mean(0)) / described.std(0)
    matrix = shared / (counts.sum(1)[:, None] + counts.sum(1) - shared) + 3 * metrics.pairwise.rbf_kernel(
        standard, gamma=1 / 54
    )
    inputs = torch.from_numpy(molecules.morgan), torch.from_numpy(molecules.descriptors)
    kernel, means = fit_kernel(*inputs, [LabelColumn("y", False, each, each) for each in (truth, gaps)])
    for found, labels, mean in zip(kernel(*inputs).T, (truth, gaps), means, strict=True):
        known = ~labels.isnan().numpy()
        ridge = KernelRidge(alpha=0.3, kernel="precomputed").fit(
            matrix[known][:, known], (labels - mean).numpy()[known]
        )
        np.testing.assert_allclose(found, ridge.predict(matrix[:, known]), atol=2e-3)


def test_conformal_intervals_cover_nine_in_ten():
    errors = torch.randn(3000, 20, generator=torch.Generator().manual_seed(0))
    covered = [abs(row[0]) <= conformal_half_width(row[1:], torch.zeros(19)) for row in errors]
    assert np.mean(covered) == pytest.approx(0.9, abs=0.015)
    assert conformal_half_width(errors[0, :8], torch.zeros(8)) is None


def test_an_overconfident_network_is_calibrated():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(20_000, generator=generator)
    record, _ = blend(
        [LabelColumn("y", True, 3 * logits + 3, torch.bernoulli(logits.sigmoid(), generator=generator))], None
    )
    assert (record["scale"][0], record["offset"][0]) == pytest.approx((1 / 3, -1), abs=0.06)


@pytest.mark.parametrize("share", [0.01, 0.05, 0.1])
def test_enrichment_is_rdkits(share):
    generator = torch.Generator().manual_seed(0)
    scores = torch.randn(1000, generator=generator)
    actives = torch.bernoulli((2 * scores - 3).sigmoid(), generator=generator)
    ranked = actives[scores.argsort(descending=True), None].tolist()
    assert enrichment(scores, actives, share) == pytest.approx(CalcEnrichment(ranked, 0, [share])[0], rel=1e-5)
    assert enrichment(torch.zeros(1000), actives, share) == pytest.approx(1)


def test_scores_a_forest_and_plots(gmerged, assays):
    scores = evaluate(gmerged, baseline="forest", plots="plots", bootstrap=20)["tasks"]
    test = load_splits(load(gmerged).definitions["carbon"], None, ["test"])["test"]
    truth = [carbon_share(smiles) for (smiles,) in test.inputs]
    predicted = [each["share"] for each in load(gmerged).predict("carbon", test.inputs)]
    assert scores["carbon"]["rmse"] == pytest.approx(metrics.root_mean_squared_error(truth, predicted), rel=1e-3)
    assert scores["carbon"]["forest"]["r2"] > 0.5 and scores["nitro"]["forest"]["score"] > 80
    assert set(scores["chloro"]["classes"]) == {"has_cl", "has_s"} and scores["nitro"]["enrichment_10"] > 1
    assert sorted(path.name for path in Path("plots").glob("*.png")) == ["carbon.png", "chloro.png", "nitro.png"]


def test_the_domain_and_intervals_survive_a_merge(gnn, gmerged):
    known = load_splits(load(gmerged).definitions["carbon"], None, ["train"])["train"].inputs[0][0]
    Path("in.smi").write_text(f"{known} known\nO water\n")
    merge(**gnn, out="plain")
    expert, adapted, plain = (
        tiny.read_csv(predict(model, "in.smi", "out.csv", "carbon", domain=True, overwrite=True))
        for model in (gnn["experts"]["carbon"], gmerged, "plain")
    )
    for rows in (expert, adapted, plain):
        assert [(float(row["carbon:similarity"]), row["carbon:in_domain"]) for row in rows] == [
            (pytest.approx(1), "true"),
            (pytest.approx(0, abs=0.1), "false"),
        ]
    widths = [float(rows[0]["share:high"]) - float(rows[0]["share:low"]) for rows in (expert, adapted)]
    assert 0 < widths[0] < widths[1] and "share:low" not in plain[0]
    assert "fingerprints" in tiny.read_json("plain/merge.json")["stores"]
    Path("plain/heads/nitro/fingerprints.safetensors").unlink()
    with pytest.raises(UserError, match=r"fingerprints\.safetensors is missing"):
        load("plain")


def test_an_sd_file_keeps_its_coordinates_and_a_workbook_trains(gnn, gmerged):
    molecule = Chem.AddHs(Chem.MolFromSmiles(SMILES[9]))
    AllChem.EmbedMolecule(molecule, randomSeed=0)
    molecule.SetProp("batch", "7")
    with Chem.SDWriter("in.sdf") as writer:
        writer.write(molecule)
    Path("in.csv").write_text(f"smiles,name\n{SMILES[9]},first\nC(C,$$$$\n")
    [expected] = load(gmerged).predict("carbon", [molecule])
    [posed] = Chem.SDMolSupplier(str(predict(gmerged, "in.sdf", "out.sdf")), removeHs=False)
    np.testing.assert_allclose(posed.GetConformer().GetPositions(), molecule.GetConformer().GetPositions(), atol=1e-3)
    with pytest.warns(InputWarning, match="1 of 2 rows"):
        drawn, broken = Chem.SDMolSupplier(str(predict(gmerged, "in.csv", "out.sdf", overwrite=True)))
    assert [each.GetDoubleProp("carbon:share") for each in (posed, drawn)] == pytest.approx(
        [expected["share"]] * 2, rel=1e-5
    )
    assert (posed.GetProp("batch"), drawn.GetProp("_Name"), broken.GetProp("error")) == (
        "7",
        "first",
        "RDKit rejects the SMILES",
    )
    frame = pd.DataFrame(
        {
            "smiles": SMILES,
            "nM": [">900" if "s" in each else 20 + len(each) for each in SMILES],
            "active": ["Cl" in each for each in SMILES],
        }
    )
    frame.to_excel("t.xlsx", index=False)
    finetune("t", gnn["base"], "t", train="t.xlsx", labels=["nM", "active"], log=["nM"], split_by="random", **ONE_EPOCH)
    weak, potent = load("t").predict("t", ["Cc1ccsc1Cc1ccccc1", "ClC1CC1Cc1ccccc1"])
    assert weak["nM"] > 200 > 100 > potent["nM"] and weak["active"] < 0.5 < potent["active"]


def test_one_tasks_column_serves_every_task(gnn):
    expert = shutil.copytree(gnn["experts"]["nitro"], "nitro")
    tiny.edit_json("nitro/task.json", inputs=["structure"])
    merge(gnn["base"], [gnn["experts"]["carbon"], expert], "merged")
    [row] = tiny.read_csv(predict("merged", tiny.write_csv("in.csv", ["structure"], [["CCN"]]), "out.csv"))
    assert list(row) == ["structure", "carbon:share", "nitro:has_n", "error"] and row["carbon:share"]
