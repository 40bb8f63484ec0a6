"""Safetensors files that are laid out first and filled tensor by tensor, in any order, by any rank."""

import json
import math
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import xxhash
from filelock import FileLock
from torch import Tensor

from lightning_merge.checkpoints.scanning import magnitude
from lightning_merge.checkpoints.tensor_files import DTYPES, SafetensorsFile, as_bytes
from lightning_merge.errors import UserError, require
from lightning_merge.reporting import format_bytes
from lightning_merge.specs import TensorSpec
from lightning_merge.storage import write_json

_DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}


def stored_bytes(spec: TensorSpec) -> int:
    return spec.size * spec.dtype.itemsize


class WeightWriter:
    def __init__(self, folder: Path, specs: Mapping[str, TensorSpec], shard_bytes: int, stem: str = "model") -> None:
        self.folder, self.specs = folder, specs
        self.total_bytes = sum(map(stored_bytes, specs.values()))
        self._headers: dict[str, bytes] = {}
        self._sizes: dict[str, int] = {}
        self._places: dict[str, tuple[str, int]] = {}
        shards: list[list[str]] = [[]]
        room = shard_bytes
        for key, spec in specs.items():
            if stored_bytes(spec) > room and shards[-1]:
                shards.append([])
                room = shard_bytes
            shards[-1].append(key)
            room -= stored_bytes(spec)
        for number, keys in enumerate(shards, start=1):
            suffix = f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
            self._lay_out(f"{stem}{suffix}.safetensors", keys)

    def _lay_out(self, file: str, keys: list[str]) -> None:
        entries, offset = {}, 0
        for key in sorted(keys, key=lambda key: -self.specs[key].dtype.itemsize):  # keeps every tensor aligned
            spec = self.specs[key]
            span = [offset, offset := offset + stored_bytes(spec)]
            entries[key] = (_DTYPE_CODES[spec.dtype], spec.shape, span)
        fields = {
            key: dict(zip(("dtype", "shape", "data_offsets"), entry, strict=True)) for key, entry in entries.items()
        }
        text = json.dumps({"__metadata__": {"format": "pt"}, **fields}).encode()
        text += b" " * (-len(text) % 8)
        header = self._headers[file] = len(text).to_bytes(8, "little") + text
        self._sizes[file] = len(header) + offset
        self._places.update({key: (file, len(header) + span[0]) for key, (_, _, span) in entries.items()})

    def create(self, still_to_write: int | None = None) -> None:
        """Makes the files, and keeps the data in any that exist."""
        self.folder.mkdir(exist_ok=True)
        needed, free = (
            self.total_bytes if still_to_write is None else still_to_write,
            shutil.disk_usage(self.folder).free,
        )
        require(
            needed <= free,
            f"The model needs {format_bytes(needed)} in {self.folder}, and {format_bytes(free)} are free. "
            "Free some space, or choose another --out.",
        )
        for file, header in self._headers.items():
            (self.folder / file).touch()
            with (self.folder / file).open("r+b") as handle:
                handle.write(header)
                handle.truncate(self._sizes[file])
        if len(self._headers) > 1:
            weight_map = {key: file for key, (file, _) in self._places.items()}
            index = {"metadata": {"total_size": self.total_bytes}, "weight_map": weight_map}
            write_json(self.folder / "model.safetensors.index.json", index)

    def write(self, key: str, blocks: Iterable[Tensor]) -> str:
        """Stores a tensor that comes as consecutive blocks of rows, and returns its checksum."""
        checksum, written = xxhash.xxh3_64(), 0
        for block in blocks:
            data = self.write_at(key, block, written)
            checksum.update(data)
            written += len(data)
        if written != stored_bytes(self.specs[key]):
            raise ValueError(f"Too little data for {key} of shape {self.specs[key].shape}.")
        return checksum.hexdigest()

    def write_at(self, key: str, block: Tensor, offset: int) -> memoryview:
        """Stores part of a tensor, `offset` bytes into it, and returns the bytes."""
        spec = self.specs[key]
        file, start = self._places[key]
        block = block.to("cpu").to(spec.dtype).contiguous()
        require(
            math.isfinite(magnitude(block)),
            f"The result for {key} is not finite in {spec.dtype}. Lower the method's scale, or pass --dtype float32.",
        )
        if offset + block.nbytes > stored_bytes(spec):
            raise ValueError(f"More data than {key} of shape {spec.shape} holds.")
        # On a network file system, the lock makes writes from several nodes to one page safe.
        with FileLock(self.folder / ".write.lock", poll_interval=0.005), (self.folder / file).open("r+b") as handle:
            handle.seek(start + offset)
            handle.write(as_bytes(block))
        return as_bytes(block)

    def intact(self, checksums: Mapping[str, str]) -> set[str]:
        """The keys whose stored bytes match: after a power cut, a tensor can be recorded yet not on disk."""
        try:
            files = {file: SafetensorsFile(self.folder / file) for file in self._headers}
        except UserError:
            return set()
        keys = set()
        for key, expected in checksums.items():
            checksum = xxhash.xxh3_64()
            for rows in self.specs[key].row_blocks():
                checksum.update(as_bytes(files[self._places[key][0]].read(key, rows)))
            if checksum.hexdigest() == expected:
                keys.add(key)
        return keys

    def finish(self) -> None:
        for lock in self.folder.rglob(".write.lock"):
            lock.unlink()
