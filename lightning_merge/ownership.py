"""Tells the files that we wrote from a user's own, so that only ours are ever replaced."""

import json
import os
from collections.abc import Iterator
from enum import StrEnum
from fnmatch import fnmatchcase
from pathlib import Path

import xxhash

from lightning_merge.storage import write_record

MANIFEST = ".lightning_merge.json"
SCORE_KEYS = {"tasks", "mean_score", "mean_normalized", "worst_normalized"}
DISAGREEMENT_COLUMNS = ("task", "input", "second_input", "label", "answer", "expert_answer")

_MODEL_CARD = "README.md"  # users edit it in place, so its content counts as well as its name
_DISPOSABLE = (MANIFEST, "logs/events.out.tfevents.*", "*.DS_Store", "*Thumbs.db")

# Release 0.1 wrote no manifest. These are all the names that it used.
_UNLISTED_FILES = (
    *("config.json", "generation_config.json", "*processor_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt", "merges.txt", "added_tokens.json"),
    *("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json"),
    *("task.json", "merge.json", "head.safetensors", "adapter.safetensors", "router.safetensors"),
    *("inspect.json", "norm_by_layer.png", "cosine.png", "sar.png", "sign_conflict.png", "graph.png"),
)
_OUR_SAFETENSORS_HEADER = b'{"__metadata__": {"format": "pt"}, '  # the safetensors library writes no spaces


class OutputKind(StrEnum):
    EXPERT = "an expert"
    ENCODER = "a pre-trained encoder"
    MERGED = "a merged model"
    EXPORT = "an export"
    INSPECTION = "an inspection"
    PLOTS = "plots"


def write_manifest(folder: Path, kind: OutputKind) -> None:
    files = sorted(name for name in _files_in(folder) if not _matches(name, _DISPOSABLE))
    write_record(folder / MANIFEST, {"kind": kind.name.lower(), "files": files, "card": _card_hash(folder)})


def kind_of(folder: Path) -> OutputKind | None:
    """What we wrote into a folder, or None if it is not ours."""
    if manifest := _our_record(folder / MANIFEST):
        return OutputKind.__members__.get(str(manifest.get("kind")).upper())
    for file, key, kind in (
        ("merge.json", "experts", OutputKind.MERGED),
        ("inspect.json", "tasks", OutputKind.INSPECTION),
        ("config.json", "pretraining", OutputKind.ENCODER),
    ):
        if key in _our_record(folder / file):
            return kind
    for weights in filter(Path.is_file, folder.glob("model*.safetensors")):
        with weights.open("rb") as handle:
            if handle.read(64)[8:].startswith(_OUR_SAFETENSORS_HEADER):
                return OutputKind.EXPORT
    return OutputKind.EXPERT if "training" in _our_record(folder / "task.json") else None


def foreign_files(folder: Path) -> list[str]:
    """The files in one of our folders that someone else put there, or a model card that they edited."""
    manifest = _our_record(folder / MANIFEST)
    listed = set(manifest.get("files", ()))
    if has_edited_card(folder):
        listed.discard(_MODEL_CARD)

    def is_ours(name: str) -> bool:
        if (folder / name).is_symlink():
            return False
        if _matches(name, _DISPOSABLE) or (name in listed if manifest else _written_without_manifest(folder, name)):
            return True
        return name.endswith(".json") and is_scores_file(folder / name)

    return sorted(name for name in _files_in(folder) if not is_ours(name))


def has_edited_card(folder: Path) -> bool:
    manifest = _our_record(folder / MANIFEST)
    return bool(manifest) and _card_hash(folder) not in (None, manifest.get("card"))


def _written_without_manifest(folder: Path, name: str) -> bool:
    if name == _MODEL_CARD:
        return (folder / "merge.json").exists() and (folder / name).read_bytes().endswith(b"\n```\n")
    parts = name.split("/")
    in_head = len(parts) == 3 and parts[0] == "heads"
    return _matches(name, ("residuals/*.safetensors",)) or (
        (len(parts) == 1 or in_head) and _matches(parts[-1], _UNLISTED_FILES)
    )


def is_scores_file(path: Path) -> bool:
    return _json_object(path).keys() >= SCORE_KEYS


def is_predictions_file(path: Path) -> bool:
    """Whether a CSV file's header ends with the error column that predict adds, or an SD file's first record does."""
    with path.open("rb") as handle:
        if path.suffix.lower() == ".sdf":
            return b"<error>" in handle.read(1 << 24).partition(b"$$$$")[0].rpartition(b"\n>")[2]
        return handle.readline(1 << 24).rstrip().endswith(b",error")


def is_disagreements_file(path: Path) -> bool:
    with path.open("rb") as handle:
        return handle.readline(1024).rstrip() == ",".join(DISAGREEMENT_COLUMNS).encode()


def _files_in(folder: Path) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        yield from (Path(parent, name).relative_to(folder).as_posix() for name in (*files, *links))


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _card_hash(folder: Path) -> str | None:
    return xxhash.xxh3_64_hexdigest((folder / _MODEL_CARD).read_bytes()) if (folder / _MODEL_CARD).is_file() else None


def _json_object(path: Path) -> dict:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def _our_record(path: Path) -> dict:
    content = _json_object(path)
    return content if "format_version" in content else {}
