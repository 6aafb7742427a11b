"""Runs the clients in rounds, and looks at the server each time that it has come to rest."""

import argparse
import os
import random
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench import usage
from bench.failure import Failure, expect
from soak.client import PATIENCE, Client
from soak.scenes import Actor, wait_until

ROUNDS = 10
# The server keeps a bounded history of output and of ended sandboxes, which the first half fills.
MEMORY_GROWTH = 1.15
MEMORY_NOISE = 8 << 20
SETTLING_SECONDS = 15
# The server gives free memory back a moment after its last sandbox has ended.
RELEASE_SECONDS = 3


@dataclass(frozen=True)
class Server:
    pid: int
    port: int
    token: str
    top: Path

    def connect(self) -> Client:
        return Client(self.port, self.token)

    def holdings(self) -> dict[str, int]:
        """What must be the same whenever no client is at work."""
        return {
            "descriptors": usage.descriptors(self.pid),
            "processes": len(usage.family(self.pid)),
            "directories": len(list(self.top.glob(".cache/tideyard/scratch/*/*"))),
        }


@contextmanager
def serve(flags: list[str]) -> Iterator[Server]:
    with tempfile.TemporaryDirectory(prefix="soak-", dir="/var/tmp") as name:
        top, token = Path(name), secrets.token_hex(16)
        log = top / "log"
        (top / "project").mkdir()
        argv = [os.environ["TIDEYARD_BIN"], "mcp", "--workspace", f"{top}/project", "--listen=0"]
        env = {"HOME": name, "PATH": "/usr/local/bin:/usr/bin:/bin", "TIDEYARD_TOKEN": token}
        with log.open("wb") as errors:
            process = subprocess.Popen([*argv, *flags], env=env, stderr=errors)
        try:
            wait_until(lambda: "listening" in log.read_text() or process.poll(), "the server")
            if not (address := re.search(r"listening on http://\S+:(\d+)", log.read_text())):
                raise Failure(f"the server did not start: {log.read_text()}")
            yield Server(process.pid, int(address[1]), token, top)
            process.terminate()
            expect("the server's exit code", process.wait(PATIENCE), 0)
        finally:
            process.kill()
            process.wait()
            if "panicked" in log.read_text():
                raise Failure(log.read_text())


def play(server: Server, seed: str, until: float) -> Counter[str]:
    actor = Actor(server.connect(), random.Random(seed))
    while time.monotonic() < until:
        actor.act()
    actor.leave()
    return actor.client.calls


def come_to_rest(server: Server, idle: dict[str, int]) -> dict[str, int]:
    """A call that its client has hung up on may still be running for a moment."""
    deadline = time.monotonic() + SETTLING_SECONDS
    while (held := server.holdings()) != idle and time.monotonic() < deadline:
        time.sleep(0.1)
    return held


def soak(server: Server, seconds: float, clients: int, seed: int) -> None:
    first = server.connect()
    tools = {tool["name"] for tool in first.request("tools/list", {}).result()["tools"]}
    first.call("run_command", command="true")
    first.close()
    time.sleep(1)
    idle, calls, memory = server.holdings(), Counter[str](), list[int]()
    for number in range(1, ROUNDS + 1):
        until = time.monotonic() + seconds / ROUNDS
        with ThreadPoolExecutor(clients) as pool:
            plays = [
                pool.submit(play, server, f"{seed}/{number}/{it}", until) for it in range(clients)
            ]
        calls = sum((it.result() for it in plays), calls)
        held = come_to_rest(server, idle)
        time.sleep(RELEASE_SECONDS)
        memory.append(usage.resident(server.pid))
        counts = ", ".join(f"{count} {name}" for name, count in held.items())
        print(
            f"round {number}: {calls.total()} calls, {memory[-1] / 2**20:.1f} MiB, {counts}",
            flush=True,
        )
        expect("what the server holds at rest", held, idle)
    expect("the tools that were never called", sorted(tools - calls.keys()), [])
    early, late = max(memory[: ROUNDS // 2]), min(memory[-2:])
    if late > early * MEMORY_GROWTH + MEMORY_NOISE:
        raise Failure(f"the server's memory grew from {early >> 20} to {late >> 20} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seed", type=int, default=secrets.randbits(32))
    parser.add_argument("flags", nargs="*", help="for `tideyard mcp`, after --")
    options = parser.parse_args()
    print(f"{options.clients} clients for {options.seconds:g} s, with --seed {options.seed}")
    try:
        with serve(options.flags) as server:
            soak(server, options.seconds, options.clients, options.seed)
    except Failure as failure:
        sys.exit(f"soak: {failure}")
    print("No reply was wrong or lost, nothing was left over, and memory stayed within bounds.")


main()
