"""Sandboxes on Docker and Podman, beside each engine's own client."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench import mcp
from bench.failure import expect
from bench.groups import control
from bench.groups.commands import time_call
from bench.groups.fleet import time_first_result
from bench.lab import Lab
from bench.process import Command, Process
from bench.rows import Row, at_most
from bench.sampling import Sampler, medians

TOP = Path(__file__).resolve().parents[2]
IMAGE = "docker.io/library/python:3.13-slim"
SOCKET_VARIABLES = {"docker": "DOCKER_HOST", "podman": "CONTAINER_HOST"}
DAEMONS = {"docker": "dockerd", "podman": "podman"}


@dataclass(frozen=True)
class Engine:
    lab: Lab
    name: str
    directory: Path

    def direct(self, command: Command) -> Command:
        """The same command, with this engine as the only one that it can find."""
        env = {name: value for name, value in command.env.items() if name != "DOCKER_CONTEXT"}
        url = f"unix://{self.directory}/run/engine.sock"
        return Command(command.argv, env | {SOCKET_VARIABLES[self.name]: url})

    def client(self, *arguments: str) -> Command:
        return self.direct(self.lab.command(self.name, *arguments))

    def run(self, *arguments: str) -> Command:
        """Like ours, it has the workspace and no network. A bridge would only slow it."""
        workspace = f"--volume={self.lab.workspace}:/workspace"
        return self.client("run", "--rm", "--network=none", workspace, *arguments)

    def server(self) -> Command:
        return self.direct(mcp.server_command(self.lab, "--backend", self.name))

    def containers(self) -> int:
        return len(self.client("ps", "--all", "--quiet").output().split())

    def settled(self, sampler: Sampler) -> Sampler:
        """Waits for the container's removal, so that it does not slow the next sample."""

        def sample() -> float:
            before = self.containers()
            seconds = sampler()
            while self.containers() > before:
                time.sleep(0.02)
            return seconds

        return sample


def measure(lab: Lab) -> Iterator[Row]:
    for name in DAEMONS:
        if reason := obstacle(name):
            yield Row(f"sandboxes on {name}", skipped=reason)
            continue
        with start(lab, name, name) as engine:
            yield from _commands(engine)
            yield from _launches(engine)


def obstacle(name: str) -> str:
    if os.geteuid() != 0:
        return "only root can start an engine"
    for program in (name, DAEMONS[name]):
        if not shutil.which(program):
            return f"{program} is not installed"
    if not (TOP / "target/images/debian.tar").exists():
        return "scripts/image has not built the image"
    return ""


@contextmanager
def start(lab: Lab, name: str, directory_name: str) -> Iterator[Engine]:
    directory = lab.directory.with_name(directory_name)
    # `closing` hides a failure from the process, which is then left to clear up and not killed.
    with closing(ExitStack()) as stack:
        script = stack.enter_context(Process(lab.command(TOP / "scripts/engine", name, directory)))
        expect(f"the answer of {name}", script.read_line(), b"ready\n")
        yield Engine(lab, name, directory)


def _commands(engine: Engine) -> Iterator[Row]:
    lab = engine.lab
    container = engine.run("--detach", IMAGE, "sleep", "infinity").output().strip()
    rounds, peer = lab.size(50, quick=10), f"`{engine.name} exec`"
    with mcp.connect(engine.server()) as client:
        client.run_true()
        in_shell = engine.client("exec", container, "bash", "-c", "true").time
        calls = medians(rounds, partial(time_call, client), in_shell)
    with control.named_sandbox(lab) as enter:
        entries = medians(rounds, enter.time, engine.client("exec", container, "true").time)
    engine.client("kill", container).output()
    while engine.containers():
        time.sleep(0.02)
    name = f"`run_command` of `true` on {engine.name}, round trip"
    yield Row(name, calls[0], (peer, calls[1]), at_most(0.1))
    yield Row("`exec -- true` in a native sandbox", entries[0], (peer, entries[1]), at_most(0.15))


def _launches(engine: Engine) -> Iterator[Row]:
    run = engine.direct(engine.lab.sandboxed("true", flags=("--backend", engine.name)))
    with mcp.connect(engine.server()) as client:
        client.run_true()
        launch: Sampler = partial(time_first_result, client)
        samplers = (run.time, launch, engine.run(IMAGE, "true").time)
        *ours, theirs = medians(engine.lab.size(20, quick=4), *map(engine.settled, samplers))
    for name, seconds in zip(
        ("`run -- true`", "`launch_sandbox` and a first command"), ours, strict=True
    ):
        peer = (f"`{engine.name} run`", theirs)
        yield Row(f"{name} on {engine.name}", seconds, peer, at_most(1.2))
