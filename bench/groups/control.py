"""Reaching running sandboxes from another process."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager

from bench import mcp
from bench.failure import expect
from bench.lab import Lab
from bench.process import Command, Process
from bench.rows import Row, seconds, under
from bench.sampling import medians

NAME = "bench"


def measure(lab: Lab) -> Iterator[Row]:
    with named_sandbox(lab) as enter:
        (entry,) = medians(lab.size(200, quick=20), enter.time)
    yield Row("`exec -- true`", entry)
    total, ps = lab.size(1000, quick=100), lab.command(lab.binary, "ps", "--json")

    def time_ps() -> float:
        start = time.perf_counter()
        output = ps.output()
        elapsed = time.perf_counter() - start
        measured = [row for row in json.loads(output) if row["memory_bytes"]]
        expect("the number of sandboxes", len(measured), total)
        return elapsed

    with mcp.connect(mcp.server_command(lab, "--max-sandboxes", str(total))) as client:
        client.run_true()
        # The default sandbox is one of them.
        for _ in range(total - 1):
            client.call("launch_sandbox")
        (listing,) = medians(lab.size(20, quick=5), time_ps)
    yield Row(f"`ps` over {total:,} sandboxes", listing, target=under(0.1, seconds))


@contextmanager
def named_sandbox(lab: Lab) -> Iterator[Command]:
    """Yields the command that runs `true` in it."""
    with Process(lab.sandboxed("sh", "-c", "echo ready; cat", flags=("--name", NAME))) as owner:
        expect("the sandbox's first line", owner.read_line(), b"ready\n")
        yield lab.command(lab.binary, "exec", NAME, "--", "true")
