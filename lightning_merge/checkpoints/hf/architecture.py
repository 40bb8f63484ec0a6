"""The names, shapes and roles of a transformers class's tensors, read from an instance on the meta device."""

import copy
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, AutoConfig, AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Transpose, WeightConverter, rename_source_key, revert_weight_conversion
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.pytorch_utils import Conv1D

from lightning_merge.checkpoints.hf.classes import class_for
from lightning_merge.checkpoints.hf.fused import FusedTensors
from lightning_merge.checkpoints.roles import role_in
from lightning_merge.errors import UserError, first_line, require
from lightning_merge.specs import Role, TensorSpec
from lightning_merge.storage import read_json

# What torch.compile, DDP, FSDP and activation checkpointing add to a model's keys.
_WRAPPERS = re.compile(r"^module\.|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def read_config(folder: Path, trust_remote_code: bool) -> PreTrainedConfig:
    path = folder / "config.json"
    raw = read_json(path)
    require(
        trust_remote_code or raw.get("model_type") in CONFIG_MAPPING or "auto_map" not in raw,
        f"{folder} needs its own Python code to open. Read that code, then pass --trust_remote_code to run it.",
    )
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # config classes validate with errors of their own
        raise UserError(f"{path} is not a config that this transformers release reads: {first_line(error)}") from error


def model_class(config: PreTrainedConfig, trust_remote_code: bool) -> type[PreTrainedModel] | None:
    """The class that saved a checkpoint, or None if it does not say."""
    if not config.architectures:
        return None
    name = config.architectures[0]
    for reference in getattr(config, "auto_map", {}).values() if trust_remote_code else ():
        if isinstance(reference, str) and reference.endswith(f".{name}"):
            return get_class_from_dynamic_module(reference, config.name_or_path)
    found = getattr(transformers, name, None)
    require(
        found is not None,
        f"{config.name_or_path} was saved by the class {name}, which transformers does not have. If the model brings "
        "its own code, pass --trust_remote_code; otherwise name a transformers class under 'architectures'.",
    )
    return found


@dataclass(frozen=True)
class Slot:
    """One tensor that a model class expects."""

    spec: TensorSpec
    key: str  # what save_pretrained calls it
    optional: bool
    in_pooler: bool


class KeyScheme:
    """One class's tensors, and the many keys under which each may be stored."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self._state = model.state_dict(keep_vars=True)
        transforms = get_model_conversion_mapping(model)
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
        # Fused tensors, such as a mixture's experts, stay in the pieces that save_pretrained writes.
        self._saved = revert_weight_conversion(model, {key: value.detach() for key, value in self._state.items()})
        self._saved_keys = {self._rename(key): key for key in self._saved}

    def _rename(self, key: str) -> str:
        renamed, _ = rename_source_key(key, self._renamings, [], self.model.base_model_prefix, self._state)
        return key if renamed not in self._state and key in self._state else renamed

    def find(self, key: str) -> str | None:
        return next((name for name in self._spellings(key) if name in self._saved_keys), None)

    def _spellings(self, key: str) -> Iterator[str]:
        prefix = f"{self.model.base_model_prefix}."
        for each in dict.fromkeys([key, _WRAPPERS.sub("", _WRAPPERS.sub("", key))]):
            yield from map(self._rename, (each, prefix + each, each.removeprefix(prefix)))

    @property
    def fused(self) -> dict[str, Tensor]:
        """The tensors that exist only in memory, because save_pretrained splits or joins them."""
        return {name: value for name, value in self._state.items() if name not in self._saved_keys}

    def find_fused(self, key: str) -> str | None:
        return next((name for name in self._spellings(key) if name in self._state), None)

    def unfuse(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Fused tensors as the pieces that save_pretrained writes."""
        return {self._rename(key): value for key, value in revert_weight_conversion(self.model, dict(tensors)).items()}

    def slots(self) -> dict[str, Slot]:
        model = self.model
        aliases = getattr(model, "all_tied_weights_keys", {})
        owners: dict[int, str] = {}
        for name in sorted(self._state, key=aliases.__contains__):
            owners.setdefault(id(self._state[name]), name)
        pooler = getattr(model.base_model, "pooler", None)
        pooling = {id(value) for value in (pooler.parameters() if pooler else ())}
        optional = pooling | {id(value) for value in model.buffers()}
        per_token = {id(value) for module in _token_modules(model) for value in module.parameters(recurse=False)}
        slots = {}
        for name, key in self._saved_keys.items():
            target = name
            if name not in self._state:
                target, _ = rename_source_key(name, [], self._converters, model.base_model_prefix, self._state)
            value, saved = self._state.get(target), self._saved[key]
            owner = owners.get(id(value), target)
            role, transposed = _role(model, owner, saved.ndim) if value is not None else (Role.OTHER, False)
            if role in (Role.LINEAR, Role.STACK) and (name != target or saved.shape != value.shape):
                transposed ^= self.is_transposed(name)
            spec = TensorSpec(
                name,
                tuple(saved.shape),
                saved.dtype,
                role,
                transposed=transposed and role is Role.LINEAR,
                slices_transposed=transposed and role is Role.STACK,
                tied_to=owner if owner != target else None,
                per_token=id(value) in per_token,
            )
            may_lack = id(value) in optional or _matches(model._keys_to_ignore_on_load_missing, name)
            slots[name] = Slot(spec, key, may_lack, id(value) in pooling)
        return slots

    def is_transposed(self, name: str) -> bool:
        converters = (each for each in self._converters if each.rename_source_key(name)[1] is not None)
        return any(isinstance(step, Transpose) for each in converters for step in each.operations)


class Architecture:
    """A model class and its headless backbone. Backbone tensors are named with the class's prefix."""

    def __init__(self, config: PreTrainedConfig, cls: type[PreTrainedModel] | None, trust_remote_code: bool) -> None:
        self.config = config
        try:
            with torch.device("meta"):
                model = cls(copy.deepcopy(config)) if cls else None
                remote = trust_remote_code and "AutoModel" in getattr(config, "auto_map", {})
                if model is None or remote or class_for("AutoModel", config):
                    backbone = AutoModel.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
                else:
                    backbone = model.base_model
        except (ValueError, TypeError, AttributeError, ImportError) as error:
            raise UserError(
                f"transformers cannot build the model in {config.name_or_path}: {first_line(error)}"
            ) from error
        self.model = backbone if model is None else model
        self._modules = dict(self.model.named_modules())
        self.backbone_class = type(backbone)
        self.class_name = type(self.model).__name__  # remote code gives each folder a class object of its own
        self._prefix = f"{backbone.base_model_prefix or 'backbone'}."
        self._bare = KeyScheme(backbone)
        self._own = self._bare if self.class_name == type(backbone).__name__ else KeyScheme(self.model)
        self.backbone = self._canonical(self._bare)
        self.slots = self._canonical(self._own)

    def _name(self, scheme: KeyScheme, name: str) -> tuple[str, bool]:
        """The canonical name, and whether it belongs to the head."""
        if scheme is self._bare:
            return self._prefix + name, False
        nested = self.model.base_model is not self.model
        own_prefix = f"{self.model.base_model_prefix}."
        bare = None if nested and not name.startswith(own_prefix) else self._bare.find(name.removeprefix(own_prefix))
        return (name, True) if bare is None else (self._prefix + bare, False)

    def _canonical(self, scheme: KeyScheme) -> dict[str, Slot]:
        slots = {}
        for slot in scheme.slots().values():
            name, head = self._name(scheme, slot.spec.name)
            tied_to = slot.spec.tied_to and self._name(scheme, slot.spec.tied_to)[0]
            slots[name] = replace(slot, spec=replace(slot.spec, name=name, head=head, tied_to=tied_to))
        return slots

    def find(self, key: str) -> str | None:
        """The canonical name of a stored key."""
        for scheme in (self._own, self._bare):
            if (name := scheme.find(key)) is not None:
                return self._name(scheme, name)[0]
        return None

    def find_in_language_model(self, key: str) -> str | None:
        """The canonical name, in a multimodal model, of a key that a text-only model has."""
        return next(filter(None, map(self.find, self.language_model_keys(key))), None)

    def language_model_keys(self, key: str) -> list[str]:
        if self.config.get_text_config() is self.config:
            return []
        paths = {id(module): path for path, module in self._modules.items()}
        decoder, output = paths.get(id(self.model.get_decoder())), paths.get(id(self.model.get_output_embeddings()))
        first, _, rest = _WRAPPERS.sub("", key).partition(".")
        if first == "lm_head":
            return [f"{output}.{rest}"] if output else []
        return [f"{decoder}.{rest}", f"{decoder}.{first}.{rest}"] if decoder else []

    @cached_property
    def fused(self) -> FusedTensors:
        return FusedTensors(self._own, lambda name: self._name(self._own, name)[0])

    def _module(self, key: str) -> nn.Module | None:
        spellings = (_WRAPPERS.sub("", key), f"{self.model.base_model_prefix}.{key}", *self.language_model_keys(key))
        return next((self._modules[name] for name in spellings if name in self._modules), None)

    def module_of(self, name: str) -> str | None:
        """The path in the model of the module whose weight has this canonical name. None if it is stored in other pieces."""
        spellings = (each.removesuffix(".weight") for each in (name, name.removeprefix(self._prefix)))
        return next((path for path in spellings if path in self._modules), None)

    def parameters_of(self, module: str) -> list[str]:
        found = self._module(module)
        return [] if found is None else [name for name, _ in found.named_parameters(recurse=False)]

    def says_transposed(self, module: str) -> bool:
        return bool(getattr(self._module(module), "is_transposed", False))

    def knows(self, key: str) -> bool:
        return self.find(key) is not None or self.is_stale(key) or self.fused.find(key) is not None

    def may_be_transposed(self, key: str) -> bool:
        """Whether from_pretrained takes this stack with its last two axes either way round."""
        return self._own.is_transposed(key)

    def is_stale(self, key: str) -> bool:
        """Whether from_pretrained silently ignores this key, as it does position_ids."""
        rebuilt = {name.rpartition(".")[2] for name, _ in self.model.named_buffers()}
        ignored = self.model._keys_to_ignore_on_load_unexpected
        return key.rpartition(".")[2] in {*rebuilt, "masked_bias"} - {"bias"} or _matches(ignored, key)


def _matches(patterns: Any, key: str) -> bool:
    return any(re.search(pattern, key) for pattern in patterns or ())


def _token_modules(model: PreTrainedModel) -> list[nn.Module]:
    try:
        modules = [model.get_input_embeddings(), model.get_output_embeddings()]
    except NotImplementedError:
        return []
    return [module for module in modules if isinstance(module, nn.Embedding | nn.Linear)]


def _role(model: nn.Module, name: str, stored_axes: int) -> tuple[Role, bool]:
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    role = role_in(module, leaf)
    if isinstance(module, Conv1D) and leaf == "weight":
        return Role.LINEAR, True
    value = getattr(module, leaf)
    if role is not Role.OTHER or value.ndim != 3 or isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
        return role, False
    if stored_axes == 2:
        return Role.LINEAR, False  # one of a stack, which is stored in pieces
    is_stack = len(value) in (getattr(module, count, None) for count in ("num_experts", "num_local_experts"))
    return (Role.STACK, _stacks_inputs_first(module)) if is_stack and min(value.shape[1:]) > 1 else (role, False)


def _stacks_inputs_first(module: nn.Module) -> bool:
    """Whether a mixture's weights are (count, in, out). If the module does not say, see which axis has the hidden size."""
    if hasattr(module, "is_transposed"):
        return bool(module.is_transposed)
    first = next(value for value in module.parameters() if value.ndim == 3)
    return first.shape[1] == getattr(module, "hidden_size", None)
