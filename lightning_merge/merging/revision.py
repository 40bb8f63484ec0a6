"""`--model`: the experts and settings of an earlier merge, with some tasks added, replaced or dropped."""

from collections.abc import Sequence
from typing import Any

from lightning_merge.checkpoints.opening import Experts, open_experts
from lightning_merge.errors import UserError, require, unknown
from lightning_merge.store.merged import MergedFolder

_ALIGNMENT_SETTINGS = ("examples", "steps", "lr", "batch_size", "logit_weight", "ridge", "own_biases", "seed")


class Revision:
    """A replaced task keeps its place, and a new one comes last. The base and the other experts must be unchanged."""

    def __init__(
        self, earlier: MergedFolder, base: str | None, experts: Experts | None, drop: Sequence[str] | None
    ) -> None:
        dropped = [drop] if isinstance(drop, str) else list(drop or ())
        for task in (task for task in dropped if task not in earlier.tasks):
            raise unknown("task in --drop:", task, earlier.tasks)
        self.record = earlier.record
        try:
            origin = earlier.open_base(base)
        except UserError as error:
            raise UserError(f"--model needs its base again: {error} If it has moved, give --base.") from error
        given = open_experts(experts, origin, earlier.trust_remote_code) if experts else {}
        for task in given.keys() & dropped:
            raise UserError(f"'{task}' is in both --experts and --drop. To replace it, give it in --experts alone.")
        self.base, self.experts = origin.source.pinned, {}
        for task in (task for task in dict.fromkeys([*earlier.tasks, *given]) if task not in dropped):
            try:
                self.experts[task] = (given.get(task) or earlier.open_expert(task, None, base)).source.pinned
            except UserError as error:
                raise UserError(
                    f"--model needs its experts again: {error} Give --experts {task}=PATH or --drop {task}."
                ) from error
        require(self.experts, "--drop would leave no task. Keep or add at least one.")

    @property
    def merge_settings(self) -> dict[str, Any]:
        return {"own_poolers": False, **self.record["config"]}

    def alignment_settings(self, with_texts: Sequence[str]) -> dict[str, Any]:
        """Of a model that was aligned. The record does not hold its texts, so the tasks that had some need them again."""
        aligned = self.record["alignment"]
        lacking = [task for task in self.experts if aligned["inputs"].get(task) == "texts" and task not in with_texts]
        require(
            not lacking,
            f"The model was aligned on texts for {', '.join(lacking)}. Give them again, with --files NAME=FILE or --data ROOT.",
        )
        return {key: aligned[key] for key in _ALIGNMENT_SETTINGS if key in aligned} | aligned.get("asked", {})
