"""The contract that every kind of task inherits. A new file in tasks/kinds/ is tested here with no edit."""

import json

import pytest
import torch

from lightning_merge.tasks.catalog import dataset_of, score
from lightning_merge.tasks.own_tasks import define_task
from lightning_merge.tasks.registry import task_from_record
from lightning_merge.tasks.task import KINDS
from lightning_merge.tasks.text.modality import TEXT
from tests import tiny

LABELS = [0, 1, 1, 0, "", 1, 0, 0]  # every kind that labels a whole input can read these
HEADED = {name: kind for name, kind in KINDS.items() if kind.head}
TRAINABLE = [name for name, kind in HEADED.items() if not kind.per_token and name != "assays"]  # see test_assays.py


@pytest.fixture(params=TRAINABLE)
def labelled(request):
    """A task of each kind, and its targets."""
    file = tiny.write_csv("t.csv", ["text", "y"], [(f"row {n}", label) for n, label in enumerate(LABELS)])
    task = define_task("t", TEXT, {"train": file}, ["text"], ["y"], request.param)
    targets = dataset_of(task).read(task, file).targets
    assert targets[:, 0].isnan().tolist() == [label == "" for label in LABELS]
    return task.scaled_to(targets), targets


def fitted(task, targets):
    outputs = torch.zeros(len(targets), task.outputs, requires_grad=True)
    optimizer = torch.optim.Adam([outputs], lr=0.1)
    for _ in range(150):
        optimizer.zero_grad()
        task.loss(outputs, targets).backward()
        optimizer.step()
    return outputs.detach()


def test_minimising_the_loss_gives_the_labels_and_the_best_score(labelled):
    task, targets = labelled
    targets = targets[~targets[:, 0].isnan()]
    outputs = fitted(task, targets)
    answers = list(map(float, task.answers(outputs, [])))
    assert answers == pytest.approx([label for label in LABELS if label != ""], abs=0.05)
    assert score(task, outputs, targets).value > 95 > score(task, outputs.flip(0), targets).value
    for probabilities in (False, True):
        cells = task.answer_cells(task.answers(outputs, [], probabilities)[0], probabilities)
        assert len(cells) == len(task.answer_columns(probabilities))


def test_a_row_without_a_label_gets_no_gradient(labelled):
    task, targets = labelled
    assert fitted(task, targets).any(1).tolist() == [label != "" for label in LABELS]


def test_its_record_gives_it_back(labelled):
    task, _ = labelled
    assert task_from_record(json.loads(json.dumps(task.to_record())), "here") == task


@pytest.mark.parametrize("kind", HEADED.values(), ids=HEADED)
def test_its_head_runs_and_agrees_only_with_itself(kind):
    task = kind("t", TEXT)
    ids = torch.randint(5, 20, (40, 6), generator=torch.Generator().manual_seed(0))
    ours, theirs = (task.logits(tiny.bert(kind.head, seed, initializer_range=1.0)(ids)).detach() for seed in (0, 1))
    assert ours.shape[:-1] == (ids.shape if kind.per_token else ids.shape[:1])
    ours, theirs = (list(each if kind.per_token else each[:, None]) for each in (ours, theirs))
    assert task.agreement(ours, ours) == pytest.approx(1, abs=1e-5)
    assert task.agreement(ours, theirs) < 0.9


@pytest.mark.parametrize(
    ("labels", "problem_type", "expected"),
    [
        (1, None, "number"),
        (3, "regression", "number"),
        (3, None, "classes"),
        (2, "single_label_classification", "classes"),
        (1, "multi_label_classification", "binary"),
        (3, "multi_label_classification", "binary"),
    ],
)
def test_exactly_one_kind_claims_a_classifier_from_elsewhere(labels, problem_type, expected):
    config = tiny.bert(num_labels=labels, problem_type=problem_type).config
    found = [kind.from_config("t", TEXT, config) for kind in KINDS.values() if kind.head == "SequenceClassification"]
    assert [(each.objective, each.outputs) for each in found if each] == [(expected, labels)]
