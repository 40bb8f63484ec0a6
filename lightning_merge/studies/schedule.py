"""A whole study: what runs when, and which models stay on disk."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lightning_merge.errors import UserError
from lightning_merge.reporting import note, print_table
from lightning_merge.studies.runner import Runner
from lightning_merge.studies.selection import Candidate, best_on_selection, reported
from lightning_merge.studies.step import Step


@dataclass
class Schedule:
    runner: Runner
    experts: Mapping[str, Step]
    rows: Mapping[str, list[Candidate]]
    choose: Sequence[str]  # the rows among which to recommend one
    keep: Sequence[str]

    @property
    def choice(self) -> Candidate | None:
        return best_on_selection(self.runner, [each for name in self.choose for each in self.rows[name]])

    def kept(self) -> set[Step]:
        """The models that outlive the study. Of the recommended row, that is the first seed's."""
        models = {
            model for name in self.keep for each in reported(self.runner, self.rows[name]) for model in each.models
        }
        return models | set(self.choice.models[:1] if self.choice else ())

    def _wanted(self) -> set[Step]:
        """The models not to delete yet: the kept ones, and each sweep's best so far until it has its test scores."""
        leaders = [each for row in self.rows.values() if row[0].row.select for each in reported(self.runner, row)]
        untested = [test for each in leaders for test in each.tests if not self.runner.is_ready(test)]
        return self.kept() | {test.source for test in untested if test.source}

    def _first_round(self, names: Sequence[str]) -> list[Step]:
        candidates = [each for name in names for each in self.rows[name]]
        return [step for each in candidates for step in (*each.selections, *(() if each.row.select else each.tests))]

    def _second_round(self, names: Sequence[str]) -> list[Step]:
        tests = [step for name in names for each in reported(self.runner, self.rows[name]) for step in each.tests]
        models = [model for name in names for each in self.rows[name] for model in each.models]
        kept = self.kept()
        return [*tests, *(model for model in models if model in kept)]

    def run(self, names: Sequence[str]) -> None:
        runner = self.runner
        runner.run_all("Experts", self.experts.values(), set)
        for name, step in self.experts.items():
            if step in runner.errors:
                raise UserError(f"Expert '{name}' failed: {runner.errors[step]} The finished experts are kept.")
        runner.run_all("Merging and scoring", self._first_round(names), self._wanted)
        runner.run_all("Selected settings", self._second_round(names), self._wanted)
        every = [step for row in self.rows.values() for each in row for model in each.models for step in model.chain]
        runner.delete_models(every, self.kept())

    def print_plan(self, names: Sequence[str]) -> None:
        goals = [*self.experts.values(), *self._first_round(names), *self._second_round(names)]
        pending = dict.fromkeys(step for goal in goals for step in self.runner.missing(goal))
        print_table(
            f"{len(pending)} steps to run",
            ["for", "command", "split"],
            [(step.label, step.command, step.options.get("split", "")) for step in pending],
        )
        if any(self.rows[name][0].row.select for name in names) and pending:
            note("A setting that is yet to be selected adds its test to these.")
