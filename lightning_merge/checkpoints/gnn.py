"""A molecular GNN: one of ours, or a state dict as Hu et al. (2020) save theirs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.checkpoints.layout import Layout
from lightning_merge.checkpoints.roles import role_in
from lightning_merge.checkpoints.source import Source
from lightning_merge.checkpoints.tensor_files import Weights
from lightning_merge.errors import require
from lightning_merge.models.gnn import Encoder, Predictor
from lightning_merge.specs import TensorSpec
from lightning_merge.storage import read_json, read_record, write_record

MODEL_TYPE = "lightning_merge_gnn"
ADAPTER_FILE = "adapter.safetensors"


def _canonical(key: str) -> str:
    """Hu et al.'s fine-tuned models keep the encoder under gnn, and the head under graph_pred_linear."""
    return key.removeprefix("module.").removeprefix("gnn.").replace("graph_pred_linear.", "head.")


def is_gnn(weights: Weights) -> bool:
    return any(_canonical(key) == "x_embedding1.weight" for key in weights.tensors)


def write_config(folder: Path, network: Mapping[str, Any]) -> None:
    write_record(folder / "config.json", {"model_type": MODEL_TYPE, **network})


def write_gnn(folder: Path, network: Mapping[str, Any], state: Mapping[str, torch.Tensor]) -> None:
    write_config(folder, network)
    (folder / "model.safetensors").write_bytes(save({name: value.cpu().contiguous() for name, value in state.items()}))


class GnnCheckpoint(Checkpoint):
    modality = "molecule"
    usual_distance = 1.0  # Adam at 1e-3 moves a small network far

    def __init__(self, source: Source, weights: Weights) -> None:
        super().__init__(source, weights)
        config = source.folder / "config.json"
        is_ours = config.exists() and read_json(config).get("model_type") == MODEL_TYPE
        if is_ours:
            read_record(config)  # refuses a later format
        self.keys = {_canonical(key): key for key in weights.tensors}
        stored = {name: weights.tensors[key] for name, key in self.keys.items()}
        self.network: dict[str, Any] = {
            "conv": "gin" if "gnns.0.mlp.0.weight" in stored else "gcn",
            "layers": len({name.split(".")[1] for name in stored if name.startswith("gnns.")}),
            "width": stored["x_embedding1.weight"].shape[-1],
        }
        with torch.device("meta"):
            model = (
                Predictor(stored["head.weight"].shape[0], **self.network)
                if "head.weight" in stored
                else Encoder(**self.network)
            )
        expected = {name: tuple(value.shape) for name, value in model.state_dict().items()}
        for name in sorted(expected.keys() | stored.keys()):
            found = stored[name].shape if name in stored else "absent"
            require(
                found == expected.get(name),
                f"{self} is not a {self.network['conv'].upper()} as Hu et al. define it: {name} is {found} there, "
                f"and {expected.get(name, 'absent')} in that network.",
            )
        for name, shape in expected.items():
            path, _, leaf = name.rpartition(".")
            role = role_in(model.get_submodule(path), leaf)
            self.specs[name] = TensorSpec(name, shape, stored[name].dtype, role, head=path == "head")
        require(
            self.network["conv"] != "gcn" or is_ours or not self._is_graphsage(),
            f"{self} is a GraphSAGE, whose keys are a GCN's but whose layers differ. Only GIN and GCN can be run and merged.",
        )

    def _is_graphsage(self) -> bool:
        """Its layers give unit vectors, so the second moments that its batch norms record add up to one."""
        moments = [
            (self.read(f"batch_norms.{layer}.running_var") + self.read(f"batch_norms.{layer}.running_mean") ** 2).sum()
            for layer in range(self.network["layers"])
        ]
        return "graphsage" in self.source.weights.name.lower() or all(abs(float(each) - 1) < 0.05 for each in moments)


class GnnLayout(Layout):
    base: GnnCheckpoint

    def __init__(self, base: GnnCheckpoint, experts: Mapping[str, Checkpoint]) -> None:
        super().__init__(base, experts)
        self.shared = {name: spec for name, spec in base.specs.items() if not spec.head}
        self.keys = {name: name for name in self.shared}
        for task, expert in experts.items():
            require(
                isinstance(expert, GnnCheckpoint),
                f"Expert '{task}' ({expert}) is not a molecular GNN, and the base ({base}) is.",
            )
            own = {name: spec for name, spec in expert.specs.items() if not spec.head}
            for name in (*self.shared, *own):
                if name not in own or name not in self.shared or own[name].shape != self.shared[name].shape:
                    raise self.shape_error(task, name)
            self.heads[task] = [name for name, spec in expert.specs.items() if spec.head]

    def write_files(self, folder: Path, dtype: torch.dtype) -> None:
        write_config(folder, self.base.network)
