"""What turns a backbone's last states into one vector: sentence-transformers' modules, read from their files."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_merge.checkpoints.side_files import MODULES_FILE, Files
from lightning_merge.checkpoints.tensor_files import Weights
from lightning_merge.errors import UserError, require
from lightning_merge.storage import read_json


def _at(states: Tensor, places: Tensor) -> Tensor:
    return states.gather(1, places[:, None].expand(-1, 1, states.shape[2]))[:, 0]


def _weighted_mean(states: Tensor, weights: Tensor) -> Tensor:
    return (states * weights).sum(1) / weights.sum(1)


# Each takes states (texts, tokens, width) and a mask (texts, tokens, 1). The order is the one that old configs imply.
_MODES: dict[tuple[str, str], Callable[[Tensor, Tensor], Tensor]] = {
    ("cls", "cls_token"): lambda states, mask: _at(states, mask.argmax(1)),
    ("max", "max_tokens"): lambda states, mask: states.masked_fill(mask == 0, -torch.inf).amax(1),
    ("mean", "mean_tokens"): _weighted_mean,
    ("mean_sqrt_len_tokens",) * 2: lambda states, mask: (states * mask).sum(1) / mask.sum(1).sqrt(),
    ("weightedmean", "weightedmean_tokens"): lambda states, mask: _weighted_mean(states, mask.cumsum(1) * mask),
    ("lasttoken",) * 2: lambda states, mask: _at(states, (mask.cumsum(1) * mask).argmax(1)),
}
_BY_NAME = {name: pool for (name, _), pool in _MODES.items()}


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return functional.normalize(vectors, dim=1)


class Pooling(nn.Module):
    """A model with no such files gets the mean of its tokens, as it does in sentence-transformers."""

    def __init__(self, files: Files) -> None:
        super().__init__()
        self.modes: Sequence[str] = ("mean",)
        self.layers = nn.Sequential()
        settings: dict[str, Any] = {}
        for path in (path for name, path in files.items() if "/" not in name and "config" in name):
            settings |= read_json(path)
        self.max_length: int | None = settings.get("max_seq_length")
        for key in ("default_prompt_name", "do_lower_case"):
            require(not settings.get(key), f"its sentence-transformers config sets {key}")
        for module in json.loads(files[MODULES_FILE].read_bytes()) if MODULES_FILE in files else ():
            own = {Path(name).name: path for name, path in files.items() if Path(name).parent == Path(module["path"])}
            self._add(module["type"].rpartition(".")[2], own)

    def _add(self, kind: str, files: Files) -> None:
        if kind == "Normalize":
            self.layers.append(_Normalize())
        elif kind in ("Pooling", "Dense") and "config.json" in files:
            (self._set_modes if kind == "Pooling" else self._add_dense)(files)
        elif kind != "Transformer":
            raise UserError(f"its sentence-transformers module {kind} cannot be run here")

    def _set_modes(self, files: Files) -> None:
        config = read_json(files["config.json"])
        modes = config.get("pooling_mode") or [name for name, old in _MODES if config.get(f"pooling_mode_{old}")]
        self.modes = [modes] if isinstance(modes, str) else modes or self.modes
        require(set(self.modes) <= _BY_NAME.keys(), f"its pooling mode {modes} cannot be run here")

    def _add_dense(self, files: Files) -> None:
        config = read_json(files["config.json"])
        activation = getattr(nn, config["activation_function"].rpartition(".")[2], None)
        stored = files.get("model.safetensors") or files.get("pytorch_model.bin")
        if activation is None or stored is None or config.get("use_residual"):
            raise UserError("its sentence-transformers module Dense has settings that cannot be run here")
        layer, weights = nn.Linear(config["in_features"], config["out_features"], config["bias"]), Weights(stored)
        layer.load_state_dict({name: weights.read(f"linear.{name}") for name in layer.state_dict()})
        self.layers.extend([layer, activation()])

    def forward(self, states: Tensor, attention_mask: Tensor) -> Tensor:
        states, mask = states.float(), attention_mask[:, :, None].float()
        return self.layers(torch.cat([_BY_NAME[mode](states, mask) for mode in self.modes], dim=1))
