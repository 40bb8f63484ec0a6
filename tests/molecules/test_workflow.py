import random
import shutil
from pathlib import Path

import pytest
import torch
from rdkit import Chem
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_merge import InputWarning, UserError, evaluate, export, finetune, gmerge, load, merge, predict
from lightning_merge.methods import METHODS
from lightning_merge.tables.table import Table
from tests import tiny
from tests.methods.helpers import DATA_FREE, inputs_for
from tests.molecules.fixtures import ADAPTERS, AWKWARD, SMILES, carbon_share
from tests.molecules.reference import pyg_batch


def adapter(model, task):
    return load_file(f"{model}/heads/{task}/adapter.safetensors")


def test_pretraining_and_experts_learn(gnn):
    first, *_, last = (
        tiny.scalars(f"{gnn['base']}/logs")["train/loss"]
        + tiny.scalars(f"{gnn['experts']['chloro']}/logs")["train/loss"]
    )
    assert last < first
    assert all(evaluate(expert, bootstrap=0)["mean_score"] > 75 for expert in gnn["experts"].values())
    predicted = load(gnn["experts"]["carbon"]).predict("carbon", SMILES)
    errors = torch.tensor(
        [each["share"] - carbon_share(smiles) for each, smiles in zip(predicted, SMILES, strict=True)]
    )
    assert errors.abs().mean() < 0.6 * torch.tensor([carbon_share(smiles) for smiles in SMILES]).std()


@pytest.mark.filterwarnings("ignore:adamerging")
@pytest.mark.parametrize("method", METHODS)
def test_every_method_merges_molecules(gnn, method):
    short = {} if method in DATA_FREE else {"examples": 9} if method in ("regmean", "fisher") else {"steps": 5}
    merge(**inputs_for(method, gnn), out="out", method={"name": method, **short}, others="sum")
    assert all((value > 0).all() for key, value in tiny.weights("out").items() if "running_var" in key)
    export("out", "single", "chloro")
    predictions = load("out").predict("chloro", AWKWARD)
    assert all(0 <= each["has_cl"] <= 1 for each in predictions)
    if method != "twin":  # emr's merged model runs atom by atom, and its export by environments, which rounds otherwise
        torch.testing.assert_close(
            load("single").predict("chloro", AWKWARD), predictions, rtol=0, atol=1e-6 * (method == "emr")
        )


def test_variances_never_fall_below_every_input(gnn):
    key = "batch_norms.0.running_var"
    for name, value in (("base", 1.0), ("a", 0.2), ("b", 0.3)):
        tiny.rewrite(
            shutil.copytree(gnn["experts"]["nitro"], name),
            lambda state, value=value: {**state, key: torch.full((24,), value)},
        )
    merge("base", {"a": "a", "b": "b"}, "out", {"name": "task_arithmetic", "scale": 1})
    torch.testing.assert_close(tiny.weights("out")[key], torch.full((24,), 0.2))


def test_hu_et_als_fine_tuned_state_dict_is_an_expert(gnn):
    state = tiny.weights(gnn["experts"]["nitro"])
    torch.save(
        {
            key.replace("head.", "graph_pred_linear.") if "head" in key else f"gnn.{key}": value
            for key, value in state.items()
        },
        "n.pth",
    )
    batch = pyg_batch(SMILES[:5])
    torch.testing.assert_close(load("n.pth")["n"](batch), load(gnn["experts"]["nitro"])["nitro"](batch))
    torch.save({key: value for key, value in state.items() if key != "gnns.1.mlp.2.bias"}, "n.pth")
    with pytest.raises(UserError, match=r"gnns\.1\.mlp\.2\.bias is absent"):
        load("n.pth")


def test_text_and_molecules_do_not_mix(gnn, bert):
    with pytest.raises(UserError, match="not a molecular GNN"):
        merge(gnn["base"], bert["experts"], "out")
    with pytest.raises(UserError, match="not a transformers model"):
        merge(bert["base"], gnn["experts"], "out")
    with pytest.raises(UserError, match="is a text task"):
        finetune("cola", gnn["base"], "out")


