import gc
import hashlib
import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch

from tests import tiny
from tests.devices.simulated import simulated_cuda

pytest_plugins = ["tests.text.fixtures", "tests.molecules.fixtures"]

REAL_DATA = os.environ.get("LIGHTNING_MERGE_DATA")
torch.set_num_threads(1)
gc.set_threshold(50_000)


def pytest_collection_modifyitems(items):
    gc.freeze()  # the libraries' millions of objects would slow every collection
    for item in items:
        if item.get_closest_marker("data") and not REAL_DATA:
            item.add_marker(pytest.mark.skip(reason="LIGHTNING_MERGE_DATA is unset"))


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIGHTNING_MERGE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("LIGHTNING_MERGE_DATA", raising=False)
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def simulation():
    if torch.cuda.is_available():
        pytest.skip("there is a real CUDA device")
    with simulated_cuda() as device:
        yield device


@pytest.fixture(autouse=True)
def some_gpu(request):
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        request.getfixturevalue("simulation")


@pytest.fixture(scope="session")
def real_data():
    return Path(REAL_DATA)


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    """A tiny BERT and three classifiers fine-tuned from it, as arguments for merge. Do not change the files."""
    root = tmp_path_factory.mktemp("bert")
    base = tiny.save(tiny.bert(), root / "base")
    experts = {
        name: tiny.save(tiny.expert(base, "SequenceClassification", seed, num_labels=seed), root / name)
        for seed, name in enumerate(["one", "two", "three"], start=1)
    }
    return {"base": base, "experts": experts}


@pytest.fixture
def server(tmp_path):
    """Serves a folder on loopback, with the headers that the Hub's client wants. Gives (folder, address)."""
    folder = tmp_path / "served"
    folder.mkdir()

    class Handler(SimpleHTTPRequestHandler):
        def end_headers(self):
            self.send_header("ETag", f'"{hashlib.sha1(self.path.encode()).hexdigest()}"')
            self.send_header("X-Repo-Commit", "0" * 40)
            super().end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield folder, f"http://127.0.0.1:{running.server_port}"
        running.shutdown()
