"""Turns a study's options into steps, each named by a hash of everything that decides its result."""

import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from lightning_merge.checkpoints.opening import (
    layout_of,
    open_checkpoint,
    open_experts,
    require_single_model,
    split_names,
)
from lightning_merge.config_files import overlay
from lightning_merge.errors import UserError, require
from lightning_merge.evaluation.sets import NOTHING_TO_SCORE, RowChoice, read_evaluation_sets
from lightning_merge.gmerging.inputs import coarse_method
from lightning_merge.methods import build_method, describe_method
from lightning_merge.models.adapters import Router
from lightning_merge.serving.opening import model_class_of
from lightning_merge.settings import build, check_task_name, named_values, typed_options
from lightning_merge.studies.design import Stages, mapping
from lightning_merge.studies.step import MODEL, STEP_COMMANDS, Step
from lightning_merge.tasks.catalog import (
    TABLE_OPTIONS,
    data_root,
    find_built_in,
    find_task,
)
from lightning_merge.tasks.dataset import file_hash
from lightning_merge.tasks.registry import MODALITIES
from lightning_merge.tasks.task import Task
from lightning_merge.training.launch import build_trainer

_SET_BY_STUDY = {
    *("base", "experts", "model", "out", "json", "split", "data"),
    *(
        "overwrite",
        "dry_run",
        "trust_remote_code",
        "unlabelled",
        "disagreements",
        "fail_under",
        "drop",
        "remerge",
        "plots",
        "recipe",
    ),
}
_WITHOUT_EFFECT = {"checkpoint_every", "max_shard_size", "align"}
_HASHED_IF_SET = {"own_biases"}  # so that the steps of stored studies keep their names
_DESCRIPTIONS = ("config.json", "adapter_config.json", "tokenizer.json", "tokenizer_config.json")
_OPEN_GROUPS = {"method", "router", "trainer"}


