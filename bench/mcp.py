"""A raw MCP client over pipes."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bench.failure import Failure, expect
from bench.lab import Lab
from bench.process import Command, Process

Json = dict[str, Any]
HELLO = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "tideyard-bench", "version": "1"},
}


class Client:
    def __init__(self, server: Process) -> None:
        self.pid = server.pid
        self._server = server
        self._ids = itertools.count(1)
        self._request("initialize", [HELLO])
        self._send(method="notifications/initialized")

    def call(self, tool: str, **arguments: object) -> Json:
        return self.call_at_once(tool, [arguments])[0]

    def call_at_once(self, tool: str, calls: list[Json]) -> list[Json]:
        """All are sent before any answer is read, so they must fit in the pipe."""
        results = self._request("tools/call", [{"name": tool, "arguments": it} for it in calls])
        for result in results:
            if result.get("isError"):
                raise Failure(f"{tool} failed: {result['content'][0]['text']}")
        return [result["structuredContent"] for result in results]

    def run_true(self) -> None:
        result = self.call("run_command", command="true")
        expect("the result of true", (result["exit_code"], result["output"]), (0, ""))

    def _request(self, method: str, requests: list[Json]) -> list[Json]:
        sent = {next(self._ids): params for params in requests}
        for number, params in sent.items():
            self._send(id=number, method=method, params=params)
        results: dict[int, Json] = {}
        while results.keys() != sent.keys():
            message = json.loads(self._server.read_line())
            if "error" in message:
                raise Failure(f"{method} failed: {message['error']['message']}")
            if "result" in message:
                results[message["id"]] = message["result"]
        return [results[number] for number in sent]

    def _send(self, **message: object) -> None:
        self._server.send_line(json.dumps({"jsonrpc": "2.0", **message}))


def server_command(lab: Lab, *flags: str) -> Command:
    return lab.command(lab.binary, "mcp", "--workspace", lab.workspace, *flags)


@contextmanager
def connect(command: Command) -> Iterator[Client]:
    with Process(command) as server:
        yield Client(server)
