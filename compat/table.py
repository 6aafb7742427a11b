"""The results, as a Markdown table."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

HEADINGS = ("scenario", "step", "hosts", "inside")


class Verdict(StrEnum):
    SAME = "same"
    HIDDEN = "none found"
    KNOWN = "differs"
    SKIPPED = "skipped"
    DIFFERS = "UNEXPECTED"
    # It failed with no sandbox, so there is nothing to compare.
    BROKEN = "BROKEN"


@dataclass(frozen=True)
class Row:
    scenario: str
    step: str
    hosts: Sequence[str]
    verdict: Verdict
    note: str = ""
    evidence: str = ""

    @property
    def failed(self) -> bool:
        return self.verdict in (Verdict.DIFFERS, Verdict.BROKEN)


def render(rows: Iterable[Row]) -> str:
    lines = [HEADINGS, ("---",) * len(HEADINGS), *map(_cells, rows)]
    return "\n".join(f"| {' | '.join(map(_escape, cells))} |" for cells in lines)


def _cells(row: Row) -> tuple[str, ...]:
    hosts = ", ".join(host.replace(".example.test", "") for host in row.hosts)
    return row.scenario, row.step, hosts, f"{row.verdict}: {row.note}" if row.note else row.verdict


def _escape(cell: str) -> str:
    return " ".join(cell.split()).replace("|", r"\|")
