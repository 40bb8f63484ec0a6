"""Fine-tuning a transformer on text."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from transformers import get_linear_schedule_with_warmup

from lightning_merge.checkpoints.hf.classes import class_for
from lightning_merge.checkpoints.hf.loading import load_network
from lightning_merge.checkpoints.hf.transformer import TransformerCheckpoint
from lightning_merge.checkpoints.side_files import copy_files, patch_tokenizer
from lightning_merge.devices import training_precision
from lightning_merge.errors import require
from lightning_merge.experts.module import ExpertModule
from lightning_merge.extras import require_extra
from lightning_merge.storage import write_json
from lightning_merge.tasks.rows import Rows
from lightning_merge.tasks.task import Task
from lightning_merge.tasks.text.modality import TEXT
from lightning_merge.tasks.text.tokens import length_limit, network_inputs

_LORA_LR = 2e-4


class TextExpertModule(ExpertModule):
    """AdamW, with a linear warm-up over the share `warmup` of all steps and a linear decay over the rest."""

    modality = TEXT
    _settings: ClassVar[set[str]] = {"lr", "weight_decay", "warmup", "max_length", "lora_rank"}

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        task: Task,
        lr: float = TEXT.lr,
        weight_decay: float = 0.01,
        warmup: float = 0.06,
    ) -> None:
        limit = length_limit(tokenizer, model)
        max_length = task.max_length or min(limit, task.longest)
        require(8 <= max_length <= limit, f"--max_length must be from 8 to this model's {limit}, not {max_length}.")
        require(0 <= warmup <= 1, f"--warmup is a share of all steps, from 0 to 1, not {warmup}.")
        super().__init__(model, replace(task, max_length=max_length))
        self.tokenizer, self.lr, self.weight_decay, self.warmup = tokenizer, lr, weight_decay, warmup
        self._base: TransformerCheckpoint | None = None

    @classmethod
    def from_base(
        cls, base: TransformerCheckpoint, task: Task, rows: Rows, lora_rank: int | None = None, **settings: float
    ) -> Self:
        tokenizer = base.tokenizer
        require(tokenizer is not None, f"{base} has no tokenizer. Save one into its folder.")
        base.require_complete(heads=False)
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        config = type(base.config).from_dict(base.config.to_dict())
        network_class = class_for(f"AutoModelFor{task.head}", config)
        require(network_class, f"transformers has no {task.head} head for {base}, a {config.model_type} model.")
        if task.generates:
            is_ready = network_class is type(base.architecture.model) and not base.missing(heads=True)
            require(is_ready, f"{base} is no causal language model. For a classifier, give --inputs and --labels.")
        else:
            config.id2label = dict(enumerate(task.output_names))
            config.label2id = {label: index for index, label in config.id2label.items()}
            config.problem_type = task.problem_type
        config.pad_token_id = tokenizer.pad_token_id
        stored = set(base.stored_names())
        slots = base.architecture.slots if task.generates else base.architecture.backbone
        state = {slot.key: base.read(name) for name, slot in slots.items() if name in stored}
        model = load_network(network_class, config=config, state_dict=state, dtype=torch.float32)
        model.config.architectures = [type(model).__name__]
        if lora_rank is not None:
            require(task.generates and lora_rank > 0, "--lora_rank is for language models, and must be above zero.")
            model, settings = _with_lora(model, lora_rank, base), {"lr": _LORA_LR, **settings}
        module = cls(model, tokenizer, task.scaled_to(rows.targets), **settings)
        module._base = base
        return module

    def trainer_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        precision = training_precision(given.get("accelerator", "auto"))
        return {"max_epochs": 3, "gradient_clip_val": 1.0, "precision": precision}

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.task.per_row(self.task.logits(self.model(**network_inputs(inputs, self.device))), inputs)

    def configure_optimizers(self) -> Any:
        parameters = [each for each in self.parameters() if each.requires_grad]
        groups = [
            {"params": [each for each in parameters if each.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [each for each in parameters if each.ndim <= 1], "weight_decay": 0.0},
        ]
        # A fused optimizer unscales float16's gradients itself, too late for them to be clipped.
        optimizer = torch.optim.AdamW(groups, lr=self.lr, fused=self.trainer.precision != "16-mixed" or None)
        steps = int(self.trainer.estimated_stepping_batches)
        require(
            steps > 0, "The learning rate needs an end to decay to: set --trainer.max_epochs or --trainer.max_steps."
        )
        schedule = get_linear_schedule_with_warmup(optimizer, round(self.warmup * steps), steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        if self.trainer.precision != "bf16-mixed" or not gradient_clip_val:
            return super().configure_gradient_clipping(optimizer, gradient_clip_val, gradient_clip_algorithm)
        # Lightning refuses this for any fused optimizer under mixed precision, though bfloat16 scales nothing.
        clip = torch.nn.utils.clip_grad_value_ if gradient_clip_algorithm == "value" else torch.nn.utils.clip_grad_norm_
        clip(self.parameters(), gradient_clip_val)

    def describe_network(self) -> dict[str, Any]:
        model: Any = self.model
        return json.loads(model.config.to_json_string(use_diff=False))

    def write_network(self, folder: Path) -> None:
        model: Any = self.model
        model.save_pretrained(folder)
        if hasattr(model, "peft_config"):  # an adapter has its base's config and tokenizer
            return
        if self._base is None:
            self.tokenizer.save_pretrained(folder)
        else:
            write_json(folder / "config.json", self._base.stored_config.patched(model.config))
            copy_files(self._base.tokenizer_files() | self._base.other_files(), folder)
        changes = {} if self.task.generates else {"model_max_length": self.task.max_length}
        borrows_padding = self.tokenizer.pad_token == self.tokenizer.eos_token
        patch_tokenizer(folder, changes | ({"pad_token": self.tokenizer.pad_token} if borrows_padding else {}))


def _with_lora(model: Any, rank: int, base: TransformerCheckpoint) -> Any:
    require_extra("lora", "--lora_rank")
    from peft import LoraConfig, get_peft_model

    model.name_or_path = base.source.label  # peft records it as the adapter's base
    is_transposed = any(spec.transposed for spec in base.specs.values())
    config = LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=is_transposed
    )
    return get_peft_model(model, config)