def test_adapters_recover_what_the_coarse_merge_loses(gnn, gmerged):
    merge(**gnn, out="coarse", method=tiny.read_json(f"{gmerged}/merge.json")["config"]["method"])
    tiny.assert_same_weights("coarse", gmerged)
    coarse = evaluate("coarse", bootstrap=0)["mean_normalized"]
    for router in (None, {"enabled": False}, {"top_k": 2}):
        assert evaluate(gmerged, router=router, bootstrap=0)["mean_normalized"] > max(95, coarse)
    events = EventAccumulator(f"{gmerged}/logs").Reload().Tags()
    assert "router/all sites" in events["images"] and {"md/nitro", "twd/nitro"} <= set(events["scalars"])


@pytest.mark.parametrize("off", ["md", "twd"])
def test_each_loss_works_alone(gnn, off):
    gmerge(**gnn, out="out", **ADAPTERS, **{f"{off}_weight": 0})
    curve = tiny.scalars("out/logs")["twd/chloro" if off == "md" else "md/chloro"]
    frozen = curve[len(curve) * 2 // 5 :]  # the loss jumps when the statistics are frozen
    assert frozen[-1] < 0.8 * frozen[0]
    assert bool(adapter("out", "chloro")["up"][-1].any()) == (off != "md")  # only MD reaches the pooled adapter


def test_a_prediction_depends_on_neither_batch_nor_atom_order(gmerged):
    model, chance = load(gmerged, router={"temperature": 0.1}), random.Random(0)
    smiles = [*chance.sample(SMILES, 12), *AWKWARD[:4]]

    def shuffled(each):
        molecule = Chem.MolFromSmiles(each)
        order = chance.sample(range(molecule.GetNumAtoms()), molecule.GetNumAtoms())
        return Chem.MolToSmiles(Chem.RenumberAtoms(molecule, order), canonical=False)

    for each, together in zip(smiles, model.predict("chloro", smiles), strict=True):
        assert model.predict("chloro", [shuffled(each)]) == [pytest.approx(together, abs=1e-5)]


def test_adding_a_task_retrains_nothing(gnn, gmerged):
    first_two = {task: gnn["experts"][task] for task in ("chloro", "nitro")}
    gmerge(first_two, "two", gnn["base"], **ADAPTERS)
    gmerge([gnn["experts"]["carbon"]], "three", model="two", **{**ADAPTERS, "rank": 16})
    tiny.assert_same_weights("two", "three")
    torch.testing.assert_close(adapter("two", "nitro"), adapter("three", "nitro"), rtol=0, atol=0)
    assert evaluate("three", bootstrap=0)["tasks"]["carbon"]["normalized"] > 80


def test_dropping_or_replacing_a_task_equals_a_fresh_gmerge(gnn):
    chloro, _, carbon = gnn["experts"].values()
    settings = {"steps": 4, "rank": 3, "seed": 2, "router": {"top_k": 1}}
    gmerge(**gnn, out="old", **settings)
    gmerge({"nitro": carbon}, "new", model="old", drop=["carbon"])
    gmerge({"chloro": chloro, "nitro": carbon}, "fresh", gnn["base"], **settings)
    tiny.assert_same_weights("new", "fresh")
    assert load("new").predict_all(AWKWARD) == load("fresh").predict_all(AWKWARD)


def test_gmerge_reads_no_labels_and_continues_after_an_interruption(gnn):
    Path("only.smi").write_text("\n".join(SMILES))
    options = {
        **gnn,
        **ADAPTERS,
        "steps": 12,
        "checkpoint_every": 5,
        "files": dict.fromkeys(gnn["experts"], "only.smi"),
    }
    gmerge(**options, out="whole")
    with pytest.raises(InterruptedError):
        gmerge(**options, out="out", trainer={"callbacks": [tiny.Interrupt(8)]})
    gmerge(**options, out="out")
    torch.testing.assert_close(adapter("out", "carbon"), adapter("whole", "carbon"))


def test_a_run_stopped_while_writing_still_gets_its_statistics(gnn, monkeypatch):
    gmerge(**gnn, out="whole", steps=3)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("lightning_merge.gmerging.module.write_gmerged", lambda *_, **__: 1 / 0)
        gmerge(**gnn, out="out", steps=3)
    gmerge(**gnn, out="out", steps=3)
    torch.testing.assert_close(adapter("out", "nitro"), adapter("whole", "nitro"))


def test_finetune_and_gmerge_on_two_ranks(gnn, assays):
    two = ["--trainer.devices", 2, "--trainer.accelerator", "cpu"]
    own = [
        "--task",
        "nitro",
        "--train",
        assays,
        "--labels",
        "has_n",
        "--lr",
        0.01,
        "--dropout",
        0,
        "--trainer.max_epochs",
        8,
    ]
    tiny.run("finetune", "--base", gnn["base"], "--out", "nitro", *own, *two)
    experts = ["--experts", "nitro", gnn["experts"]["chloro"]]
    adapters = [f"--{key}={value}" for key, value in ADAPTERS.items()]
    tiny.run("gmerge", "--base", gnn["base"], *experts, "--out", "out", *adapters, "--md_weight", 0.5, *two)
    results = evaluate("out")
    assert results["tasks"]["nitro"]["expert_score"] > 75 and results["mean_normalized"] > 90


def test_predict_scores_one_task_or_all(gmerged):
    Path("in.smi").write_text("ClCc1ccccc1 =first\nC(C broken\n\n" + "\n".join(AWKWARD))
    with pytest.warns(InputWarning, match="1 of 10 rows"):
        everything, one = (tiny.read_csv(predict(gmerged, "in.smi", f"{task}.csv", task)) for task in (None, "chloro"))
    assert list(everything[0]) == [
        "smiles",
        "name",
        "chloro:has_cl",
        "chloro:has_s",
        "nitro:has_n",
        "carbon:share",
        "error",
    ]
    assert [row["chloro:has_cl"] for row in everything] == [row["has_cl"] for row in one]
    assert (one[0]["name"], one[1]["has_cl"], one[1]["error"]) == ("'=first", "", "RDKit rejects the SMILES")
    assert all(0 <= float(row["has_cl"]) <= 1 for row in one[2:])


@pytest.mark.filterwarnings("ignore:.*have no prediction")
@pytest.mark.parametrize("ending", ["csv", "sdf"])
def test_worker_processes_and_arrays_of_labels_write_the_same_file(gmerged, ending, monkeypatch):
    Path("in.smi").write_text("\n".join([*SMILES[:30], "C(C", *AWKWARD]))
    monkeypatch.setattr("lightning_merge.evaluation.prediction._CHUNK_ROWS", 4)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    plain = predict(gmerged, "in.smi", f"plain.{ending}", device="cpu").read_text()
    if ending == "csv":
        monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
        with monkeypatch.context() as patched:
            patched.delattr("lightning_merge.serving.model.MultiTaskModel.answer")  # so only a worker can answer
            with pytest.warns(InputWarning, match="1 of 39 rows"):
                assert predict(gmerged, "in.smi", "shared.csv", device="cpu").read_text() == plain
        monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr("lightning_merge.tasks.task._MANY_LABELS", 2)
    assert predict(gmerged, "in.smi", f"arrays.{ending}", device="cpu").read_text() == plain


def test_the_tasks_share_one_reading_of_the_table(gmerged, monkeypatch):
    Path("in.csv").write_text("id,Structure\n1,ClCCN\n")
    opened, table = [], Table.__init__
    monkeypatch.setattr(Table, "__init__", lambda *given, **more: opened.append(table(*given, **more)))
    [row] = tiny.read_csv(predict(gmerged, "in.csv", "out.csv", inputs=["structure"]))
    assert float(row["nitro:has_n"]) == pytest.approx(load(gmerged).predict("nitro", ["ClCCN"])[0]["has_n"], abs=1e-5)
    assert len(opened) <= 2  # not once or twice for each of the three tasks


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_predictions(gmerged):
    expected = load(gmerged).predict("nitro", SMILES)
    assert load(gmerged, device="cuda").predict("nitro", SMILES) == [pytest.approx(each, abs=1e-3) for each in expected]
