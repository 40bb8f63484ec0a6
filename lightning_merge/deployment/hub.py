"""The work of `upload`: a merged model as a Hub repository, with no local path and no log in it."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_merge.checkpoints.layout import HEADS, MERGE_FILE
from lightning_merge.checkpoints.task_record import TASK_FILE
from lightning_merge.errors import UserError, first_line, require
from lightning_merge.ownership import SCORE_KEYS, has_edited_card
from lightning_merge.storage import read_json, read_record
from lightning_merge.store.merged import MergedFolder
from lightning_merge.store.model_card import model_card, scores_section

_ABSOLUTE = re.compile(r"/|\\\\|[A-Za-z]:[\\/]")
_PATH_KEYS = ("source", "path", "writer")


def read_scores(path: str, merged: MergedFolder) -> dict[str, Any]:
    scores = read_record(Path(path).expanduser())
    require(scores.keys() >= SCORE_KEYS, f"--scores {path} was not written by 'lightning-merge evaluate --json'.")
    require(
        scores.get("model") == merged.fingerprint(),
        f"--scores {path} does not describe this model. Run: lightning-merge evaluate --model {merged.path} --json {path}",
    )
    return scores


def _without_paths(value: Any, key: str = "") -> Any:
    """./NAME can be no Hub id, so nothing is ever downloaded in a local expert's place."""
    if isinstance(value, dict):
        return {name: _without_paths(each, "source" if key == "writers" else name) for name, each in value.items()}
    is_local = key in _PATH_KEYS and isinstance(value, str) and _ABSOLUTE.match(value)
    return "./" + re.split(r"[\\/]", value)[-1] if is_local else value


def repository_files(
    merged: MergedFolder, repository: str, scores: Mapping[str, Any] | None
) -> dict[str, Path | bytes]:
    files: dict[str, Path | bytes] = {
        name: path for name, path in merged.own_files().items() if not name.startswith("logs/")
    }
    for name in {MERGE_FILE, *(f"{HEADS}/{task}/{TASK_FILE}" for task in merged.tasks)} & files.keys():
        files[name] = json.dumps(_without_paths(read_json(merged.path / name)), indent=2, ensure_ascii=False).encode()
    if has_edited_card(merged.path):
        card = (merged.path / "README.md").read_text(encoding="utf-8")
        files["README.md"] = (card + ("\n" + scores_section(scores) if scores else "")).encode()
    else:
        files["README.md"] = model_card(_without_paths(merged.record), repository, scores).encode()
    return files


def push(files: Mapping[str, Path | bytes], repository: str, public: bool, overwrite: bool) -> str:
    """In one commit, which also removes an earlier model's files. Returns the commit's id."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    hub = HfApi()
    try:
        hub.create_repo(repository, private=not public, exist_ok=True)
        there = set(hub.list_repo_files(repository)) - {".gitattributes"}
        require(
            MERGE_FILE in there or not there,
            f"{repository} holds files but no merged model, and we replace only what we wrote. Choose another --repo.",
        )
        require(overwrite or not there, f"{repository} holds a model. Pass --overwrite to replace it in a new commit.")
        stale = (
            name for name in there - files.keys() if name.startswith((f"{HEADS}/", "residuals/", "model", "router."))
        )
        changes: list[Any] = [
            *(CommitOperationAdd(*each) for each in files.items()),
            *map(CommitOperationDelete, stale),
        ]
        return hub.create_commit(repository, changes, commit_message="Upload a merged model").oid
    except UserError:
        raise
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise UserError(
            f"The Hub did not take {repository}: {first_line(error)}. Run 'hf auth login' with a token that may write there."
        ) from error
