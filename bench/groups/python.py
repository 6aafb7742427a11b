"""`run_code` beside ipykernel, and `--preload` beside a plain Python. Each pair has one Python."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from bench import kernel_client, mcp, usage
from bench.failure import expect
from bench.lab import Lab
from bench.peers import FETCHED
from bench.process import Command, Process
from bench.rows import MB, Row, at_most, megabytes, seconds, under
from bench.sampling import Sampler, medians

PROGRAMS = FETCHED / "ipykernel/bin"
MEASURES = (
    ("new sandbox's first `run_code` result", "ipykernel's start", 0.1, seconds),
    ("warm cell, round trip", "ipykernel", 0.15, seconds),
    ("idle context, resident", "ipykernel", 0.35, megabytes),
)
PANDAS = FETCHED / "pandas/bin"
IMPORTS = "import pandas, matplotlib.pyplot"


class Ipykernel:
    def __init__(self, driver: Process) -> None:
        self._driver = driver
        self._pid = 0

    def time(self, step: str) -> float:
        self._driver.send_line(step)
        elapsed, pid = self._driver.read_line().split()
        self._pid = int(pid)
        return float(elapsed)

    def resident(self) -> float:
        return usage.resident(self._pid)


def measure(lab: Lab) -> Iterator[Row]:
    yield from _cells(lab)
    yield from _preloaded(lab)


def _cells(lab: Lab) -> Iterator[Row]:
    server = mcp.server_command(lab)
    # ipykernel writes its history and connection files in the home.
    env = {
        **server.env,
        "PATH": f"{PROGRAMS}:{server.env['PATH']}",
        "HOME": str(lab.directory / "home"),
    }
    with ExitStack() as stack:
        client = stack.enter_context(mcp.connect(Command(server.argv, env)))
        ours = (partial(_first_result, client), partial(_cell, client), partial(_resident, client))
        rounds = (lab.size(15, quick=3), lab.size(1000, quick=100), 1)
        if not (PROGRAMS / "python").exists():
            for (name, _, ratio, unit), sampler, count in zip(MEASURES, ours, rounds, strict=True):
                (alone,) = medians(count, sampler)
                yield Row(name, alone, target=at_most(ratio), unit=unit, skipped="no ipykernel")
            return
        prefix = client.call("run_code", code="import sys; sys.prefix")["result"]
        expect("the sandbox's Python", prefix, repr(str(PROGRAMS.parent.resolve())))
        driver = Command([str(PROGRAMS / "python"), "-P", kernel_client.__file__], env)
        peer = Ipykernel(stack.enter_context(Process(driver)))
        theirs: tuple[Sampler, ...] = (
            partial(peer.time, "start"),
            partial(peer.time, "cell"),
            peer.resident,
        )
        for (name, other, ratio, unit), count, one, another in zip(
            MEASURES, rounds, ours, theirs, strict=True
        ):
            our, their = medians(count, one, another)
            yield Row(name, our, (other, their), at_most(ratio), unit)


def _preloaded(lab: Lab) -> Iterator[Row]:
    name = f"new sandbox's first result of `{IMPORTS}`"
    if not (PANDAS / "f2py").exists():
        yield Row(name, target=at_most(0.05), skipped="no pandas")
        return
    server = mcp.server_command(lab, "--preload=pandas", "--preload=matplotlib.pyplot")
    env = {**server.env, "PATH": f"{PANDAS}:{server.env['PATH']}"}
    plain = Command([str(PANDAS / "python"), "-c", IMPORTS], env)
    with mcp.connect(Command(server.argv, env)) as client:

        def when_quiet(sampler: Sampler) -> float:
            _await_quiet(client)
            return sampler()

        ready = partial(_first_result, client, f"{IMPORTS}; 42")
        # No sandbox can be kept ready for a caller's own variables.
        samplers = (ready, partial(ready, env={"CALLER": "own"}), plain.time)
        ready()
        first, cold, their = medians(
            lab.size(9, quick=2), *(partial(when_quiet, it) for it in samplers)
        )
        yield Row(f"{name}, with one kept ready", first, ("plain Python", their), at_most(0.05))
        yield Row(f"{name}, with none ready", cold, ("plain Python", their))

        for _ in range(lab.size(100, quick=3)):
            _cell(client, f"{IMPORTS}; 42", sandbox_id=client.call("launch_sandbox")["sandbox_id"])
        _await_quiet(client)
        sizes = [usage.proportional(pid) for pid in _interpreters(client)]
        name = f"idle context with those imports, PSS among {len(sizes)}"
        yield Row(name, sum(sizes) / len(sizes), target=under(10 * MB, megabytes), unit=megabytes)


def _await_quiet(client: mcp.Client) -> None:
    """The server begins a sandbox within a second of a launch, and its imports follow."""
    time.sleep(1.1)
    while True:
        with suppress(OSError):  # A process has ended meanwhile.
            if usage.load(usage.family(client.pid), 0.3) < 0.05:
                return


def _cell(client: mcp.Client, code: str = kernel_client.CELL, **arguments: object) -> float:
    start = time.perf_counter()
    result = client.call("run_code", code=code, **arguments)
    elapsed = time.perf_counter() - start
    expect("the cell's result", result["result"], "42")
    return elapsed


def _first_result(client: mcp.Client, code: str = kernel_client.CELL, **launch: object) -> float:
    start = time.perf_counter()
    sandbox = client.call("launch_sandbox", **launch)["sandbox_id"]
    _cell(client, code, sandbox_id=sandbox)
    elapsed = time.perf_counter() - start
    client.call("terminate_sandbox", sandbox_id=sandbox)
    return elapsed


def _resident(client: mcp.Client) -> float:
    """The default context's interpreter, and the process that the guest keeps for it."""
    (python,) = _interpreters(client)
    reaper = int(_read(python, "stat").rpartition(b")")[2].split()[1])
    return usage.resident(python) + usage.resident(reaper)


def _interpreters(client: mcp.Client) -> list[int]:
    return [pid for pid in usage.family(client.pid) if b"<tideyard>" in _read(pid, "cmdline")]


def _read(pid: int, name: str) -> bytes:
    return Path(usage.PROC, str(pid), name).read_bytes()
