"""The hashes of a merge's inputs, which its record keeps and a resumed run compares."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from lightning_merge.checkpoints.scanning import format_digest
from lightning_merge.merging.plan import MergePlan
from lightning_merge.reporting import progress
from lightning_merge.training.ranks import Ranks

Entries = Collection[Mapping[str, Any]]  # of the journal


class InputHashes:
    """Reads every input before the merge, to refuse NaN before long work.

    With `while_merging`, where that would double the reading, a merged tensor's inputs are checked as they are read
    instead, and their hashes go in its journal entry.
    """

    def __init__(self, plan: MergePlan, ranks: Ranks, while_merging: bool) -> None:
        owners = {"The base": plan.base, **{f"Expert '{task}'": each for task, each in plan.experts.items()}}
        self._scanners = [each.scanner(owner) for owner, each in owners.items()]
        self._inputs, self._stored = list(owners.values()), [set(each.stored_names()) for each in owners.values()]
        self._later = {job.key: job.spec.name for job in plan.jobs} if while_merging else {}
        for checkpoint, scanner in zip(self._inputs, self._scanners, strict=True):
            checkpoint.watcher = scanner if while_merging else None
        later = set(self._later.values())
        now = [(place, name) for place, names in enumerate(self._stored) for name in sorted(names - later)]

        def scan_share() -> list[int]:
            totals = [0] * len(owners)
            for place, name in progress("Checking inputs", now[ranks.index :: ranks.count]):
                totals[place] += self._scanners[place].hash_of(name)
            return totals

        self._totals = [sum(shares) for shares in zip(*ranks.on_all(scan_share), strict=True)]

    def of_tensor(self, key: str) -> dict[str, list[int]]:
        """What a merged tensor's journal entry gets."""
        if key not in self._later:
            return {}
        name, pairs = self._later[key], zip(self._inputs, self._scanners, strict=True)
        return {"inputs": [scanner.hash_of(name) if name in each.specs else 0 for each, scanner in pairs]}

    def have_changed(self, entries: Entries) -> bool:
        known = (entry for entry in entries if "inputs" in entry and entry["key"] in self._later)
        return any(self.of_tensor(entry["key"])["inputs"] != entry["inputs"] for entry in known)

    def digests(self, entries: Entries = ()) -> Sequence[str]:
        """Of the base and each expert. They are whole once `entries` has every tensor."""
        totals = list(self._totals)
        for entry in entries if self._later else ():
            for place, (value, stored) in enumerate(zip(entry["inputs"], self._stored, strict=True)):
                totals[place] += value * (self._later[entry["key"]] in stored)
        return list(map(format_digest, totals))
