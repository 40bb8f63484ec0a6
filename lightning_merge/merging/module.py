"""MergeModule: a merge under a Lightning Trainer."""

from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from lightning_merge.checkpoints.opening import Experts
from lightning_merge.merging.run import MergeRun
from lightning_merge.methods import DEFAULT_METHOD, MethodChoice
from lightning_merge.training.batches import Steps
from lightning_merge.training.ranks import Ranks


class MergeRunModule(LightningModule):
    """Advances a MergeRun from `Trainer.predict`."""

    def __init__(self, run: MergeRun) -> None:
        super().__init__()
        self._run = run

    def configure_callbacks(self) -> Callback:
        return _CleanUp()

    def predict_dataloader(self) -> Steps:
        self._steps = self._run.steps(Ranks.of(self.trainer), self.device)
        self._steps_left = next(self._steps)
        count = max(1, self._steps_left)  # Lightning skips the closing hooks of a rank with no step
        return Steps(count, lambda: iter(range(count)))

    def predict_step(self, step: int, batch_idx: int = 0) -> int:
        self._steps_left = self._steps_left and next(self._steps)
        return step

    def on_predict_end(self) -> None:
        if self._steps_left:
            raise RuntimeError("Some tensors were not merged. The Trainer must not limit its batches.")
        next(self._steps, None)


class MergeModule(MergeRunModule):
    """Merges `experts` over `base` into `out` when given to `Trainer.predict`.

    `options` are those of `lightning_merge.merge`, less `align` and the ones that choose hardware. Tensors are sharded
    over the Trainer's ranks, which exchange no gradients and wait for each other only at the start and the end.
    """

    def __init__(
        self, base: str | Path, experts: Experts, out: str | Path, method: MethodChoice = DEFAULT_METHOD, **options: Any
    ) -> None:
        super().__init__(MergeRun(base, experts, out, method, **options))


class _CleanUp(Callback):
    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        if hasattr(pl_module, "_steps"):
            pl_module._steps.close()