@dataclass
class Planner:
    """Checks a study's inputs and options, and turns them into steps. Equal steps are one object."""

    folder: Path
    base: str
    data: str | None
    hardware: dict[str, Any]
    trust_remote_code: bool
    merge_defaults: dict[str, Any]  # those of the release that began the study, where they differ from today's
    experts: dict[str, str] = field(default_factory=dict)
    training: dict[str, Step] = field(default_factory=dict)  # the experts that the study makes
    input_files: list[Path] = field(default_factory=list)
    _reused: dict[str, Task | None] = field(default_factory=dict)  # what each expert that is not trained here predicts
    _scorable: set[str] = field(default_factory=set)
    _identities: dict[str, Any] = field(default_factory=dict)
    _built_in: dict[str, str] = field(default_factory=dict)  # expert → the built-in task whose rows it reads
    _hashes: dict[Path, str] = field(default_factory=dict)
    _steps: dict[Path, Step] = field(default_factory=dict)

    @cached_property
    def origin(self) -> Any:
        origin = open_checkpoint(self.base, None, self.trust_remote_code, self.data)
        require_single_model(origin)
        return origin

    @cached_property
    def _base_hash(self) -> list[Any]:
        return self._contents(self.origin)

    def _contents(self, checkpoint: Any) -> list[Any]:
        self.input_files += [path.resolve() for path in checkpoint.files()]
        described_by = [path for name in _DESCRIPTIONS if (path := checkpoint.source.folder / name).exists()]
        return [checkpoint.digest(), checkpoint.task, list(map(self._hash, described_by))]

    def add_experts(self, experts: Any, shared: Mapping[str, Any]) -> None:
        """An expert is a checkpoint to reuse, or the options with which to train one."""
        entries: list[tuple[str | None, Any]]
        if isinstance(experts, Mapping):
            entries = [(check_task_name(str(name)), entry) for name, entry in experts.items()]
        else:
            entries = [
                (entry, {}) if name is None and find_built_in(entry) and not Path(entry).exists() else (name, entry)
                for name, entry in split_names(experts)
            ]
        require(entries, "A study needs experts, as in 'experts: [cola, sst2]'.")
        for name, entry in entries:
            task: Any
            if isinstance(entry, str | Path):
                [(name, expert)] = open_experts(
                    {name: entry} if name else [entry], self.origin, self.trust_remote_code
                ).items()
                layout_of(self.origin, {name: expert})
                path, identity = expert.source.pinned, self._contents(expert)
                self._reused[name] = model_class_of(expert).task_of(name, expert)
                task = expert.task.get("dataset") if expert.task else name
            else:
                assert name is not None
                step = self.training[name] = self._finetune(name, overlay(shared, mapping(entry, f"Expert '{name}'")))
                path, identity = str(step.model), [step.folder.name]
                task = None if step.options.get("train") else step.options["task"]
            require(name.casefold() not in map(str.casefold, self.experts), f"Two experts are named '{name}'.")
            self.experts[name], self._identities[name] = path, identity
            if task and find_built_in(task):
                self._built_in[name] = task

    def _finetune(self, name: str, options: Mapping[str, Any]) -> Step:
        try:
            options = self._checked("finetune", {"task": name, **options})
            table = {key: options.get(key) for key in TABLE_OPTIONS}
            task = find_task(options["task"], MODALITIES[self.origin.modality], data_root(self.data), **table)
        except UserError as error:
            raise UserError(f"Expert '{name}': {error}") from error
        # An expert finds its own tables again by their paths, so those count too.
        inputs = [self._base_hash, task.files or self._task_hashes(options["task"])]
        places = {"base": self.origin.source.pinned, "data": self.data}
        return self._step("finetune", f"expert {name}", options, inputs, places)

    def model_for(self, label: str, stages: Stages) -> Step:
        """The step that makes a trial's final model."""
        places: dict[str, Any] = {"base": self.origin.source.pinned, "experts": self.experts}
        command = "gmerge" if "gmerge" in stages else "merge"
        for stage in stages:
            MODALITIES[self.origin.modality].require_command(stage, self.origin)
        options = self._checked(command, (self.merge_defaults if command == "merge" else {}) | stages[command])
        reads = command == "gmerge" or ("method" in options and build_method(options["method"]).needs != "no data")
        inputs = [self._base_hash, self._identities, self._row_hashes(options) if reads else None]
        step = self._step(command, label, options, inputs, {**places, "data": self.data})
        if "align" not in stages:
            return step
        options = self._checked("align", stages["align"])
        inputs = [self._row_hashes(options, built_in=options.get("texts", False))]
        return self._step(
            "align", label, options, inputs, {**places, "data": self.data if options.get("texts") else None}, step
        )

    def evaluation(self, label: str, model: Step, options: Mapping[str, Any], split: str) -> Step:
        options = {**self._checked("evaluate", options), "split": split}
        require(
            split == "test" or not options.get("files"),
            "evaluate's files are the rows to report on, so nothing can be selected beside them. Leave one out.",
        )
        require(model.command == "gmerge" or not options.get("router"), "evaluate's router needs gmerge.")
        self._require_scorable(options)
        places: dict[str, Any] = {"experts": self.experts, "data": self.data}
        if split != "test":  # only the scores select, so nothing is resampled
            places["bootstrap"] = 0
        return self._step("evaluate", label, options, self._row_hashes(options), places, model)

    def _require_scorable(self, options: Mapping[str, Any]) -> None:
        """Makes evaluate's own checks on the reused experts, before anything is merged."""
        choice = RowChoice.parse(list(self.experts), options)
        question = json.dumps([options["split"], vars(choice)])
        if self._reused and question not in self._scorable:
            sets = read_evaluation_sets(self._reused, choice, data_root(self.data), options["split"], None)
            require(sets or self.training, NOTHING_TO_SCORE)
            self._scorable.add(question)

    def _checked(self, command: str, options: Mapping[str, Any]) -> dict[str, Any]:
        function = STEP_COMMANDS[command]
        require(
            command != "align" or "data" not in options, "For texts from the training splits, give align 'texts: true'."
        )
        require("align" not in options, "To align, give the row 'align: {}' and its merge 'own_poolers: true'.")
        for key in options.keys() & _SET_BY_STUDY:
            raise UserError(f"The study sets {command}'s '{key}' itself. Leave it out.")
        try:
            json.dumps(options)
        except TypeError as error:
            raise UserError(
                f"Steps run in other processes, so give text, numbers and import paths: {error}."
            ) from error
        groups = {key: options[key] for key in options.keys() & _OPEN_GROUPS}
        options = typed_options(function, options, command, untyped=_OPEN_GROUPS)
        if command == "gmerge":
            # Spelled out, so that a sweep's row with the default scale shares the default's adapters.
            method = groups.get("method", {})
            options["method"] = groups["method"] = coarse_method(method, self.origin.network["conv"], len(self.experts))
        if "method" in groups:
            build_method(groups["method"])
        if "router" in groups:
            build(Router, mapping(groups["router"], "router"), "router")
        if "trainer" in groups:
            build_trainer(mapping(groups["trainer"], "trainer"), logger=False)
        if "trainer" not in inspect.signature(function).parameters:
            return {**self.hardware, **options}
        trainer = {**self.hardware, **(options.pop("trainer", None) or {})}
        return {**options, "trainer": trainer} if trainer else options

    def _hash(self, path: str | Path) -> str:
        path = Path(path).expanduser()
        require(path.is_file(), f"{path} does not exist. Check the path.")
        if path not in self._hashes:
            self._hashes[path] = file_hash(path)
        return self._hashes[path]

    def _task_hashes(self, task: str) -> list[str]:
        known = find_built_in(task)
        return [self._hash(path) for path in known.files(data_root(self.data))] if known else []

    def _row_hashes(self, options: Mapping[str, Any], built_in: bool = True) -> dict[str, Any]:
        """The contents of the tables that a command reads."""
        names = list(self.experts)
        files = named_values(options.get("files"), "files", names)
        tasks = self._built_in | named_values(options.get("tasks"), "tasks", names) if built_in else {}
        hashes: dict[str, Any] = {name: self._task_hashes(task) for name, task in tasks.items() if name not in files}
        return hashes | {name: self._hash(path) for name, path in files.items()}

    def _step(
        self,
        command: str,
        label: str,
        options: dict[str, Any],
        inputs: Any,
        places: dict[str, Any],
        source: Step | None = None,
    ) -> Step:
        """A step, named by the hash of its settings and `inputs`. `places` are paths, which stay out of the hash."""
        parameters = inspect.signature(STEP_COMMANDS[command]).parameters
        defaults = {key: each.default for key, each in parameters.items() if key not in _SET_BY_STUDY}
        settings = {**defaults, **options, "files": None}
        if command == "merge":
            method = build_method(settings["method"])
            settings["method"] = describe_method(method)
            if settings["others"] is None and method.default_others == "base":
                settings["others"] = "base"
        ignored = _WITHOUT_EFFECT | ({"devices", "accelerator"} if command == "evaluate" else set())
        ignored |= {key for key in _HASHED_IF_SET if not settings.get(key)}
        settings = {key: value for key, value in settings.items() if value is not None and key not in ignored}
        # The experts' order counts: a list of weights follows it.
        order = list(self.experts) if command != "finetune" else None
        identity = json.dumps([settings, inputs, order, source and source.folder.name], sort_keys=True, default=str)
        folder = self.folder / f"{command}-{xxhash.xxh3_64_hexdigest(identity.encode())}"
        places = dict(places)
        if source is not None:
            places["model"] = str(source.model)
        if command != "evaluate":
            places |= {"out": str(folder / MODEL), "overwrite": True}
        if "trust_remote_code" in parameters:
            places["trust_remote_code"] = self.trust_remote_code
        return self._steps.setdefault(folder, Step(command, label, folder, {**options, **places}, source))
