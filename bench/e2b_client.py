"""`TIDEYARD` starts `serve` and a server that does nothing, and times E2B's SDK against them.

It answers each line of JSON on stdin with a line of figures.
"""

import asyncio
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from e2b import AsyncSandbox, Sandbox, Template

KEY = "e2b_" + os.urandom(20).hex()


@contextmanager
def server(*argv: str | Path) -> Iterator[str]:
    """Yields the URL that it says it listens at."""
    env = os.environ | {"TIDEYARD_TOKEN": KEY}
    with subprocess.Popen(argv, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(it for it in process.stderr or () if "listening on" in it).split()[-1]
        finally:
            process.terminate()


def life() -> float:
    start = time.perf_counter()
    sandbox = Sandbox.create()
    result = sandbox.commands.run("true")
    was_killed = sandbox.kill()
    seconds = time.perf_counter() - start
    if result.stderr or not was_killed:
        raise SystemExit(f"the sandbox failed: {result.stderr}")
    return seconds


def first_command(template: str) -> float:
    began = time.perf_counter()
    with Sandbox.create(template) as sandbox:
        sandbox.commands.run("true")
        return time.perf_counter() - began


def fork(template: str) -> float:
    """Of 10 MB, in 100 files."""
    with Sandbox.create(template) as source:
        source.commands.run("head -c 10000000 /dev/urandom | split -b 100000")
        began = time.perf_counter()
        (copy,) = source.fork()
        seconds = time.perf_counter() - began
    if isinstance(copy, Exception):
        raise copy
    with copy:
        copy.commands.run("test $(cat x* | wc -c) = 10000000")
    return seconds


def build(name: str, image: str) -> float:
    """It copies from the working directory."""
    began = time.perf_counter()
    template = (
        Template(file_context_path=Path.cwd())
        .from_image(image)
        .set_envs({"MODE": "bench"})
        .set_workdir("/app")
        .copy("README", ".")
        .run_cmd("python3 -m venv --without-pip environment")
    )
    Template.build(template, name)
    return time.perf_counter() - began


async def crowd(at_once: int, tasks: int) -> tuple[float, int]:
    """Each task makes a sandbox, writes a file, runs a command on it and reads the result."""
    slots = asyncio.Semaphore(at_once)

    async def task(number: int) -> bool:
        async with slots:
            sandbox = await AsyncSandbox.create(retries=0)
            await sandbox.files.write("in", str(number))
            await sandbox.commands.run("echo $(($(cat in) * 2)) > out")
            result = await sandbox.files.read("out")
            return await sandbox.kill() and result == f"{number * 2}\n"

    start = time.perf_counter()
    outcomes = await asyncio.gather(*map(task, range(tasks)), return_exceptions=True)
    return time.perf_counter() - start, sum(it is not True for it in outcomes)


def point_at(url: str) -> None:
    domain = f"localhost:{url.rpartition(':')[2]}"
    os.environ.update(E2B_API_URL=url, E2B_SANDBOX_URL=url, E2B_DOMAIN=domain, E2B_API_KEY=KEY)


def main() -> None:
    jobs: dict[str, Callable[..., float]] = {"start": first_command, "fork": fork, "build": build}
    with (
        server(sys.argv[1], "serve", "--listen", "0") as ours,
        server(sys.executable, Path(__file__).with_name("e2b_mock.py")) as idle,
    ):
        for line in sys.stdin:
            job, *arguments = json.loads(line)
            point_at(idle if arguments == ["idle"] else ours)
            if job == "crowd":
                print(*asyncio.run(crowd(*arguments)), flush=True)
            else:
                print(life() if job == "life" else jobs[job](*arguments), flush=True)


if __name__ == "__main__":
    main()
