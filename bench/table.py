"""Rows as a Markdown table."""

import math
from collections.abc import Iterable

from bench.rows import Row, digits

HEADINGS = ("measure", "Tideyard", "peer", "ratio", "target", "result")


def render(rows: Iterable[Row]) -> str:
    lines = [HEADINGS, ("---",) * len(HEADINGS), *map(_cells, rows)]
    return "\n".join(f"| {' | '.join(map(_escape, cells))} |" for cells in lines)


def _cells(row: Row) -> tuple[str, ...]:
    if row.ours is None:
        result = "skipped" if row.skipped else "FAILED"
        return row.measure, row.skipped or row.failure, "", "", "", result
    peer, ratio, theirs = "", "", math.nan
    if row.peer:
        name, theirs = row.peer
        peer = f"{row.unit(theirs)} ({name})"
        ratio = f"{digits(row.ours / theirs)}x" if theirs else ""
    target, result = row.target.text if row.target else "", ""
    if row.skipped:
        peer, result = row.skipped, "skipped"
    elif row.target:
        result = "met" if row.target.is_met(row.ours, theirs) else "MISSED"
    return row.measure, row.unit(row.ours), peer, ratio, target, result


def _escape(cell: str) -> str:
    return " ".join(cell.split()).replace("|", r"\|")
