"""Weight files as lazy tables of tensors, under the keys that they have on disk."""

import json
import os
import pickle
import re
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lightning_merge.errors import UserError, first_line, require
from lightning_merge.specs import ALL_ROWS
from lightning_merge.storage import check_version, read_json

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
WEIGHT_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_NAMES = ("adapter_model.safetensors", "adapter_model.bin")
LIGHTNING_KEY = "lightning_merge"

_REMAP_AFTER_BYTES = 1 << 28


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    file: "TensorFile"


class TensorFile(ABC):
    def __init__(self, path: Path) -> None:
        require(path.is_file(), f"{path} is missing. Download or copy the checkpoint again.")
        with path.open("rb") as handle:
            require(
                not handle.read(24).startswith(b"version https://git-lfs"),
                f"{path} is a Git LFS pointer, not the weights. Run 'git lfs pull' in its repository.",
            )
        self.path = path
        self.tensors: dict[str, Stored] = {}
        self.description: dict[str, Any] | None = None  # config and task, in our own Lightning checkpoints

    @abstractmethod
    def read(self, key: str, rows: slice) -> Tensor: ...

    def prefetch(self, key: str) -> None:  # noqa: B027
        """Asks the operating system to start reading a tensor."""

    def _damaged(self, error: Exception) -> UserError:
        return UserError(f"{self.path} is truncated or damaged ({first_line(error)}). Download or copy it again.")

    def _quantized(self, key: str, dtype: object) -> UserError:
        return UserError(f"{self.path} holds quantized weights ({key} is {dtype}). Use the unquantized checkpoint.")


class SafetensorsFile(TensorFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            safe_open(path, "pt")
        except (SafetensorError, OSError) as error:
            raise self._damaged(error) from error
        with path.open("rb") as handle:
            self._header = json.loads(handle.read(int.from_bytes(handle.read(8), "little")))
            self._data_start = handle.tell()
        self._header.pop("__metadata__", None)
        for key, entry in self._header.items():
            if entry["dtype"] not in DTYPES:
                raise self._quantized(key, entry["dtype"])
            self.tensors[key] = Stored(tuple(entry["shape"]), DTYPES[entry["dtype"]], self)

    def read(self, key: str, rows: slice) -> Tensor:
        # Read, not mapped: mapped pages would stay in the process and grow with the model.
        shape, dtype, _ = self.tensors[key]
        begin, end = self._header[key]["data_offsets"]
        if shape and shape[0]:
            first, last, _ = rows.indices(shape[0])
            begin += first * (end - begin) // shape[0]
            shape = (max(0, last - first), *shape[1:])
        tensor = torch.empty(shape, dtype=dtype)
        try:
            with self.path.open("rb") as handle:
                handle.seek(self._data_start + begin)
                if handle.readinto(as_bytes(tensor)) != tensor.nbytes:
                    raise OSError("it shrank while being read")
        except OSError as error:
            raise self._damaged(error) from error
        return tensor

    def prefetch(self, key: str) -> None:
        if hasattr(os, "posix_fadvise"):
            begin, end = self._header[key]["data_offsets"]
            with self.path.open("rb") as handle:
                os.posix_fadvise(handle.fileno(), self._data_start + begin, end - begin, os.POSIX_FADV_WILLNEED)


class TorchFile(TensorFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._mapped = zipfile.is_zipfile(path)
        self._load()
        for key, tensor in self._state.items():
            if tensor.dtype not in DTYPES.values():
                raise self._quantized(key, tensor.dtype)
            self.tensors[key] = Stored(tuple(tensor.shape), tensor.dtype, self)

    def _load(self) -> None:
        try:
            content = torch.load(self.path, map_location="cpu", weights_only=True, mmap=self._mapped)
        except Exception as error:
            if isinstance(error, pickle.UnpicklingError) and "Unsupported operand 149" in str(error):
                raise UserError(
                    f"{self.path} uses a pickle protocol that torch cannot open without running code. "
                    "Save its weights with save_pretrained() or torch.save(model.state_dict(), ...)."
                ) from error
            if isinstance(error, pickle.UnpicklingError) and re.search("unsupported global", str(error), re.IGNORECASE):
                raise UserError(
                    f"{self.path} is a pickled module or object, which would run code to open. "
                    "Save its weights with save_pretrained() or torch.save(model.state_dict(), ...)."
                ) from error
            raise self._damaged(error) from error
        if isinstance(content, Mapping) and LIGHTNING_KEY in content:
            self.description = check_version(content[LIGHTNING_KEY], self.path)
            content = {key.removeprefix("model."): value for key, value in content["state_dict"].items()}
        require(
            isinstance(content, Mapping) and content and all(isinstance(value, Tensor) for value in content.values()),
            f"{self.path} is neither a state dict nor a checkpoint of lightning_merge. "
            "Save the weights with save_pretrained() or torch.save(model.state_dict(), ...).",
        )
        self._state: Mapping[str, Tensor] = content
        self._bytes_read = 0

    def read(self, key: str, rows: slice) -> Tensor:
        if self._mapped and self._bytes_read > _REMAP_AFTER_BYTES:
            self._load()  # drops the pages read so far
        tensor = self._state[key].detach()
        tensor = (tensor[rows] if tensor.ndim else tensor).clone(memory_format=torch.contiguous_format)
        self._bytes_read += tensor.nbytes
        return tensor


class Weights:
    """A weight file, or the shards that an index names."""

    def __init__(self, path: Path) -> None:
        self.path = path
        listed = read_json(path).get("weight_map", {}) if path.suffix == ".json" else {}
        paths = [path.parent / name for name in sorted(set(listed.values()))] or [path]
        files = [SafetensorsFile(each) if each.suffix == ".safetensors" else TorchFile(each) for each in paths]
        self.description = files[0].description
        self.tensors = {key: stored for file in files for key, stored in file.tensors.items()}
        for key, shard in listed.items():
            require(key in self.tensors, f"{path.parent / shard} lacks {key}, which {path.name} lists. Copy it again.")

    def read(self, key: str, rows: slice = ALL_ROWS) -> Tensor:
        return self.tensors[key].file.read(key, rows)

    def prefetch(self, key: str) -> None:
        self.tensors[key].file.prefetch(key)


def as_bytes(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    return tensor.reshape(-1).view(torch.uint8).numpy().data
