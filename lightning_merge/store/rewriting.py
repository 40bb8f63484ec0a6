"""A copy of a merged model with some tensors replaced."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save
from torch import Tensor

from lightning_merge.checkpoints.layout import HEAD_FILE, HEADS
from lightning_merge.checkpoints.side_files import copy_files
from lightning_merge.checkpoints.writer import WeightWriter, stored_bytes
from lightning_merge.store.merged import MergedFolder


def copy_with(
    merged: MergedFolder, folder: Path, backbone: Mapping[str, Tensor], heads: Mapping[str, Mapping[str, Tensor]]
) -> None:
    """`backbone` and each of `heads` hold the new values by canonical name."""
    source = merged.backbone
    replaced = {path.name for path in merged.path.glob("model*.safetensors*")}
    copy_files({name: path for name, path in merged.own_files().items() if name not in replaced}, folder)
    specs = {source.keys[name]: source.specs[name] for name in source.stored_names()}
    file_bytes: Counter[Path] = Counter()  # so that no new file is larger than the largest old one
    for key, spec in specs.items():
        file_bytes[source.weights.tensors[key].file.path] += stored_bytes(spec)
    writer = WeightWriter(folder, specs, max(file_bytes.values()))
    writer.create()
    for key, spec in specs.items():
        writer.write(key, [backbone[spec.name].detach()] if spec.name in backbone else source.parts(spec.name))
    writer.finish()
    for task, changed in heads.items():
        stored = merged.head(task).weights
        head = {name: stored.read(name) for name in stored.tensors}
        head |= {name: value.detach().cpu().contiguous() for name, value in changed.items()}
        (folder / HEADS / task / HEAD_FILE).write_bytes(save(head))
