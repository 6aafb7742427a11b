"""One server with many callers: a burst of launches, and a command beside busy sandboxes."""

import json
import multiprocessing
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from statistics import quantiles
from typing import Any, TypeVar

from bench.failure import Failure, expect
from bench.groups import containers
from bench.groups.containers import IMAGE, Engine
from bench.groups.fleet import SETTLE_SECONDS
from bench.lab import Lab
from bench.rows import Row, at_most, bytes_a_second
from bench.sampling import medians
from bench.serve_client import PATIENCE, Client, Sandbox, serving

T = TypeVar("T")
UPLOAD_BYTES = 16 << 20
# Is given a client, its sandbox, and what to call with each amount that it has moved.
Load = Callable[[Client, Sandbox, Callable[[int], None]], None]


def measure(lab: Lab) -> Iterator[Row]:
    yield from _neighbours(lab)
    yield _burst(lab)


def _neighbours(lab: Lab) -> Iterator[Row]:
    rounds = lab.size(1000, quick=100)
    with serving(lab) as port, closing(Client(port)) as client:
        sandbox = client.create()

        def slowest() -> float:
            times = []
            for _ in range(rounds):
                start = time.perf_counter()
                client.run_true(sandbox)
                times.append(time.perf_counter() - start)
            return quantiles(times, n=100, method="inclusive")[-1]

        client.run_true(sandbox)
        quiet = slowest()
        with _busy(port, _flood) as flooded, _busy(port, _upload) as uploaded:
            before, start = (flooded(), uploaded()), time.perf_counter()
            busy = slowest()
            seconds = time.perf_counter() - start
            rates = [(flooded() - before[0]) / seconds, (uploaded() - before[1]) / seconds]
        # Or the next server would take it over.
        client.kill(sandbox)
    name = "a command while one sandbox floods and another uploads: 99th percentile"
    yield Row(name, busy, ("quiet", quiet), at_most(3))
    yield Row("the flood meanwhile, as it is sent", rates[0], unit=bytes_a_second)
    yield Row("the upload meanwhile", rates[1], unit=bytes_a_second)


def _flood(client: Client, sandbox: Sandbox, count: Callable[[int], None]) -> None:
    output, buffer = client.start(sandbox, "yes"), bytearray(1 << 20)
    while length := output.readinto(buffer):
        count(length)


def _upload(client: Client, sandbox: Sandbox, count: Callable[[int], None]) -> None:
    contents = bytes(UPLOAD_BYTES)
    while True:
        client.upload(sandbox, contents)
        count(len(contents))


@contextmanager
def _busy(port: int, load: Load) -> Iterator[Callable[[], int]]:
    """Yields what tells the bytes so far. A thread would keep the timed client waiting."""
    context = multiprocessing.get_context("fork")
    moved = context.RawValue("q")

    def count(length: int) -> None:
        moved.value += length

    with closing(Client(port)) as client, ExitStack() as stack:
        sandbox = client.create()
        stack.callback(client.kill, sandbox)
        process = context.Process(target=load, args=(Client(port), sandbox, count))
        process.start()
        stack.callback(process.join)
        stack.callback(process.kill)
        while process.is_alive() and not moved.value:
            time.sleep(0.01)
        yield lambda: int(moved.value)
        if not process.is_alive():
            raise Failure("a busy sandbox's client has stopped")


def _burst(lab: Lab) -> Row:
    total = lab.size(100, quick=5)
    name = f"{total} sandboxes from an image at once, until each has run a command"
    if reason := containers.obstacle("docker"):
        return Row(name, skipped=reason)
    with containers.start(lab, "docker", "crowd-docker") as docker:
        archive = docker.directory / "image.tar"
        docker.client("save", "--output", str(archive), IMAGE).output()
        lab.command(lab.binary, "pull", f"docker-archive:{archive}").output()
        with serving(lab, "--image", IMAGE, "--max-sandboxes", str(total)) as port:
            samplers = partial(_our_burst, port, total), partial(_dockers_burst, docker, total)
            ours, theirs = medians(lab.size(3, quick=1), *samplers)
    return Row(name, ours, ("Docker's API", theirs), at_most(0.05))


def _at_once(total: int, job: Callable[[], T], undo: Callable[[T], object]) -> float:
    """Only the jobs are timed."""
    with ThreadPoolExecutor(total) as pool:
        start = time.perf_counter()
        made = [it.result() for it in [pool.submit(job) for _ in range(total)]]
        seconds = time.perf_counter() - start
        list(pool.map(undo, made))
    time.sleep(SETTLE_SECONDS)
    return seconds


def _our_burst(port: int, total: int) -> float:
    def launch() -> Sandbox:
        with closing(Client(port)) as client:
            sandbox = client.create()
            client.run_true(sandbox)
            return sandbox

    def kill(sandbox: Sandbox) -> None:
        with closing(Client(port)) as client:
            client.kill(sandbox)

    return _at_once(total, launch, kill)


def _dockers_burst(docker: Engine, total: int) -> float:
    """The least for Docker to do: no network, and the command as the container's own."""
    call = partial(_call_engine, docker)

    def launch() -> str:
        wanted = {"Image": IMAGE, "Cmd": ["true"], "HostConfig": {"NetworkMode": "none"}}
        container = f"/containers/{call('POST', '/containers/create', wanted)['Id']}"
        call("POST", f"{container}/start")
        expect("the exit code of true", call("POST", f"{container}/wait")["StatusCode"], 0)
        return container

    return _at_once(total, launch, partial(call, "DELETE"))


def _call_engine(docker: Engine, method: str, path: str, body: object = None) -> Any:
    with closing(HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(str(docker.directory / "run/engine.sock"))
        connection.sock.settimeout(5 * PATIENCE)
        text = None if body is None else json.dumps(body)
        connection.request(method, path, text, {"Content-Type": "application/json"})
        response = connection.getresponse()
        answer = response.read()
    if response.status >= 300:
        raise Failure(f"Docker answered {method} {path} with {answer[:300]!r}")
    return json.loads(answer or b"null")
