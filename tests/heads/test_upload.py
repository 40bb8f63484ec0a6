import json
import sys
import threading
from http.server import ThreadingHTTPServer

import pytest

from lightning_merge import UserError, evaluate, load, merge, upload
from tests import tiny
from tests.heads.hub_server import handler_for

ROUND_TRIP = """
import json, sys
from lightning_merge import UserError, export, load, upload

upload(sys.argv[1], "me/model")
for repository in ("me/model", "me/notes"):
    try:
        upload("small", repository, overwrite=repository == "me/notes")
    except UserError as error:
        print(error)
pinned = upload("small", "me/model", scores="scores.json", overwrite=True)
export(pinned, "ner", "ner")
print(json.dumps(load("me/model").predict_all(["the good cat"], probabilities=True)))
"""


def test_a_model_goes_to_the_hub_and_comes_back(foreign, model, files, tmp_path):
    merge(foreign["base"], {name: foreign["experts"][name] for name in ("mood", "ner")}, "small")
    kept = evaluate("small", files={"mood": files["mood"]}, json="scores.json")["tasks"]["mood"]["normalized"]
    with pytest.raises(UserError, match="does not describe this model"):
        upload(model, "me/model", scores="scores.json")
    repositories = {"me/notes": {"files": {"notes.txt": b"mine"}}}
    with ThreadingHTTPServer(("127.0.0.1", 0), handler_for(repositories)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_CACHE": str(tmp_path / "hf"),
            "HF_TOKEN": "none",
        }
        try:
            printed = tiny.run("-c", ROUND_TRIP, model, command=[sys.executable], env=env).stdout.splitlines()
        finally:
            server.shutdown()
    assert "Pass --overwrite" in printed[0] and "no merged model" in printed[1]
    assert json.loads(printed[2]) == load("small").predict_all(["the good cat"], probabilities=True)
    tiny.load_cleanly("ner", "TokenClassification")
    stored = repositories["me/model"]["files"]
    card = stored["README.md"].decode()
    assert f"| {kept:.1f} |" in card and 'load("me/model")' in card and repositories["me/model"]["private"]
    assert not any(name.startswith(("logs/", "heads/qa")) for name in stored)
    assert not any(str(tmp_path.parent).encode() in content for content in stored.values())
