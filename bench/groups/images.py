"""Native sandboxes on an image, beside the engines' containers of the same image."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from bench import mcp, usage
from bench.failure import expect
from bench.groups import containers
from bench.groups.containers import Engine
from bench.groups.fleet import SETTLE_SECONDS
from bench.lab import Lab
from bench.peers import BUBBLEWRAP
from bench.process import Command
from bench.rows import MB, Row, at_most, megabytes, under
from bench.sampling import medians

# The registry of scripts/engine, which only its own network has.
IMAGE = "127.0.0.1:5000/debian:12"
ON_IMAGE = ("--image", IMAGE)
CHANGE = "head -c 100000000 /dev/urandom > /root/changes"


def measure(lab: Lab) -> Iterator[Row]:
    if reason := containers.obstacle("docker") or containers.obstacle("podman"):
        yield Row("sandboxes on an image", skipped=reason)
        return
    with _engine(lab, "podman") as podman:
        yield _cold_start(podman)
        _beside_registry(podman, lab.command(lab.binary, "pull", IMAGE)).output()
        yield _start(podman)
    with _engine(lab, "docker") as docker:
        yield _start(docker)
        yield _snapshot(docker)
    name, run = "`run --image -- true`", lab.sandboxed("true", flags=ON_IMAGE)
    rounds = lab.size(300, quick=30)
    yield BUBBLEWRAP.compare(lab, name, run.time, rounds, at_most(2))
    run = lab.sandboxed("true", flags=(*ON_IMAGE, "--allow-root"))
    yield BUBBLEWRAP.compare(lab, f"{name}, with `--allow-root`", run.time, rounds)
    yield from _idle(lab)
    yield from _idle(lab, "--allow-root")


@contextmanager
def _engine(lab: Lab, name: str) -> Iterator[Engine]:
    """It has the image under the registry's name alone, and so has the registry."""
    with containers.start(lab, name, f"images-{name}") as engine:
        engine.client("tag", containers.IMAGE, IMAGE).output()
        engine.client("rmi", containers.IMAGE).output()
        if name == "podman":
            engine.client("push", "--quiet", IMAGE).output()
        yield engine


def _beside_registry(engine: Engine, command: Command) -> Command:
    entered = engine.lab.command(engine.directory / "enter", "env", "-C", os.getcwd())
    return Command([*entered.argv, *command.argv], command.env)


def _cold_start(podman: Engine) -> Row:
    lab = podman.lab
    ours = _beside_registry(podman, lab.sandboxed("true", flags=ON_IMAGE))

    def cold() -> float:
        shutil.rmtree(lab.xdg("DATA") / "tideyard/images", ignore_errors=True)
        os.sync()
        return ours.time()

    def peer() -> float:
        podman.client("rmi", "--force", IMAGE).output()
        os.sync()
        start = time.perf_counter()
        podman.client("pull", "--quiet", IMAGE).output()
        podman.run(IMAGE, "true").output()
        return time.perf_counter() - start

    times = medians(lab.size(5, quick=1), cold, peer)
    return Row("a cold pull and start", times[0], ("`podman pull` and `run`", times[1]), at_most(1))


def _start(engine: Engine) -> Row:
    ours = engine.lab.sandboxed("true", flags=ON_IMAGE).time
    theirs = engine.settled(engine.run(IMAGE, "true").time)
    times = medians(engine.lab.size(20, quick=3), ours, theirs)
    target = at_most(0.05) if engine.name == "docker" else None
    return Row("`run --image -- true`", times[0], (f"`{engine.name} run`", times[1]), target)


def _snapshot(docker: Engine) -> Row:
    lab = docker.lab
    container = docker.run("--detach", IMAGE, "sleep", "infinity").output().strip()
    docker.client("exec", container, "sh", "-c", CHANGE).output()

    def commit() -> float:
        start = time.perf_counter()
        image = docker.client("commit", container).output().strip()
        seconds = time.perf_counter() - start
        # Or the next would find its layer there already.
        docker.client("rmi", image).output()
        return seconds

    with mcp.connect(mcp.server_command(lab, *ON_IMAGE, "--allow-root")) as client:
        sandbox = client.call("launch_sandbox")["sandbox_id"]
        change = ["sudo", "sh", "-c", CHANGE]
        result = client.call("execute_command", sandbox_id=sandbox, command=change)
        expect("the result of the change", result["returncode"], 0)
        ours = lab.command(lab.binary, "snapshot", sandbox, "bench").time
        times = medians(lab.size(5, quick=1), ours, commit)
    docker.client("kill", container).output()
    name = "a snapshot of 100 MB of changes"
    return Row(name, times[0], ("`docker commit`", times[1]), at_most(1))


def _idle(lab: Lab, *flags: str) -> Iterator[Row]:
    total = lab.size(200, quick=30)
    server = mcp.server_command(lab, *ON_IMAGE, "--max-sandboxes", str(total), *flags)
    with mcp.connect(server) as client:
        client.run_true()
        time.sleep(SETTLE_SECONDS)
        holdings = partial(_holdings, lab, client)
        before = holdings()
        for _ in range(total):
            sandbox = client.call("launch_sandbox")["sandbox_id"]
            client.call("execute_command", sandbox_id=sandbox, command=["true"])
        time.sleep(SETTLE_SECONDS)
        memory, disk = ((now - then) / total for now, then in zip(holdings(), before, strict=True))
    name = "an idle sandbox on an image" + "".join(f", with `{flag}`" for flag in flags)
    targets = (None, None) if flags else (under(0.5 * MB, megabytes), under(0.1 * MB, megabytes))
    yield Row(f"{name}: PSS and files in memory", memory, target=targets[0], unit=megabytes)
    yield Row(f"{name}: disk", disk, target=targets[1], unit=megabytes)


def _holdings(lab: Lab, client: mcp.Client) -> tuple[int, int]:
    """Bytes of memory, and of disk."""
    processes = usage.family(client.pid)
    memory = sum(map(usage.proportional, processes)) + sum(map(_in_memory, processes[1:]))
    scratch = (lab.xdg("CACHE") / "tideyard/scratch").rglob("*")
    return memory, sum(path.lstat().st_blocks * 512 for path in scratch)


def _in_memory(guest: int) -> int:
    """What Tideyard has put into a sandbox's file systems in memory."""
    places = (f"/proc/{guest}/root/{path}" for path in (".tideyard", ".tideyard/bin"))
    return sum(shutil.disk_usage(path).used for path in places if os.path.exists(path))
