"""The merge inside `merge --align`. It goes to a hidden folder beside --out, which stays until the alignment is done."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, cast

from lightning_merge import defaults
from lightning_merge.alignment.language import RANK
from lightning_merge.alignment.memory import must_be_lean, tokens_that_fit
from lightning_merge.alignment.probes import LONGEST_PROBE
from lightning_merge.checkpoints.checkpoint import files_of
from lightning_merge.checkpoints.hf.transformer import TransformerCheckpoint
from lightning_merge.checkpoints.opening import Experts
from lightning_merge.errors import require
from lightning_merge.merging.alignability import obstacle_in_experts, obstacle_in_method
from lightning_merge.merging.hardware import Hardware
from lightning_merge.merging.run import MergeRun
from lightning_merge.methods.base import MergeMethod
from lightning_merge.outputs import OutputFolder, exclusive, resolve_output
from lightning_merge.ownership import OutputKind
from lightning_merge.reporting import is_first_process, note
from lightning_merge.serving.opening import unlabelled_rows
from lightning_merge.serving.samples import LONGEST_SAMPLE
from lightning_merge.tables.objects import named_files
from lightning_merge.tasks.catalog import data_root


class FirstStage:
    """Checks what the alignment will need, so that no mistake waits for the end of the merge."""

    def __init__(
        self, base: str, experts: Experts, out: str, method: MergeMethod, data: str | None, files: Any, **options: Any
    ) -> None:
        final = resolve_output(out, "--out")
        self.path, self._overwrite = final.with_name(f".{final.name}.unaligned"), options["overwrite"]
        options |= {"overwrite": self._overwrite or self.path.exists()}
        self.run = MergeRun(base, experts, self.path, method, first_stage=True, **options)
        plan = self.run.plan
        obstacle = obstacle_in_experts(plan.layout) or obstacle_in_method(method)
        require(obstacle is None, f"--align cannot be used here. {obstacle}")
        specs = plan.layout.shared.values()
        if plan.layout.is_generative:
            tokens_that_fit(
                options["max_memory"], specs, cast(TransformerCheckpoint, plan.base).config, RANK, LONGEST_SAMPLE
            )
        else:
            must_be_lean(options["max_memory"], specs, len(plan.experts), defaults.ALIGNING_BATCH, LONGEST_PROBE)
        given = named_files(files, list(plan.experts))
        OutputFolder(
            out, OutputKind.MERGED, self._overwrite, [*files_of([plan.base, *plan.experts.values()]), *given.values()]
        )
        for task in plan.experts if data else given:
            unlabelled_rows(task, plan.experts[task], given.get(task), data_root(data) if data else None)

    @contextmanager
    def merged(self, hardware: Hardware) -> Iterator[Path]:
        """Gives the unaligned model's folder, and deletes it if the block succeeds."""
        with exclusive(self.path.with_suffix(".aligning")) if is_first_process() else nullcontext():
            if self.run.is_done():
                note("Continuing: the merge is already done.")
            else:
                require(
                    self._overwrite or not self.path.exists(),
                    f"{self.path} holds an unfinished run with other inputs or settings. "
                    "Repeat that run's command to finish it, or pass --overwrite to start again.",
                )
                hardware.merge(self.run)
            yield self.path
            if is_first_process():
                shutil.rmtree(self.path)
