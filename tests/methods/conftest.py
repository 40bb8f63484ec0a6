import sys

import pytest

from tests import tiny
from tests.methods.helpers import DATA_FREE, inputs_for

# A user's own Trainer, with Lightning's default sampler and a precision that must not reach the maths.
SCRIPT = """
from pytorch_lightning import Trainer
from lightning_merge import MergeModule

trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False, precision="bf16-mixed")
for name, inputs in {inputs!r}.items():
    trainer.predict(MergeModule(**inputs, out={folder!r} + "/" + name, method=name))
"""


@pytest.fixture(scope="session")
def merged_on_two_ranks(bert, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    (folder / "script.py").write_text(
        SCRIPT.format(inputs={name: inputs_for(name, bert) for name in DATA_FREE}, folder=str(folder))
    )
    tiny.run(folder / "script.py", command=[sys.executable])
    return folder
