"""`tideyard serve` through E2B's Python SDK: one sandbox's whole life, and many at once."""

import json
from collections.abc import Iterator
from pathlib import Path

from bench.lab import Lab
from bench.peers import BUBBLEWRAP
from bench.process import Process
from bench.rows import Row, at_most, count, exactly
from bench.sampling import medians

BENCH = Path(__file__).resolve().parents[1]
# The tests' environment has the SDK.
PYTHON = BENCH.parent / "target/venv/bin/python"
AT_ONCE = 50


def measure(lab: Lab) -> Iterator[Row]:
    name = "E2B SDK: create, one command and kill"
    if not PYTHON.exists():
        yield Row(name, skipped="no SDK: scripts/test installs it")
        return
    with Process(lab.command(PYTHON, "-P", BENCH / "e2b_client.py", lab.binary)) as client:

        def ask(*words: object) -> list[float]:
            client.send_line(json.dumps(words))
            return [float(figure) for figure in client.read_line().split()]

        def ours() -> float:
            return ask("life", "tideyard")[0]

        def idle() -> float:
            return ask("life", "idle")[0]

        rounds, tasks = lab.size(200, quick=30), lab.size(500, quick=100)
        our_time, idle_time = medians(rounds, ours, idle)
        yield Row(name, our_time, ("a server that does nothing", idle_time))
        name += ", beyond that server"
        yield BUBBLEWRAP.compare(lab, name, lambda: ours() - idle(), rounds, at_most(3))

        seconds, errors = ask("crowd", AT_ONCE, tasks)
        name = f"E2B SDK: {tasks} tasks, in {AT_ONCE} sandboxes at once"
        yield Row(name, seconds)
        yield Row(f"{name}: errors", errors, target=exactly(0), unit=count)
