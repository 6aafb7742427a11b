"""What a command costs once the server is up."""

import time
from collections.abc import Iterator
from functools import partial

from bench import mcp
from bench.lab import Lab
from bench.rows import Row, at_most
from bench.sampling import medians


def measure(lab: Lab) -> Iterator[Row]:
    direct = lab.command("bash", "-c", "true").time
    with mcp.connect(mcp.server_command(lab)) as client:
        ours, theirs = medians(lab.size(1000, quick=100), partial(time_call, client), direct)
    yield Row("`run_command` of `true`, round trip", ours, ("`bash -c true`", theirs), at_most(1.3))


def time_call(client: mcp.Client) -> float:
    start = time.perf_counter()
    client.run_true()
    return time.perf_counter() - start
