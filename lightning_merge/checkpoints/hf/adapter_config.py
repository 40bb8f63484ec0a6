"""A PEFT adapter's config: whether it is plain LoRA, which class it was trained in, and its scales."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

from lightning_merge.checkpoints.hf.architecture import Architecture
from lightning_merge.checkpoints.hf.classes import class_for
from lightning_merge.errors import require
from lightning_merge.storage import read_json

ADAPTER_CONFIG = "adapter_config.json"
CONVERT = "Run merge_and_unload() in peft, save the full model and give that instead."

_AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
# peft names each variant use_X or X_config. With one, the adapted weight is not the base's plus scale·BA.
_VARIANT = re.compile(r"use_.*|.*_config|lora_bias|layer_replication|trainable_token_indices|alora_invocation_tokens")
_PLAIN_VARIANTS = ("use_rslora", "eva_config", "runtime_config", "megatron_config")
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


class AdapterConfig:
    def __init__(self, folder: Path, label: str) -> None:
        self._label, self._settings = label, read_json(folder / ADAPTER_CONFIG)
        kind, init = self._settings.get("peft_type"), self._settings.get("init_lora_weights", True)
        require(kind == "LORA", f"{label} is a {kind} adapter, not LoRA. {CONVERT}")
        require(init in _INITS_THAT_KEEP_THE_BASE, f"{label} changed its base ({init}). {CONVERT}")
        for option, value in self._settings.items():
            is_on = value not in (None, False, []) and (value != {} or option != "loftq_config")
            require(
                not is_on or option in _PLAIN_VARIANTS or not _VARIANT.fullmatch(option),
                f"{label} uses {option}, which is not plain LoRA. {CONVERT}",
            )
        self.task_type: str | None = self._settings.get("task_type")
        self.trained_on: str = self._settings.get("base_model_name_or_path") or ""

    def class_name(self, base: Architecture) -> str:
        """The class that the adapter was trained in."""
        if self.task_type in ("CAUSAL_LM", "SEQ_2_SEQ_LM") and base.model.can_generate():
            return base.class_name  # multimodal models are trained as CAUSAL_LM too
        if self.task_type not in _AUTO_CLASSES:
            return (self._settings.get("auto_mapping") or {}).get("base_model_class", base.class_name)
        auto_class = _AUTO_CLASSES[self.task_type]
        if auto_class in getattr(base.config, "auto_map", {}) and type(base.config) not in transformers.MODEL_MAPPING:
            return base.config.auto_map[auto_class].rpartition(".")[2]
        found = class_for(auto_class, base.config)
        require(found, f"{self._label} is a {self.task_type} adapter, and transformers has no such class for its base.")
        return found.__name__

    def scale(self, target: str, rank: int) -> float:
        patterns: Mapping[str, Any] = self._settings.get("alpha_pattern") or {}
        matching = (value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", target))
        return next(matching, self._settings["lora_alpha"]) / (
            math.sqrt(rank) if self._settings.get("use_rslora") else rank
        )

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{each}") for each in self._settings.get("target_parameters") or ())

    def trains_a_copy(self, module: str) -> bool:
        """Whether peft trained its own copy of a module, which then shares no weight with another."""
        copied = any(module.endswith(each) for each in self._settings.get("modules_to_save") or ())
        return copied and not self._settings.get("ensure_weight_tying")

    @property
    def transposes_stacks(self) -> bool:
        """Before 0.19, peft took every stack for (count, in, out)."""
        return tuple(map(int, re.findall(r"\d+", self._settings.get("peft_version") or "0")[:2])) >= (0, 19)
