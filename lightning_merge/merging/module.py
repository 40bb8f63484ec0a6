"""MergeModule: a merge under a Lightning Trainer."""

from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from lightning_merge.checkpoints.opening import Experts
from lightning_merge.merging.run import MergeRun
from lightning_merge.methods import DEFAULT_METHOD, MethodChoice
from lightning_merge.training.batches import Steps
from lightning_merge.training.ranks import Ranks


class MergeModule(LightningModule):
    """Merges `experts` over `base` into `out` when given to `Trainer.predict`.

    `options` are those of `lightning_merge.merge`, less the ones that choose hardware. Tensors are sharded over the
    Trainer's ranks, which exchange no gradients and wait for each other only at the start and the end.
    """

    def __init__(
        self, base: str | Path, experts: Experts, out: str | Path, method: MethodChoice = DEFAULT_METHOD, **options: Any
    ) -> None:
        super().__init__()
        self._run = MergeRun(base, experts, out, method, **options)

    def configure_callbacks(self) -> Callback:
        return _CleanUp()

    def predict_dataloader(self) -> Steps:
        # Lightning skips the closing hooks of a rank with no step.
        steps = max(1, self._run.start(Ranks.of(self.trainer), self.device))
        return Steps(steps, lambda: iter(range(steps)))

    def predict_step(self, step: int, batch_idx: int = 0) -> int:
        self._run.step(step)
        return step

    def on_predict_end(self) -> None:
        self._run.finish()


class _CleanUp(Callback):
    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        pl_module._run.abandon()
