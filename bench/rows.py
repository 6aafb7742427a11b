"""Results, their units and their targets."""

import math
from collections.abc import Callable
from dataclasses import dataclass

GIB = 1 << 30
MB = 1e6
Unit = Callable[[float], str]


def digits(value: float) -> str:
    """Three significant digits, without an exponent."""
    places = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{max(0, places)}f}"


def seconds(value: float) -> str:
    return f"{digits(value)} s" if value >= 1 else f"{digits(value * 1e3)} ms"


def megabytes(value: float) -> str:
    return f"{digits(value / MB)} MB"


def bytes_a_second(value: float) -> str:
    return f"{digits(value / 1e9)} GB/s"


def share_of_a_core(value: float) -> str:
    return f"{value:.2%} of a core"


def count(value: float) -> str:
    return f"{value:,.0f}"


@dataclass(frozen=True)
class Target:
    text: str
    # Takes our figure and the peer's, which is NaN in a row that has no peer.
    is_met: Callable[[float, float], bool]


def at_most(ratio: float) -> Target:
    return Target(f"≤ {ratio:g}x", lambda ours, peer: ours <= ratio * peer)


def at_least(ratio: float) -> Target:
    return Target(f"≥ {ratio:g}x", lambda ours, peer: ours >= ratio * peer)


def adds_at_most(limit: float, unit: Unit) -> Target:
    return Target(f"adds ≤ {unit(limit)}", lambda ours, peer: ours - peer <= limit)


def under(limit: float, unit: Unit) -> Target:
    return Target(f"< {unit(limit)}", lambda ours, _: ours < limit)


def exactly(wanted: int) -> Target:
    return Target(count(wanted), lambda ours, _: ours == wanted)


@dataclass(frozen=True)
class Row:
    measure: str
    ours: float | None = None
    peer: tuple[str, float] | None = None
    target: Target | None = None
    unit: Unit = seconds
    # Why the peer has no figure.
    skipped: str = ""
    # Why Tideyard has none.
    failure: str = ""
