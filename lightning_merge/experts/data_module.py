"""The DataModule of an expert."""

from collections.abc import Sequence

from pytorch_lightning import LightningDataModule
from torch import Tensor

from lightning_merge.tasks.examples import Examples
from lightning_merge.training.batches import Batch, Steps, epoch_steps, inference_steps


class ExpertDataModule(LightningDataModule):
    """Training and selection examples of one task, text or molecules, each with its targets."""

    def __init__(
        self,
        train: tuple[Examples, Tensor],
        selection: tuple[Examples, Tensor],
        batch_size: int,
        seed: int,
        fingerprints: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.train, self.selection, self.batch_size, self.seed = train, selection, batch_size, seed
        self.fingerprints = fingerprints  # of the rows, so that a run is continued only on the same ones

    def train_dataloader(self) -> Steps:
        assert self.trainer is not None
        examples, targets = self.train
        return epoch_steps(
            self.trainer,
            lambda epoch: examples.training_batches(self.batch_size, [self.seed, epoch]),
            lambda indices: Batch(examples.batch(indices), targets[indices], tuple(indices)),
        )

    def val_dataloader(self) -> Steps:
        assert self.trainer is not None
        return inference_steps(self.trainer, self.selection[0])
