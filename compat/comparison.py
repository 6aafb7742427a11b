"""Runs the steps outside and inside, and judges what differs."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.failure import Failure
from compat import credentials
from compat.home import Outcome, shell
from compat.lab import Lab
from compat.namespaces import set_online
from compat.scenario import Scenario, Step
from compat.table import Row, Verdict


def compare(lab: Lab, scenarios: Iterable[Scenario]) -> Iterator[Row]:
    """All are set up before the first is tried, so that each has the others' tools around it."""
    trials = []
    for scenario in scenarios:
        _announce(scenario, "setting up")
        project = lab.home.project(scenario.name)
        try:
            scenario.prepare(lab, project)
            trials.append(Trial(lab, scenario, project))
        except Failure as failure:
            yield Row(scenario.name, "set-up", (), Verdict.BROKEN, evidence=str(failure))
    with lab.undoing_changes():
        outside = [trial.run_outside() for trial in trials]
    for trial, outcomes in zip(trials, outside, strict=True):
        yield from trial.run_inside(outcomes)
        yield trial.search_for_credentials()


@dataclass(frozen=True)
class Trial:
    lab: Lab
    scenario: Scenario
    project: Path

    def run_outside(self) -> list[Outcome]:
        _announce(self.scenario, "outside")
        with self.scenario.service(self.lab):
            return [self._outside(step) for step in self.scenario.steps]

    def run_inside(self, outside: Sequence[Outcome]) -> Iterator[Row]:
        _announce(self.scenario, "inside")
        with self.scenario.service(self.lab):
            for step, outcome in zip(self.scenario.steps, outside, strict=True):
                yield Row(self.scenario.name, step.name, step.hosts, *self._judge(step, outcome))

    def search_for_credentials(self) -> Row:
        hosts = sorted({host for step in self.scenario.steps for host in step.hosts})
        step = Step("find no credential", credentials.SEARCH, prints="", hosts=hosts)
        found, inside = self._outside(step).stdout.splitlines(), self._inside(step)
        verdict, evidence = Verdict.HIDDEN, ""
        if missed := credentials.planted(self.lab.home).difference(found):
            verdict, evidence = Verdict.BROKEN, f"outside, the search missed {sorted(missed)}"
        elif inside.code != 0 or inside.stdout:
            verdict, evidence = Verdict.DIFFERS, f"inside: {inside}"
        return Row(self.scenario.name, step.name, hosts, verdict, evidence=evidence)

    def _judge(self, step: Step, outside: Outcome) -> tuple[Verdict, str, str]:
        """The verdict, a note for the table, and the evidence for a failure."""
        if outside.code != 0 or not re.search(step.prints, outside.stdout, re.DOTALL):
            return Verdict.BROKEN, f"outside, it did not print {step.prints!r}", str(outside)
        if step.on_host:
            inside, changed = self._outside(step), []
        else:
            with self.lab.watching_home() as changed:
                inside = self._inside(step)
        output, evidence = inside.stdout + inside.stderr, f"outside: {outside}\ninside: {inside}"
        if changed:
            return Verdict.DIFFERS, "it changed the real home", "\n".join(changed[:20])
        if credentials.is_in(output):
            return Verdict.DIFFERS, "it printed a credential", evidence
        difference = _difference(outside, inside)
        if not (known := step.known):
            return (Verdict.DIFFERS, difference, evidence) if difference else (Verdict.SAME, "", "")
        if not difference or not re.search(known.sign, output):
            return Verdict.DIFFERS, "the known difference is gone, or has changed", evidence
        if not known.remedy:
            return Verdict.KNOWN, known.reason, ""
        remedied, flags = self._inside(step, *known.remedy), " ".join(known.remedy)
        if (remedied.code, remedied.stdout) != (outside.code, outside.stdout):
            return Verdict.DIFFERS, f"`{flags}` does not help", str(remedied)
        return Verdict.KNOWN, f"{known.reason}; the same with `{flags}`", ""

    def _outside(self, step: Step) -> Outcome:
        set_online(bool(step.hosts))
        return self.lab.home.run(shell(step.script), self.project)

    def _inside(self, step: Step, *flags: str) -> Outcome:
        set_online(True)
        allowed = (f"--allow-host={host}" for host in step.hosts)
        argv = [str(self.lab.binary), "run", *allowed, *flags, "--", *shell(step.script)]
        return self.lab.home.run(argv, self.project)


def _difference(outside: Outcome, inside: Outcome) -> str:
    """Stderr has timings and progress, so of that only Tideyard's own warnings count."""
    if inside.code != outside.code:
        return f"exit code {inside.code}"
    if inside.stdout != outside.stdout:
        return "other output"
    return "a warning" if "tideyard: warning:" in inside.stderr else ""


def _announce(scenario: Scenario, phase: str) -> None:
    print(f"compat: {scenario.name}: {phase}", file=sys.stderr)
