"""A raw MCP client over pipes, with one call in flight at a time."""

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
        self._last_id = 0
        self._request("initialize", HELLO)
        self._send(method="notifications/initialized")

    def call(self, tool: str, **arguments: object) -> Json:
        result = self._request("tools/call", {"name": tool, "arguments": arguments})
        if result.get("isError"):
            raise Failure(f"{tool} failed: {result['content'][0]['text']}")
        content: Json = result["structuredContent"]
        return content

    def run_true(self) -> None:
        result = self.call("run_command", command="true")
        expect("the result of true", (result["exit_code"], result["output"]), (0, ""))

    def _request(self, method: str, params: Json) -> Json:
        self._last_id += 1
        self._send(id=self._last_id, method=method, params=params)
        while "method" in (message := json.loads(self._server.read_line())):
            pass
        if "error" in message:
            raise Failure(f"{method} failed: {message['error']['message']}")
        expect("the answer's id", message["id"], self._last_id)
        result: Json = message["result"]
        return result

    def _send(self, **message: object) -> None:
        self._server.send_line(json.dumps({"jsonrpc": "2.0", **message}))


def server_command(lab: Lab, *flags: str) -> Command:
    return lab.command(lab.binary, "mcp", "--workspace", lab.workspace, *flags)


@contextmanager
def connect(command: Command) -> Iterator[Client]:
    with Process(command) as server:
        yield Client(server)
