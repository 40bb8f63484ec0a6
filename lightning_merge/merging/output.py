"""The merged folder while it is being made. Rank zero opens it, and finishes it."""

import shutil
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from lightning_merge.checkpoints.writer import WeightWriter, stored_bytes
from lightning_merge.merging.input_hashes import InputHashes
from lightning_merge.merging.journal import Journal
from lightning_merge.merging.losses import left_out_shares, report_losses
from lightning_merge.merging.monitor import Monitor
from lightning_merge.merging.plan import MergePlan
from lightning_merge.merging.schedule import Work
from lightning_merge.methods.base import MergeMethod
from lightning_merge.outputs import OutputFolder
from lightning_merge.reporting import note
from lightning_merge.store.head import write_head
from lightning_merge.store.merged import write_description
from lightning_merge.store.record import ConfigRecord, MergeRecord, describe_input
from lightning_merge.version import VERSION


def library_versions() -> dict[str, str]:
    return {
        "lightning_merge": VERSION,
        **{name: version(name) for name in ("torch", "pytorch-lightning", "transformers")},
    }


def weight_writer(journal: Journal, plan: MergePlan, shard_bytes: int) -> WeightWriter:
    return WeightWriter(journal.model, {job.key: job.spec for job in plan.jobs}, shard_bytes)


class MergeOutput:
    def __init__(
        self,
        folder: OutputFolder,
        plan: MergePlan,
        work: Sequence[Work],
        config: ConfigRecord,
        hashes: InputHashes,
        shard_bytes: int,
    ) -> None:
        self.folder, self.plan, self.config, self.hashes = folder, plan, config, hashes
        tensors = [(job.key, job.spec.shape, str(job.spec.dtype), job.treatment, job.shape) for job in plan.jobs]
        identity = {
            "inputs": list(zip(["", *plan.experts], hashes.digests(), strict=True)),
            "settings": config,
            "tensors": tensors,
            "shard size": shard_bytes,
            "release": VERSION,
        }
        if hashes.have_changed(Journal.entries_in(folder.staging)):
            folder.claim(identity | {"inputs": None}, Journal.FILES)  # refuses, or drops the earlier work
        folder.claim(identity, Journal.FILES)
        self.journal = Journal.take_over(folder.staging)
        self.writer = weight_writer(self.journal, plan, shard_bytes)
        entries = {entry["key"]: entry for entry in self.journal.new_entries()}
        self.done = self.writer.intact({key: entry["checksum"] for key, entry in entries.items()})
        self.writer.create(sum(stored_bytes(job.spec) for job in plan.jobs if job.key not in self.done))
        shutil.rmtree(self.journal.model / "logs", ignore_errors=True)
        self._write_side_files()
        if self.done:
            note(f"Continuing: {len(self.done)} of {len(work)} tensors are already merged.")
        self.monitor = Monitor(
            self.journal.model / "logs", work, list(plan.experts), (entries[key] for key in self.done)
        )

    def _write_side_files(self) -> None:
        model = self.journal.model
        for task, expert in self.plan.experts.items():
            write_head(model, task, expert, self.plan.heads[task])
        self.plan.layout.write_files(model, self.plan.dtype)

    def follow(self) -> None:
        self.monitor.update(self.journal.new_entries())

    def finish(self, method: MergeMethod, run: Mapping[str, Any]) -> None:
        self.follow()
        missing = [job.key for job in self.plan.jobs if job.key not in self.monitor.entries]
        if missing:
            raise RuntimeError(
                f"{len(missing)} tensors, such as {missing[0]}, were not merged. Every rank must see the same --out."
            )
        base, *experts = self.hashes.digests(self.monitor.entries.values())
        record: MergeRecord = {
            "base": describe_input(self.plan.base, base),
            "experts": {
                task: {**describe_input(expert, digest), "distance": self.plan.distances[task]}
                for (task, expert), digest in zip(self.plan.experts.items(), experts, strict=True)
            },
            "config": self.config,
            "needs": method.needs,
            "stores": method.stores,
            "versions": library_versions(),
            "diagnostics": {
                **run,
                "others": self.plan.others,
                "left_out": left_out_shares(self.plan, self.monitor.entries),
                **self.monitor.finish(),
            },
        }
        if residuals := sorted(entry["residual"] for entry in self.monitor.entries.values() if "residual" in entry):
            record["residuals"] = residuals
        if method.needs != "no data":
            record["unfinished"] = True  # only the first stage
        write_description(self.journal.model, record)
        self.writer.finish()
        self.folder.publish(self.journal.model)
        if method.needs == "no data":
            report_losses(self.plan, self.monitor.entries)
