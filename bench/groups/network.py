"""What the gateway costs, against the same client talking to the mock directly."""

import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from bench import traffic_client, traffic_mock
from bench.groups import containers
from bench.lab import Lab
from bench.process import Process
from bench.rows import (
    GIB,
    Row,
    adds_at_most,
    at_least,
    at_most,
    bytes_a_second,
    count,
    exactly,
    seconds,
)
from bench.sampling import medians

AT_ONCE = 500


def measure(lab: Lab) -> Iterator[Row]:
    with traffic_mock.serving() as port:
        allow = ("--allow-host", f"localhost:{port}")
        yield from _through_gateway(lab, port, allow)
        # The fallback for kernels that cannot redirect connections.
        for row in _through_gateway(lab, port, (*allow, "--network-mode", "proxy")):
            yield replace(row, measure=f"{row.measure}, proxy mode")
        yield from _in_container(lab, port, allow)


def _through_gateway(lab: Lab, port: int, flags: tuple[str, ...]) -> Iterator[Row]:
    online, offline = lab.sandboxed("true", flags=flags), lab.sandboxed("true")
    ours, plain = medians(lab.size(200, quick=20), online.time, offline.time)
    yield Row("`run --allow-host … -- true`", ours, ("plain `run`", plain), at_most(2))

    script = shutil.copy(traffic_client.__file__, lab.workspace)
    client = (os.path.realpath(sys.executable), "-I", "-S", script, str(port))
    if not sys.base_prefix.startswith("/usr"):
        flags += ("--readable-root", sys.base_prefix)
    with (
        Process(lab.sandboxed(*client, flags=flags)) as inside,
        Process(lab.command(*client)) as outside,
    ):
        yield from _traffic(lab, inside, outside)


def _in_container(lab: Lab, port: int, allow: tuple[str, ...]) -> Iterator[Row]:
    """The client inside is the image's Python."""
    suffix = ", proxy mode on docker"
    if reason := containers.obstacle("docker"):
        yield Row(f"traffic{suffix}", skipped=reason)
        return
    client = ("-I", "-S", os.path.basename(traffic_client.__file__), str(port))
    in_container = lab.sandboxed("python3", *client, flags=(*allow, "--backend", "docker"))
    with (
        containers.start(lab, "docker", "network-docker") as docker,
        Process(docker.direct(in_container)) as inside,
        Process(lab.command(sys.executable, *client)) as outside,
    ):
        for row in _traffic(lab, inside, outside):
            yield replace(row, measure=row.measure + suffix)


def _traffic(lab: Lab, inside: Process, outside: Process) -> Iterator[Row]:
    def both(rounds: int, action: str, amount: int) -> list[float]:
        return medians(rounds, *(partial(_ask, it, action, amount) for it in (inside, outside)))

    size = lab.size(GIB // 2, quick=GIB // 8)
    for action in ("download", "upload"):
        ours, direct = (size / time for time in both(lab.size(15, quick=3), action, size))
        yield Row(f"bulk {action}", ours, ("direct", direct), at_least(0.5), bytes_a_second)

    ours, direct = both(lab.size(1000, quick=100), "echo", 1)
    yield Row("connect and echo a byte", ours, ("direct", direct), adds_at_most(1e-3, seconds))

    at_once = _ask(inside, "gather", AT_ONCE)
    yield Row("connections open at once", at_once, target=exactly(AT_ONCE), unit=count)


def _ask(client: Process, action: str, amount: int) -> float:
    client.send_line(f"{action} {amount}")
    return float(client.read_line())
