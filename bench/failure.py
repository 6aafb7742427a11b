"""Wrong results and hangs, which must never turn into figures."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


class Failure(Exception):
    """What was being measured did not do its job."""


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise Failure(f"{what} was {found!r:.200}, not {wanted!r}")


@contextmanager
def deadline(seconds: int) -> Iterator[None]:
    def give_up(*_: object) -> None:
        raise Failure(f"not finished after {seconds} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
