"""Fine-tuning one expert, and keeping its best weights."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from pytorch_lightning import LightningModule
from safetensors import safe_open
from safetensors.torch import load_model, save_model
from torch import Tensor, nn

from lightning_merge import defaults
from lightning_merge.checkpoints.checkpoint import Checkpoint
from lightning_merge.checkpoints.opening import open_checkpoint
from lightning_merge.checkpoints.task_record import TASK_FILE
from lightning_merge.checkpoints.tensor_files import LIGHTNING_KEY
from lightning_merge.errors import UserError, require
from lightning_merge.experts.data_module import ExpertDataModule
from lightning_merge.outputs import OutputFolder
from lightning_merge.ownership import OutputKind
from lightning_merge.settings import check_task_name, require_positive
from lightning_merge.storage import FORMAT_VERSION, staged_file, write_record
from lightning_merge.store.record import describe_input
from lightning_merge.tables.objects import as_file
from lightning_merge.tasks.catalog import TABLE_OPTIONS, data_root, find_task, load_splits, score
from lightning_merge.tasks.examples import Examples, Outputs
from lightning_merge.tasks.modality import Modality
from lightning_merge.tasks.registry import MODALITIES
from lightning_merge.tasks.rows import Rows
from lightning_merge.tasks.task import Task
from lightning_merge.training.batches import Batch, gather_outputs
from lightning_merge.training.every_task import task_seed
from lightning_merge.training.ranks import Ranks


class ExpertModule(LightningModule):
    """Trains `model` on `task`, with an ExpertDataModule. `best_file`, if set, keeps the best weights so far."""

    modality: ClassVar[Modality]
    _settings: ClassVar[set[str]]  # those of finetune's options that apply to it

    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model, self.task = model.train(), task
        self.best_file: Path | None = None
        self._outputs: list[Outputs] = []
        self._has_trained = False
        self.data: Any = None  # the training and the selection examples of its last fit, each with their targets
        self.provenance: dict[str, Any] = {}  # the base and the settings, for task.json
        self._input_files: list[str | Path] = []

    @classmethod
    def for_task(
        cls,
        task: str,
        base: str | Path | Checkpoint,
        *,
        data: str | None = None,
        max_train_examples: int | None = None,
        batch_size: int = defaults.TRAINING_BATCH,
        seed: int = 0,
        head_seed: int | None = None,
        **options: Any,
    ) -> tuple[Self, ExpertDataModule]:
        """The module and its data, for `Trainer.fit`. The arguments are those of `finetune`, without the Trainer's and `out`."""
        require_positive(batch_size=batch_size, lr=options.get("lr"), max_train_examples=max_train_examples)
        trust = options.pop("trust_remote_code", False)
        origin = base if isinstance(base, Checkpoint) else open_checkpoint(base, None, trust, data)
        require(MODALITIES[origin.modality] is cls.modality, f"{origin} is not a {cls.modality.name} model.")
        table = {key: options.pop(key, None) for key in TABLE_OPTIONS}
        table |= {key: as_file(table[key]) for key in ("train", "validation", "test")}
        settings = {key: value for key, value in options.items() if value is not None}
        for key in settings.keys() - cls._settings:
            raise UserError(f"--{key} does not apply to {cls.modality.name} models. Leave it out.")
        root = data_root(data)
        definition = find_task(check_task_name(task), cls.modality, root, **table)
        # A mistake in the test file should not wait for the end of training.
        splits = load_splits(
            definition, root, ["train", "selection", "test"] if definition.files else ["train", "selection"]
        )
        for split in list(splits)[1:]:
            definition.check_split(f"The {split} split of '{definition.name}'", splits[split], splits["train"])
        rows, selection = splits["train"].sample(max_train_examples, seed), splits["selection"]
        torch.manual_seed(task_seed(seed, definition.name) if head_seed is None else head_seed)
        module = cls.from_base(
            origin, replace(definition, max_length=settings.pop("max_length", None)), rows, **settings
        )
        settings |= {} if head_seed is None else {"head_seed": head_seed}
        settings |= {"batch_size": batch_size, "seed": seed, "examples": len(rows)}
        module.provenance = {"base": describe_input(origin, origin.digest()), "settings": settings}
        module._input_files = [*origin.files(), *(each["path"] for each in definition.files.values())]
        encoded = module._with_targets(rows, "training"), module._with_targets(selection, "selection")
        return module, ExpertDataModule(*encoded, batch_size, seed, [rows.fingerprint(), selection.fingerprint()])

    def _with_targets(self, rows: Rows, purpose: str) -> tuple[Examples, Tensor]:
        examples = self.encode(rows)
        examples.report(f"The {purpose} rows")
        return examples, rows.targets

    def save(self, out: str | Path, overwrite: bool = False) -> Path:
        """Writes the expert, as `finetune` does. On several ranks, only the first writes."""
        if self.global_rank == 0:
            with OutputFolder(out, OutputKind.EXPERT, overwrite, self._input_files).build() as folder:
                self.write_expert(folder, self.provenance)
        return Path(out).expanduser()

    def trainer_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The Trainer's arguments that `finetune` uses unless the user has `given` others."""
        raise NotImplementedError

    @classmethod
    def from_base(cls, base: Any, task: Task, rows: Rows, **settings: Any) -> Self:
        """The base's network under a new head, for training on `rows`."""
        raise NotImplementedError

    def encode(self, rows: Rows) -> Examples:
        return self.task.encode(rows.inputs, getattr(self, "tokenizer", None), self.task.max_length, training=True)

    def describe_network(self) -> dict[str, Any]:
        """The config from which a reader rebuilds the network."""
        raise NotImplementedError

    def write_network(self, folder: Path) -> None:
        raise NotImplementedError

    def setup(self, stage: str) -> None:
        if stage == "fit":
            data = self.trainer.datamodule  # type: ignore[attr-defined]
            self.data = data and (data.train, data.selection)  # not the DataModule, whose Trainer cannot be copied

    def on_train_start(self) -> None:
        if self.global_step == 0 and not self._has_trained and self.best_file is not None:
            require(
                not self.best_file.exists(),
                f"best_file {self.best_file} exists, and may hold another run's weights. Choose a new file.",
            )
        self._has_trained = True

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        assert batch.targets is not None
        loss = self.task.loss(self(batch.inputs), batch.targets)
        self.log("train/loss", loss, batch_size=len(batch.indices))
        return loss

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        if self.global_step == self.trainer.max_steps:
            self.trainer.should_stop = True  # makes Lightning validate the last weights, even in mid-epoch

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._outputs.append((batch.indices, self(batch.inputs).cpu()))

    def on_validation_epoch_end(self) -> None:
        examples, targets = self.trainer.datamodule.selection  # type: ignore[attr-defined]
        ranks = Ranks.of(self.trainer)
        outputs = gather_outputs(ranks, self._outputs, len(targets))
        seen = sorted(
            {index for share in ranks.on_all(lambda: [i for i, _ in self._outputs]) for each in share for index in each}
        )
        self._outputs = []
        outputs, targets = outputs[seen], targets[seen]
        outcomes = self.task.outcomes(
            outputs, Rows([examples.inputs[index] for index in seen if examples.inputs], targets)
        )
        value, loss = score(self.task, outcomes, targets).value, float(self.task.loss(outputs, targets))
        self.log_dict({f"selection/{self.task.metric}": value, "selection/loss": loss})
        if not self.trainer.sanity_checking:
            # The loss breaks ties, and decides when the selection rows hold one class and so have no score.
            # It also decides for measured values: a correlation cannot see that they are all off by the same amount.
            merit = 0.0 if math.isnan(value) or self.task.mean or self.task.generates else value
            ranks.on_first(lambda: self._keep_if_best(merit, loss, value))

    def best(self) -> dict[str, float]:
        if self.best_file is None or not self.best_file.exists():
            return {}
        return {
            key: float(value)
            for key, value in safe_open(self.best_file, "pt").metadata().items()
            if key.startswith("best_")
        }

    def _keep_if_best(self, merit: float, loss: float, value: float) -> None:
        best = self.best()
        if self.best_file is not None and (not best or (merit, -loss) > (best["best_merit"], -best["best_loss"])):
            facts = {"best_merit": merit, "best_loss": loss, "best_score": value, "best_step": self.global_step}
            with staged_file(self.best_file) as staged:
                save_model(self.model, str(staged), {key: repr(each) for key, each in facts.items()})

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        description = {
            "format_version": FORMAT_VERSION,
            "config": self.describe_network(),
            "task": self.task.to_record(),
        }
        checkpoint[LIGHTNING_KEY] = description

    def write_expert(self, folder: Path, training: dict[str, Any]) -> None:
        """Writes the best weights, or the last if nothing was validated."""
        best = self.best()
        if best:
            load_model(self.model, str(self.best_file))
            value = best["best_score"]
            training = {
                **training,
                "step": int(best["best_step"]),
                "selection_score": None if math.isnan(value) else value,
            }
        if self.task.mean:
            # Folded into the head, so that the expert predicts in the labels' units wherever it is loaded.
            last = [module for module in self.model.modules() if isinstance(module, nn.Linear)][-1]
            if last.bias is not None and last.out_features == len(self.task.mean):
                last.weight.data *= last.weight.new_tensor(self.task.spread)[:, None]
                last.bias.data = self.task.unscaled(last.bias.data)
                self.task = replace(self.task, mean=(), spread=())
        self.write_network(folder)
        write_record(folder / TASK_FILE, {**self.task.to_record(), "training": training})
