"""The contract that every modality inherits. A new one needs a line in SAMPLES."""

import pytest
import torch

from lightning_merge import UserError
from lightning_merge.tasks.own_tasks import define_task
from lightning_merge.tasks.registry import MODALITIES
from lightning_merge.tasks.rows import Rows
from tests import tiny
from tests.molecules.fixtures import SMILES
from tests.text.fixtures import sentences

SAMPLES = {"text": list(dict.fromkeys(text for text, _, _ in sentences(300, 0))), "molecule": SMILES}


@pytest.fixture(params=MODALITIES.values(), ids=MODALITIES)
def modality(request):
    return request.param


@pytest.fixture
def inputs(modality):
    return [(each,) for each in SAMPLES[modality.name]]


def test_an_input_that_cannot_be_encoded_keeps_its_place_and_joins_no_batch(modality, inputs):
    examples = modality.encode([*inputs[:5], ("",), *inputs[5:20]], tiny.tokenizer(), 16)
    assert len(examples) == 21 and list(examples.errors) == [5]
    for batches in (examples.inference_batches(8), examples.training_batches(8, [0])):
        assert sorted(index for batch in batches for index in batch) == [*range(5), *range(6, 21)]
        assert sorted(map(len, batches)) == [4, 8, 8]


def test_an_example_does_not_depend_on_the_others(modality, inputs):
    def tensors(batch):
        return {name: each for name, each in getattr(batch, "__dict__", batch).items() if torch.is_tensor(each)}

    together, alone = (modality.encode(each, tiny.tokenizer(), 16) for each in (inputs[:9], inputs[7:8]))
    assert tensors(alone.batch([0]))
    torch.testing.assert_close(tensors(together.batch([7])), tensors(alone.batch([0])))


@pytest.mark.parametrize("held_out", [[], ["selection"], ["test"], ["selection", "test"]], ids=str)
def test_splits_cover_every_row_and_keep_repeats_together(modality, inputs, held_out):
    rows = Rows(inputs * 2, torch.ones(2 * len(inputs), 1))
    splits = modality.split(rows, held_out, "t")
    assert splits.keys() == {"train", *held_out}
    assert sum(map(len, splits.values())) == len(rows)
    assert sum(len(set(each.inputs)) for each in splits.values()) == len(inputs)
    assert all(0.05 < len(splits[name]) / len(rows) < 0.15 for name in held_out)


def test_it_chooses_a_kind_that_can_be_trained(modality):
    def is_binary(label, objective=None):
        file = tiny.write_csv("t.csv", ["x", "y"], [("C", 0), ("CC", label)])
        task = define_task("t", modality, {"train": file}, ["x"], ["y"], objective)
        return task.entropy(torch.zeros(1, task.outputs)) is not None

    assert is_binary(1) and not is_binary(1.5) and not is_binary(1, "number")
    with pytest.raises(UserError, match="--labels"):
        modality.check_columns(["a"], [])
