"""Many sandboxes from one server: what each costs, and what they leave behind."""

import resource
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median
from typing import NamedTuple

from bench import mcp, usage
from bench.failure import Failure, expect
from bench.lab import Lab
from bench.peers import BUBBLEWRAP
from bench.rows import MB, Row, at_most, count, megabytes, share_of_a_core, under

# The soft limit that most systems start a program with.
USUAL_DESCRIPTORS = 1024
# The launches on each side of the one that a median stands for.
WINDOW = 5
# For what the server and the kernel finish in the background.
SETTLE_SECONDS = 2
# Launches and terminations at once in the search for leaks, so that their waits overlap.
BATCH = 20
# An allocator keeps some of what is freed. Of a 10 MB server, this is 100 bytes a sandbox.
MEMORY_ALLOWANCE = 1.1


class Started(NamedTuple):
    sandbox: str
    launch_seconds: float
    # With the launch.
    first_result_seconds: float


def measure(lab: Lab) -> Iterator[Row]:
    yield _launch(lab)
    yield from _idle(lab)
    yield from _churn(lab)


def _launch(lab: Lab) -> Row:
    name = "`launch_sandbox` and a first command"
    with _server(lab) as client:
        first_result = partial(time_first_result, client)
        return BUBBLEWRAP.compare(lab, name, first_result, lab.size(200, quick=30), at_most(1.1))


def _idle(lab: Lab) -> Iterator[Row]:
    total, watch_seconds = lab.size(5000, quick=100), lab.size(5, quick=2)
    with _server(lab, "--max-sandboxes", str(total)) as client:
        time.sleep(SETTLE_SECONDS)
        slab_before = usage.slab()
        launches = [_start(client).launch_seconds for _ in range(total)]
        time.sleep(SETTLE_SECONDS)
        slab = usage.slab() - slab_before
        processes = usage.family(client.pid)
        if len(processes) <= total:
            raise Failure(f"{total} sandboxes have only {len(processes) - 1} processes")
        load = usage.load(processes, watch_seconds)
        memory = sum(map(usage.proportional, processes))

    name = f"{total:,} idle sandboxes"
    target = under(0.25 * MB, megabytes)
    yield Row(f"{name}: PSS of each", memory / total, target=target, unit=megabytes)
    yield Row(f"{name}: kernel slab for each", slab / total, unit=megabytes)
    yield Row(f"{name}: CPU", load, target=under(0.02, share_of_a_core), unit=share_of_a_core)
    early, late = median(launches[9 - WINDOW : 10 + WINDOW]), median(launches[-2 * WINDOW - 1 :])
    yield Row(f"the {total:,}th launch", late, ("the tenth", early), at_most(1.3))


def _churn(lab: Lab) -> Iterator[Row]:
    total = lab.size(10_000, quick=200)
    with _server(lab) as client:
        # The first cycles make what a server makes once, and page its code in.
        before = _holdings_after(lab, client, 100)
        after = _holdings_after(lab, client, total)
    for what, amount in after.items():
        limit, unit = (MEMORY_ALLOWANCE, megabytes) if what == "memory" else (1, count)
        name = f"after {total:,} launches and terminations: {what}"
        yield Row(name, amount, ("before", before[what]), at_most(limit), unit)


def _holdings_after(lab: Lab, client: mcp.Client, cycles: int) -> dict[str, int]:
    for _ in range(cycles // BATCH):
        launched = client.call_at_once("launch_sandbox", [{}] * BATCH)
        sandboxes = [{"sandbox_id": result["sandbox_id"]} for result in launched]
        _run_true(client, sandboxes)
        client.call_at_once("terminate_sandbox", sandboxes)
    time.sleep(SETTLE_SECONDS)
    return {
        "memory": usage.resident(client.pid),
        "descriptors": usage.descriptors(client.pid),
        "mounts": usage.mounts(client.pid),
        "scratch directories": len(list((lab.xdg("CACHE") / "tideyard/scratch").rglob("*"))),
        "processes": len(usage.family(client.pid)),
    }


@contextmanager
def _server(lab: Lab, *flags: str) -> Iterator[mcp.Client]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(USUAL_DESCRIPTORS, hard), hard))
        yield stack.enter_context(mcp.connect(mcp.server_command(lab, *flags)))


def _start(client: mcp.Client) -> Started:
    start = time.perf_counter()
    sandbox = client.call("launch_sandbox")["sandbox_id"]
    launched = time.perf_counter()
    _run_true(client, [{"sandbox_id": sandbox}])
    return Started(sandbox, launched - start, time.perf_counter() - start)


def _run_true(client: mcp.Client, sandboxes: list[mcp.Json]) -> None:
    calls = [{**sandbox, "command": ["true"]} for sandbox in sandboxes]
    for result in client.call_at_once("execute_command", calls):
        expect("the result of true", (result["returncode"], result["stderr"]), (0, ""))


def time_first_result(client: mcp.Client) -> float:
    started = _start(client)
    client.call("terminate_sandbox", sandbox_id=started.sandbox)
    return started.first_result_seconds
