"""A PEFT LoRA adapter, seen as the full model that merge_and_unload would give."""

import copy
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from lightning_merge.checkpoints.hf.adapter_config import CONVERT, AdapterConfig
from lightning_merge.checkpoints.hf.architecture import Slot, read_config
from lightning_merge.checkpoints.hf.model_config import StoredConfig
from lightning_merge.checkpoints.hf.transformer import TransformerCheckpoint
from lightning_merge.checkpoints.source import Source
from lightning_merge.checkpoints.tensor_files import Weights
from lightning_merge.errors import UserError, require, warn
from lightning_merge.specs import ALL_ROWS, Role
from lightning_merge.storage import read_json

_PREFIX = re.compile(r"^(module\.|_orig_mod\.)*base_model\.model\.")
_FACTOR = re.compile(
    r"(?P<module>.+?)(?P<nesting>(\.base_layer)*)\.lora_(?:(?P<embedding>embedding_)[AB]|[AB]\.weight)"
)


class _Update(NamedTuple):
    """scale·BA, by the keys of its factors."""

    down: str
    up: str
    scale: float
    transposed: bool  # whether the adapted tensor, or each of its slices, is (in, out)
    slices: int | None  # of a stack


class LoraCheckpoint(TransformerCheckpoint):
    base: TransformerCheckpoint

    def __init__(self, source: Source, weights: Weights, base: TransformerCheckpoint) -> None:
        self.adapter = AdapterConfig(source.folder, source.label)
        self._updates: dict[str, list[_Update]] = {}  # by canonical name; both sides of a tied weight may add one
        self._fused_updates: dict[str, _Update] = {}  # by the fused tensor's name
        super().__init__(source, weights, base.trust_remote_code, base)
        # An adapter is always near its base, so no distance can show that it was trained on another.
        trained_on = self.adapter.trained_on.rstrip("/").rpartition("/")[2]
        if trained_on and trained_on not in (base.source.default_name, base.source.revision):
            warn(f"{self} was trained on {self.adapter.trained_on}. Check that {base} is that model.")

    def _find_config(self) -> PreTrainedConfig:
        base, path = self.base, self.source.folder / "config.json"
        if path.exists():  # QLoRA's says that the base was quantized, which the adapter is not
            self.stored_config = StoredConfig(read_json(path), read_config(path.parent, self.trust_remote_code))
        else:
            self.stored_config = base.stored_config
        config = copy.deepcopy(self.stored_config.parsed)
        vars(config).pop("quantization_config", None)
        name = self.adapter.class_name(base.architecture)
        # An adapter for the language model alone names a class that cannot hold a multimodal base.
        is_multimodal = config.get_text_config() is not config and base.architecture.model.can_generate()
        config.architectures = [
            base.architecture.class_name if is_multimodal and name.endswith("ForCausalLM") else name
        ]
        # peft saves no model config, so sizes that training changed are read from the saved tensors.
        saved = {_plain(key): stored.shape for key, stored in self.weights.tensors.items() if "lora_" not in key}
        for key, shape in saved.items():
            found = base.architecture.find(key) or base.architecture.find_in_language_model(key)
            if found in base.specs and base.specs[found].per_token and shape[0] != base.specs[found].rows:
                config.get_text_config().vocab_size = shape[0]
        if self.adapter.task_type in ("SEQ_CLS", "TOKEN_CLS"):
            backbone = base.architecture.backbone
            outputs = [shape[0] for key, shape in saved.items() if base.architecture.find(key) not in backbone]
            if outputs and min(outputs) != config.num_labels:
                config.num_labels = min(outputs)
        return config

    def _find(self, key: str) -> str | None:
        name = self.architecture.find(key) or self.architecture.find_in_language_model(key)
        return name if name in self.architecture.slots else None

    def _place_tensors(self) -> None:
        slots, factors = self.architecture.slots, []
        for key in self.weights.tensors:
            if factor := _FACTOR.fullmatch(_PREFIX.sub("", key)):
                factors.append((key, factor))
            elif ".original_module." in key:  # the frozen twin of a copy that peft trained
                continue
            elif "lora_" in key:
                raise UserError(f"{self} holds {key}, so it is not plain LoRA. {CONVERT}")
            elif (name := self._find(_plain(key))) is not None:
                self.keys[name] = key
            else:
                raise self._unknown_key(key)
        self._place_whole_tensors(slots)
        for key, factor in factors:
            down, up = (re.sub(r"(lora_(?:embedding_)?)[AB]\b", rf"\g<1>{side}", key) for side in "AB")
            require(
                self.weights.tensors.keys() >= {down, up}, f"{self} has only one LoRA factor, {key}. Save it again."
            )
            if key == down:
                self._place_update(factor, down, up)

    def _unknown_key(self, key: str) -> UserError:
        return UserError(f"{self} holds {key}, which fits nothing in the base ({self.base}). Check --base.")

    def _place_whole_tensors(self, slots: Mapping[str, Slot]) -> None:
        """A tensor that the adapter lacks is the base's. A tie holds unless peft trained a copy of one side."""
        copies = {name for name, key in self.keys.items() if self.adapter.trains_a_copy(_plain(key).rpartition(".")[0])}

        def owner_of(name: str) -> str | None:
            return self.base.specs[name].tied_to if name in self.base.specs else slots[name].spec.tied_to

        for name in [name for name in self.keys if name not in copies]:
            if (owner := owner_of(name)) is not None and owner not in copies:
                self.keys.setdefault(owner, self.keys[name])
        for name, slot in slots.items():
            owner = owner_of(name)
            tied = owner is not None and copies.isdisjoint((name, owner))
            if tied and name in self.keys and owner in self.keys:
                tied = self._same_values(name, owner, slot)
            source = owner if tied and owner is not None else name
            if source in self.keys:
                shape, dtype, _ = self.weights.tensors[self.keys[source]]
            elif (inherited := self.base.specs.get(source) or self.base.specs.get(owner or "")) is not None:
                grew = inherited.per_token and inherited.rows < slot.spec.rows
                shape, dtype = (slot.spec.rows, *inherited.shape[1:]) if grew else inherited.shape, inherited.dtype
            else:
                continue
            require(
                shape == slot.spec.shape,
                f"{name} has shape {shape} in {self if source in self.keys else self.base}, and the adapter's vocabulary or "
                f"labels need {slot.spec.shape}. {CONVERT}",
            )
            self.specs[name] = replace(slot.spec, dtype=dtype, tied_to=owner if tied else None)

    def _same_values(self, name: str, other: str, slot: Slot) -> bool:
        return all(
            torch.equal(*(self.weights.read(self.keys[each], rows) for each in (name, other)))
            for rows in slot.spec.row_blocks()
        )

    def _target(self, factor: re.Match[str]) -> str:
        """The adapted tensor's key. peft wraps a module once for each of its parameters, the first one innermost."""
        module = factor["module"]
        parameters = self.architecture.parameters_of(module)
        targets = [name for name in parameters if self.adapter.targets_parameter(f"{module}.{name}")]
        depth = factor["nesting"].count(".")
        return f"{module}.{targets[-1 - depth] if depth < len(targets) else 'weight'}"

    def _place_update(self, factor: re.Match[str], down: str, up: str) -> None:
        target = self._target(factor)
        name = self._find(target)
        spellings = (target, *self.architecture.language_model_keys(target))
        fused = None if name else next(filter(None, map(self.architecture.fused.find, spellings)), None)
        if fused is None and name not in self.specs:
            raise self._unknown_key(down)
        spec = self.specs.get(name or "")
        shape = spec.shape if spec else self.architecture.fused.shapes[str(fused)]
        (joint_rank, *inputs), (outputs, *_) = (self.weights.tensors[key].shape for key in (down, up))
        is_stack = len(shape) == 3 and self.adapter.targets_parameter(target)
        require(
            is_stack or len(shape) == 2 or shape == (outputs, *inputs),
            f"{self} adapts {target}, which is not a linear layer, an embedding or a plain convolution. {CONVERT}",
        )
        if not is_stack:
            transposed = bool(factor["embedding"] or (spec and spec.transposed))
        elif shape[1] != shape[2]:
            transposed = shape[1] == inputs[0]
        else:
            transposed = not self.adapter.transposes_stacks or self.architecture.says_transposed(factor["module"])
        slices = shape[0] if is_stack else None
        found = (*shape[:is_stack], *((*inputs, outputs) if transposed else (outputs, *inputs)))
        resized = spec is not None and spec.per_token and found[1:] == shape[1:]
        require(
            found == shape,
            f"{name or fused} has shape {found} in {self}, but {shape} in the base ({self.base}). "
            + (
                "The adapter lacks its resized embeddings: save it with save_embedding_layers=True."
                if resized
                else "Check --base."
            ),
        )
        label = target if self.adapter.targets_parameter(target) else factor["module"]
        update = _Update(down, up, self.adapter.scale(label, joint_rank // (slices or 1)), transposed, slices)
        if spec is None:
            self._fused_updates[str(fused)] = update
        else:  # merge_and_unload adds to a tied weight in place, so both of its users change
            self._updates.setdefault(spec.tied_to or spec.name, []).append(update)

    def _factors(self, update: _Update) -> tuple[Tensor, Tensor]:
        """Two stacks of matrices, whose product is the update in the stored orientation."""
        up, down = self.weights.read(update.up).float() * update.scale, self.weights.read(update.down).float()
        count = update.slices or 1
        up, down = up.flatten(1).unflatten(1, (-1, count)).permute(2, 0, 1), down.flatten(1).unflatten(0, (count, -1))
        return (down.mT, up.mT) if update.transposed else (up, down)

    def _change(self, update: _Update | None, shape: tuple[int, ...], rows: slice) -> Tensor:
        if update is None:
            return torch.zeros(()).expand(shape)[rows]
        left, right = self._factors(update)
        return left[rows] @ right[rows] if update.slices else (left[0, rows] @ right[0]).view(-1, *shape[1:])

    def _fused_sources(self, name: str) -> list[str]:
        recipe = self.architecture.fused.recipes.get(name) if self._fused_updates else None
        return [source for source in recipe.sources if source in self._fused_updates] if recipe else []

    def _inherited(self, name: str, rows: slice) -> Tensor:
        """The base's rows. peft does not save the untrained rows of new tokens, which start at the mean of the others."""
        source = name if name in self.base.specs else str(self.architecture.slots[name].spec.tied_to)
        known, wanted = self.base.specs[source], range(self.specs[name].rows)[rows]
        if wanted.stop <= known.rows:
            return self.base.read(source, rows)
        mean = sum(self.base.read(source, at).float().sum(0) for at in known.row_blocks()) / known.rows
        own = self.base.read(source, slice(min(wanted.start, known.rows), known.rows))
        return torch.cat([own, torch.as_tensor(mean).to(own.dtype).expand(len(wanted) - len(own), *known.shape[1:])])

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        name = self.specs[name].tied_to or name
        tensor = super().read(name, rows) if name in self.keys else self._inherited(name, rows)
        for update in self._updates.get(name, ()):
            tensor = tensor.float().add_(self._change(update, self.specs[name].shape, rows))
        if self._fused_sources(name):
            fused = self.architecture.fused
            change = fused.read(
                name, lambda each, at: self._change(self._fused_updates.get(each), fused.shapes[each], at)
            )
            tensor = tensor.float().add_(change[rows])
        return tensor

    def factors(self, name: str) -> tuple[Tensor, Tensor] | None:
        spec, updates = self.specs[name], self._updates.get(name, ())
        if (
            name in self.keys
            or spec.role is not Role.LINEAR
            or spec.tied_to
            or updates[1:]
            or self._fused_sources(name)
        ):
            return None
        if updates:
            left, right = (each[0] for each in self._factors(updates[0]))
        else:
            left, right = torch.zeros(spec.shape[0], 1), torch.zeros(1, spec.shape[1])
        return (right.T, left.T) if spec.transposed else (left, right)

    def parts(self, name: str) -> Iterator[Tensor]:
        if name in self.keys:
            yield from (self.weights.read(self.keys[name], rows) for rows in self.specs[name].row_blocks())
        for update in (*self._updates.get(name, ()), *map(self._fused_updates.__getitem__, self._fused_sources(name))):
            yield from (factor.contiguous() for factor in self._factors(update))


def _plain(key: str) -> str:
    """The model's own key for a tensor that peft saved whole."""
    return re.sub(r"\.(base_layer|modules_to_save)\.", ".", _PREFIX.sub("", key))
