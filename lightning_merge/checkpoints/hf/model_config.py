"""Compares transformers configs, and writes a changed one as a patch of the JSON that it came from."""

import inspect
import json
import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

# Keys that do not change what a backbone computes at inference, or that a merge settles in its own way.
_HARMLESS = re.compile(
    r"drop|_token_ids?$|^_|label|^classifier|^summary_|init(ializer)?_|_init$|loss|jitter|^mask_.*(prob|length|masks)|^output_|"
    r"^(architectures|auto_map|dtype|torch_dtype|transformers_version|use_cache|return_dict|problem_type|vocab_size|"
    r"tie_word_embeddings|gradient_checkpointing|finetuning_task|task_specific_params|chunk_size_feed_forward|"
    r"pretraining_tp|tokenizer_class|quantization_config|apply_spec_augment|cache_implementation|pad_token_index)$"
)
_DTYPE_KEYS = ("dtype", "torch_dtype")


def differences(first: PreTrainedConfig, second: PreTrainedConfig, model_class: type) -> dict[str, tuple[Any, Any]]:
    """The settings in which two configs make a model compute different things. A nested key has dots."""
    found: dict[str, tuple[Any, Any]] = {}

    def compare(ours: Mapping[str, Any], theirs: Mapping[str, Any], prefix: str) -> None:
        for key in sorted(key for key in ours.keys() | theirs.keys() if not _HARMLESS.search(str(key))):
            values = ours.get(key), theirs.get(key)
            if key.endswith("_config") and all(isinstance(value, dict) for value in values):
                compare(ours[key], theirs[key], f"{prefix}{key}.")
            elif values[0] != values[1] and (
                (key in ours and key in theirs and _is_declared(first, key)) or _reads(model_class, key)
            ):
                found[prefix + key] = values

    compare(_as_json(first), _as_json(second), "")
    return found


def _is_declared(config: PreTrainedConfig, key: str) -> bool:
    nested = (getattr(config, name, None) for name in config.sub_configs)
    return any(_reads(type(each), key) for each in (config, *nested) if each is not None)


def _reads(cls: type, key: str) -> bool:
    """Whether a class's module uses a key as an attribute, a string or a field. Tools leave other keys in configs."""
    name = re.escape(key)
    try:
        return (
            re.search(
                rf"""\.{name}\b|["']{name}["']|\n +{name}(: | ?=)""", inspect.getsource(sys.modules[cls.__module__])
            )
            is not None
        )
    except OSError:
        return True


def _as_json(config: PreTrainedConfig) -> dict[str, Any]:
    return json.loads(config.to_json_string(use_diff=False))


class StoredConfig(NamedTuple):
    """A config.json, and what transformers made of it."""

    raw: dict[str, Any]
    parsed: PreTrainedConfig

    def patched(self, config: PreTrainedConfig) -> dict[str, Any]:
        """The JSON with only those keys changed in which `config` differs. Older releases of transformers still read it."""
        patched = _patch(self.raw, _as_json(self.parsed), _as_json(config))
        if config.dtype is not None:
            _set_dtype(patched, str(config.dtype).removeprefix("torch."), required=True)
        patched.pop("quantization_config", None)
        return patched


def _patch(raw: Mapping[str, Any], before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    patched = json.loads(json.dumps(raw))
    for key, value in after.items():
        if value == before.get(key) or key in _DTYPE_KEYS or key.startswith("_"):
            continue
        if not (isinstance(value, dict) and "model_type" in value and isinstance(before.get(key), dict)):
            patched[key] = value
        elif isinstance(raw.get(key), dict):
            patched[key] = _patch(raw[key], before[key], value)
        elif "hidden_size" in raw:  # an older layout, with the language model's settings at the top
            patched = _patch(patched, before[key], value)
        else:
            patched[key] = value
    return patched


def _set_dtype(raw: dict[str, Any], dtype: str, required: bool) -> None:
    """Sets dtype or torch_dtype, whichever the file uses."""
    keys = [key for key in _DTYPE_KEYS if raw.get(key)] or (_DTYPE_KEYS if required else ())
    raw |= dict.fromkeys(keys, dtype)
    for key, value in raw.items():
        if isinstance(value, dict) and ("model_type" in value or key.endswith("_config")):
            _set_dtype(value, dtype, required=False)
