"""A raw client of `tideyard serve`. E2B's SDK would take more time than the server does."""

import json
import os
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse
from typing import Any

from bench.failure import Failure, expect
from bench.lab import Lab
from bench.process import Command, Process

KEY = "e2b_" + os.urandom(20).hex()
PATIENCE = 120
FRAME_HEAD = 5


@dataclass(frozen=True)
class Sandbox:
    id: str
    token: str

    @property
    def headers(self) -> dict[str, str]:
        return {"E2b-Sandbox-Id": self.id, "X-Access-Token": self.token}


class Client:
    """One connection."""

    def __init__(self, port: int) -> None:
        self._connection = HTTPConnection("127.0.0.1", port, timeout=PATIENCE)

    def close(self) -> None:
        self._connection.close()

    def send(self, method: str, path: str, body: bytes, headers: dict[str, str]) -> HTTPResponse:
        self._connection.request(method, path, body, headers)
        response = self._connection.getresponse()
        if response.status >= 300:
            raise Failure(f"{method} {path} got {response.status}: {response.read(300)!r}")
        return response

    def create(self) -> Sandbox:
        body = json.dumps({"templateID": "base", "timeout": 600}).encode()
        headers = {"X-API-Key": KEY, "Content-Type": "application/json"}
        made = json.load(self.send("POST", "/sandboxes", body, headers))
        return Sandbox(made["sandboxID"], made["envdAccessToken"])

    def kill(self, sandbox: Sandbox) -> None:
        self.send("DELETE", f"/sandboxes/{sandbox.id}", b"", {"X-API-Key": KEY}).read()

    def start(self, sandbox: Sandbox, program: str) -> HTTPResponse:
        message = json.dumps({"process": {"cmd": program}, "stdin": False}).encode()
        frame = len(message).to_bytes(FRAME_HEAD, "big") + message
        headers = sandbox.headers | {"Content-Type": "application/connect+json"}
        return self.send("POST", "/process.Process/Start", frame, headers)

    def run_true(self, sandbox: Sandbox) -> None:
        events = [it.get("event", it) for it in messages(self.start(sandbox, "true").read())]
        ends = [it["end"]["status"] for it in events if "end" in it]
        expect("the end of true", ends or events, ["exit status 0"])

    def upload(self, sandbox: Sandbox, contents: bytes) -> None:
        headers = sandbox.headers | {"Content-Type": "application/octet-stream"}
        self.send("POST", "/files?path=upload", contents, headers).read()


def messages(frames: bytes) -> Iterator[Any]:
    while frames:
        end = FRAME_HEAD + int.from_bytes(frames[1:FRAME_HEAD], "big")
        yield json.loads(frames[FRAME_HEAD:end])
        frames = frames[end:]


@contextmanager
def serving(lab: Lab, *flags: str) -> Iterator[int]:
    """Yields its port, once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = lab.command(lab.binary, "serve", "--listen", str(port), *flags)
    with Process(Command(command.argv, {**command.env, "TIDEYARD_TOKEN": KEY})) as server:
        deadline = time.monotonic() + PATIENCE
        while not _answers(port):
            if time.monotonic() > deadline:
                raise Failure("serve does not answer")
            time.sleep(0.02)
        yield port
        os.kill(server.pid, signal.SIGTERM)


def _answers(port: int) -> bool:
    with closing(Client(port)) as client:
        try:
            return bool(client.send("GET", "/healthz", b"", {}).read())
        except ConnectionError:
            return False
