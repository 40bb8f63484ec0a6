"""The files beside a model's weights. They are copied or patched, so that they open wherever their source did."""

import json
import shutil
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import xxhash

from lightning_merge.errors import UserError, require
from lightning_merge.storage import read_json, write_json

Files = dict[str, Path]  # name within a model's folder → the file to copy

GENERATION_FILE, TOKENIZER_CONFIG, MODULES_FILE = "generation_config.json", "tokenizer_config.json", "modules.json"

_VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab*", "*.model", "tokenizer.model.v*", "*.spm", "*.tiktoken")
_TOKENIZER = (
    *_VOCABULARIES,
    *(TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json", "merges.txt", "bpe.codes", "dict*.txt"),
    *("*[_-]vocab.*", "normalizer.json", "emoji.json", "byte_maps.json", "word_*.json", "*.tokenizer", "spm_*"),
    *("chat_template.*", "additional_chat_templates/*.jinja"),
)
_SENTENCE_MODEL = (MODULES_FILE, "sentence_*_config.json", "config_sentence_transformers.json")
_OTHERS = ("*_config.json", "*_tokenizer/*", "LICENSE*", "NOTICE*")
_NOT_SIDE_FILES = ("adapter_config.json", "quant*_config.json", "train*_config.json", "ds_config.json")


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)


def _find(folder: Path, patterns: tuple[str, ...]) -> Files:
    paths = (path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in paths}


def has_vocabulary(folder: Path) -> bool:
    return bool(_find(folder, _VOCABULARIES))


def tokenizer_files(folder: Path) -> Files:
    """With the chat templates."""
    return _find(folder, _TOKENIZER)


def other_files(folder: Path, with_code: bool) -> Files:
    """Generation and processor configs, licences and, for a model that brings its own, code."""
    found = _find(folder, (*_OTHERS, *["*.py"] * with_code))
    return {
        name: path for name, path in found.items() if not _matches(name, _TOKENIZER + _SENTENCE_MODEL + _NOT_SIDE_FILES)
    }


def module_folders(modules_file: Path) -> list[str]:
    """The subfolders in which sentence-transformers keeps its pooling, dense and other modules."""
    try:
        folders = [Path(module["path"]) for module in json.loads(modules_file.read_bytes()) if module["path"]]
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"{modules_file} is not a list of sentence-transformers modules. Restore the file.") from error
    for folder in folders:
        is_inside = folder.parts and not folder.is_absolute() and ".." not in folder.parts
        require(is_inside, f"{modules_file} names {folder}, which is not a subfolder of the model. Restore the file.")
    return [folder.as_posix() for folder in folders]


def sentence_files(folder: Path) -> Files:
    """What makes a folder a sentence-transformers model."""
    if not (folder / MODULES_FILE).is_file():
        return {}
    files = _find(folder, _SENTENCE_MODEL)
    for module in module_folders(folder / MODULES_FILE):
        paths = filter(Path.is_file, sorted((folder / module).rglob("*")))
        files |= {path.relative_to(folder).as_posix(): path for path in paths}
    return files


def contents(files: Files, ignored_keys: tuple[str, ...] = ()) -> dict[str, Any]:
    """For comparing two sets of files. Configs are parsed, and lose the keys that only say what wrote them."""
    ignored = {"transformers_version", "_from_model_config", "__version__", *ignored_keys}
    return {
        name: {key: value for key, value in read_json(path).items() if key not in ignored}
        if "config" in path.name and path.suffix == ".json"
        else path.read_bytes()
        for name, path in files.items()
    }


def settings_hash(folder: Path) -> str:
    """Of what, beside its weights, decides a model's outputs."""
    files = _find(folder, ("config.json", "adapter_config.json", "task.json")) | tokenizer_files(folder)
    return xxhash.xxh3_128_hexdigest(
        b"".join(name.encode() + path.read_bytes() for name, path in sorted(files.items()))
    )


def copy_files(files: Files, folder: Path) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)


def patch_tokenizer(folder: Path, changes: Mapping[str, Any]) -> None:
    path = folder / TOKENIZER_CONFIG
    stored = read_json(path) if path.exists() else {}
    if {**stored, **changes} != stored:
        write_json(path, {**stored, **changes})
