"""From starting Tideyard to a first command's result."""

import os
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Literal

from bench import machine, mcp, toolchains
from bench.lab import Lab
from bench.peers import BUBBLEWRAP, SANDLOCK, SRT
from bench.process import Command
from bench.rows import Row, at_most
from bench.sampling import medians


def measure(lab: Lab) -> Iterator[Row]:
    yield from _as_current_user(lab)
    # Root's sandboxes take another path, with ID-mapped mounts.
    if os.geteuid() == 0:
        with lab.as_spare_user() as spare:
            yield from _as_current_user(spare)


def _as_current_user(lab: Lab) -> Iterator[Row]:
    rounds, user = lab.size(600, quick=30), machine.user()
    name, run = f"`run -- true`, as {user}", lab.sandboxed("true").time
    yield BUBBLEWRAP.compare(lab, name, run, rounds, at_most(1.25))
    plain = lab.sandboxed("true")
    plain = replace(plain, env={**plain.env, "PATH": os.defpath})
    yield BUBBLEWRAP.compare(lab, f"{name}, with no toolchain on `PATH`", plain.time, rounds)
    ten, none = medians(rounds, _in_new_home(lab, "ten").time, _in_new_home(lab, "none").time)
    yield Row(
        f"{name}, with ten toolchains and their caches", ten, ("with none", none), at_most(1.5)
    )
    yield SANDLOCK.compare(lab, name, run, rounds, at_most(1))
    yield SRT.compare(lab, name, run, lab.size(5, quick=2))
    if lab.baseline:
        ours, theirs = medians(rounds, run, lab.command(lab.baseline, "run", "--", "true").time)
        yield Row(name, ours, ("baseline", theirs))
    name = f"`mcp`, from its start to the first result, as {user}"
    first_result = partial(_time_first_result, mcp.server_command(lab))
    yield BUBBLEWRAP.compare(lab, name, first_result, rounds // 3, at_most(5))


def _in_new_home(lab: Lab, kind: Literal["ten", "none"]) -> Command:
    """None of the caller's variables comes along, since they would lead to other toolchains."""
    home = lab.directory / f"home-with-{kind}"
    home.mkdir()
    path = toolchains.install(home) if kind == "ten" else []
    env = {"HOME": str(home), "PATH": os.pathsep.join([*path, os.defpath])}
    return replace(lab.sandboxed("true"), env=env)


def _time_first_result(server: Command) -> float:
    start = time.perf_counter()
    with mcp.connect(server) as client:
        client.run_true()
        return time.perf_counter() - start
