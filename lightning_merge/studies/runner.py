"""Runs a study's steps in an order that lets each model be deleted soon after it is made."""

import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from lightning_merge.ownership import foreign_files
from lightning_merge.reporting import note, progress
from lightning_merge.storage import read_record, write_record
from lightning_merge.studies.step import JOB_FILE, LOG_FILE, MODEL, RESULT_FILE, Step
from lightning_merge.studies.worker import run_in_process

_LOG_TAIL = 4000


class Runner:
    def __init__(self, logs: Path, inputs: Sequence[Path]) -> None:
        self.logs, self.inputs = logs, inputs
        self.errors: dict[Step, str] = {}  # of this run: the next one tries again
        self._results: dict[Step, dict[str, Any]] = {}

    def result(self, step: Step) -> dict[str, Any] | None:
        if step not in self._results and (step.folder / RESULT_FILE).exists():
            self._results[step] = read_record(step.folder / RESULT_FILE)
        return self._results.get(step)

    def error(self, step: Step) -> str | None:
        return next((self.errors[each] for each in step.chain if each in self.errors), None)

    def is_ready(self, step: Step) -> bool:
        return self.result(step) is not None and (step.command == "evaluate" or step.model.exists())

    def missing(self, step: Step) -> list[Step]:
        """What must run, in order, before `step` is ready."""
        return [] if self.is_ready(step) else [*(self.missing(step.source) if step.source else ()), step]

    def run_all(self, title: str, goals: Iterable[Step], wanted: Callable[[], set[Step]]) -> None:
        """Runs the `goals` steps, grouped by the model that they read. After each, it deletes the models that are not `wanted`."""
        goals = [goal for goal in dict.fromkeys(goals) if not self.is_ready(goal)]
        steps = list(dict.fromkeys(step for goal in goals for step in goal.chain))
        place = {step: index for index, step in enumerate(steps)}
        goals.sort(key=lambda goal: [place[step] for step in goal.chain])
        with progress(title, total=len(goals), unit="step") as bar:
            for index, goal in enumerate(goals):
                for step in self.missing(goal):
                    if self.error(step) is None:
                        self._run(step, bar)
                upcoming = [step for following in goals[index + 1 : index + 2] for step in following.chain]
                self.delete_models(steps, {*wanted(), *upcoming})
                bar.update()

    def delete_models(self, steps: Sequence[Step], spared: set[Step]) -> None:
        for step in steps:
            if step.command != "finetune" and step not in spared and step.model.exists():
                if foreign_files(step.model) or any(path.is_relative_to(step.model) for path in self.inputs):
                    continue
                # Under another name first: half a model must never pass for a whole one.
                shutil.rmtree(step.folder / "deleted", ignore_errors=True)
                shutil.rmtree(step.model.rename(step.folder / "deleted"))

    def _run(self, step: Step, bar: Any) -> None:
        write_record(step.folder / JOB_FILE, {"command": step.command, "options": step.options})
        log, started = step.folder / LOG_FILE, time.perf_counter()
        name = f"{step.label}: {step.command}" + (f" on {step.options['split']}" if "split" in step.options else "")

        def show_progress() -> None:
            bar.set_postfix_str(f"{name}: {(_last_lines(log) or [''])[-1][:80]}", refresh=False)
            bar.update(0)

        log.unlink(missing_ok=True)
        status = run_in_process(step.folder, show_progress)
        self._results.pop(step, None)
        if status == 0 and self.is_ready(step):
            note(f"{name} took {time.perf_counter() - started:.0f} s.")
            if (step.model / "logs").exists():
                shutil.copytree(step.model / "logs", self.logs / step.folder.name, dirs_exist_ok=True)
        else:
            self.errors[step] = _cause(status, _last_lines(log))
            note(f"{name} failed: {self.errors[step]} Its log is {log}.")
            if step.command != "finetune" and status > 0:  # only a killed step is worth continuing
                shutil.rmtree(step.folder / f".{MODEL}.partial", ignore_errors=True)
        for line in _lines(log.read_bytes()) if log.exists() else ():
            if line.startswith("warning: "):
                note(f"{name}: {line}")


def _lines(text: bytes) -> list[str]:
    return [line.strip() for line in text.decode(errors="replace").splitlines() if line.strip()]


def _last_lines(log: Path) -> list[str]:
    if not log.exists():
        return []
    with log.open("rb") as handle:
        handle.seek(max(0, log.stat().st_size - _LOG_TAIL))
        return _lines(handle.read())


def _cause(status: int, lines: Sequence[str]) -> str:
    for line in reversed(lines):
        if "error: " in line:
            return line.partition("error: ")[2]
    if status < 0:
        return f"It was killed by signal {-status}. If memory ran out, lower max_memory or batch_size."
    return lines[-1] if lines else f"It ended with status {status}."
