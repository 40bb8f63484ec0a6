"""Remembers how a base and its experts fit together, so that merging them again does not wait for the import of transformers."""

import json
import tempfile
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import torch
import xxhash

from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.checkpoints.layout import Layout
from lightning_merge.checkpoints.opening import (
    Experts,
    interpret,
    layout_of,
    locate,
    locate_experts,
    require_single_model,
)
from lightning_merge.checkpoints.side_files import other_files, sentence_files, settings_hash
from lightning_merge.errors import InputWarning, UserError, warn
from lightning_merge.merging.alignability import obstacle_in_experts
from lightning_merge.specs import Role, TensorSpec
from lightning_merge.storage import cache_folder, staged_file

_MOST_ENTRIES = 32
_FACTS, _FILES = "layout.json", "files/"
_DECIDING_CODE = ("checkpoints/**/*.py", "merging/layout_cache.py", "merging/alignability.py", "specs.py")


class CachedLayout:
    """Opens a merge's inputs. The key is all that decides their layout, and none of it is the weights' values."""

    def __init__(self, base: str | Path, experts: Experts, dtype: str | None, trust_remote_code: bool) -> None:
        origin = locate(base)
        require_single_model(origin)
        located = locate_experts(experts)
        self._path = cache_folder("layouts", _key(origin, located, [dtype, trust_remote_code]) + ".zip")
        self.layout: Layout
        if (files := _read_entry(self._path)) is not None:
            facts = json.loads(files.pop(_FACTS))
            self.layout = _RememberedLayout(origin, located, facts, files)
            self._messages, self.can_align = facts["warnings"], facts["can_align"]
        else:
            with warnings.catch_warnings(record=True, action="always", category=InputWarning) as caught:
                origin = interpret(origin, None, trust_remote_code)
                opened = {name: interpret(each, origin, trust_remote_code) for name, each in located.items()}
                self.layout = layout_of(origin, opened)
            self._messages = [str(each.message) for each in caught if each.category is InputWarning]
            self.can_align = obstacle_in_experts(self.layout) is None
        for message in self._messages:
            warn(message)

    def remember(self, dtype: torch.dtype) -> None:
        """A cache that cannot be written costs only time."""
        layout = self.layout
        inputs = [layout.base, *layout.experts.values()]
        adds_rows = any(layout.merged_rows(name) < spec.rows for name, spec in layout.shared.items())
        if adds_rows or not all(each.is_plain for each in inputs):
            return
        facts = {
            "inputs": [(_stored(each.specs), each.keys, each.needs_base) for each in inputs],
            "shared": _stored(layout.shared),
            **{name: getattr(layout, name) for name in ("keys", "heads", "pooler", "is_generative")},
            "warnings": self._messages,
            "can_align": self.can_align,
        }
        with suppress(UserError, OSError), staged_file(self._path) as staged, tempfile.TemporaryDirectory() as scratch:
            layout.write_files(Path(scratch), dtype)
            with ZipFile(staged, "w") as archive:
                archive.writestr(_FACTS, json.dumps(facts))
                for path in filter(Path.is_file, Path(scratch).rglob("*")):
                    archive.write(path, _FILES + path.relative_to(scratch).as_posix())
            newest = sorted(self._path.parent.glob("*.zip"), key=lambda path: -path.stat().st_mtime)
            for path in newest[_MOST_ENTRIES - 1 :]:
                path.unlink()


class _RememberedLayout(Layout):
    """Gives the located checkpoints their tensors' names, too."""

    def __init__(
        self, base: Checkpoint, experts: Mapping[str, Checkpoint], facts: dict[str, Any], files: dict[str, bytes]
    ) -> None:
        super().__init__(base, experts)
        self._is_generative, self._files = facts["is_generative"], files
        for checkpoint, (specs, keys, needs_base) in zip([base, *experts.values()], facts["inputs"], strict=True):
            checkpoint.specs, checkpoint.keys, checkpoint.needs_base = _parsed(specs), keys, needs_base
        self.shared, self.keys, self.heads, self.pooler = (
            _parsed(facts["shared"]),
            facts["keys"],
            facts["heads"],
            facts["pooler"],
        )

    @property
    def is_generative(self) -> bool:
        return self._is_generative

    def write_files(self, folder: Path, dtype: torch.dtype) -> None:
        for name, content in self._files.items():
            path = folder / name.removeprefix(_FILES)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


def _read_entry(path: Path) -> dict[str, bytes] | None:
    with suppress(OSError, BadZipFile), ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}  # which checks each one's CRC
    return None


def _key(base: Checkpoint, experts: Mapping[str, Checkpoint], settings: list[Any]) -> str:
    package = Path(__file__).parents[1]
    code = [path.read_bytes() for pattern in _DECIDING_CODE for path in sorted(package.glob(pattern))]
    digest = xxhash.xxh3_128(b"".join(code) + json.dumps([version("transformers"), settings, list(experts)]).encode())
    for each in (base, *experts.values()):
        folder, weights = each.source.folder, each.weights
        files = other_files(folder, with_code=False) | sentence_files(folder)
        tensors = [(key, stored.shape, stored.dtype) for key, stored in weights.tensors.items()]
        contents = {name: xxhash.xxh3_128_hexdigest(path.read_bytes()) for name, path in files.items()}
        described = [str(each), weights.path.name, weights.description, tensors, settings_hash(folder), contents]
        digest.update(json.dumps(described, default=str).encode())
    return digest.hexdigest()


def _stored(specs: Mapping[str, TensorSpec]) -> list[dict[str, Any]]:
    return [vars(spec) | {"dtype": str(spec.dtype).removeprefix("torch.")} for spec in specs.values()]


def _parsed(stored: list[dict[str, Any]]) -> dict[str, TensorSpec]:
    return {
        each["name"]: replace(
            TensorSpec(**each), shape=tuple(each["shape"]), dtype=getattr(torch, each["dtype"]), role=Role(each["role"])
        )
        for each in stored
    }
