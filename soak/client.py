"""One MCP session over HTTP, which can also give up on its calls."""

import http.client
import itertools
import json
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing

from bench.failure import Failure, expect
from bench.mcp import HELLO, Json

# A reply that takes longer than this is lost.
PATIENCE = 120


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise Failure(f"waited {PATIENCE} s for {what}")
        time.sleep(0.05)


class Tally:
    """Counts for all clients."""

    def __init__(self) -> None:
        self.counts = Counter[str]()
        self.total = 0
        self._lock = threading.Lock()

    def add(self, name: str) -> None:
        with self._lock:
            self.counts[name] += 1
            self.total += 1


class Refused(Failure):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.code = text.partition(":")[0]


class Pending:
    """A request that has been sent."""

    def __init__(self, number: int, connection: http.client.HTTPConnection) -> None:
        self.number = number
        self.connection = connection
        self.session: str | None = None

    def result(self) -> Json:
        with closing(self.connection):
            response = self.connection.getresponse()
            self.session = response.getheader("Mcp-Session-Id")
            lines = response.read().splitlines()
        bodies = (line.removeprefix(b"data:").strip() for line in lines)
        messages = [json.loads(body) for body in bodies if body.startswith(b"{")]
        replies = [message for message in messages if "method" not in message]
        expect("the ids of a request's replies", [it.get("id") for it in replies], [self.number])
        if "error" in replies[0]:
            raise Failure(f"a request failed: {replies[0]['error']}")
        result: Json = replies[0]["result"]
        return result

    def data(self) -> Json:
        result = self.result()
        if result.get("isError"):
            raise Refused(result["content"][0]["text"])
        data: Json = result["structuredContent"]
        return data


class Client:
    def __init__(self, port: int, token: str, calls: Tally) -> None:
        self._calls = calls
        self._port = port
        self._numbers = itertools.count(1)
        self._headers = {
            "Accept": "application/json, text/event-stream",
            "Authorization": f"Bearer {token}",
            "Content-Type": "application/json",
        }
        greeting = self.request("initialize", HELLO)
        self._headers["MCP-Protocol-Version"] = greeting.result()["protocolVersion"]
        self._headers["Mcp-Session-Id"] = greeting.session or ""
        self._notify("notifications/initialized", {})

    def request(self, method: str, params: Json) -> Pending:
        number = next(self._numbers)
        return Pending(
            number, self._send("POST", {"id": number, "method": method, "params": params})
        )

    def begin(self, tool: str, **arguments: object) -> Pending:
        self._calls.add(tool)
        return self.request("tools/call", {"name": tool, "arguments": arguments})

    def call(self, tool: str, **arguments: object) -> Json:
        return self.begin(tool, **arguments).data()

    def cancel(self, pending: Pending) -> None:
        self._notify("notifications/cancelled", {"requestId": pending.number})
        pending.connection.close()

    def close(self) -> None:
        with closing(self._send("DELETE", None)) as connection:
            expect("the status of a session's end", connection.getresponse().status // 100, 2)

    def _notify(self, method: str, params: Json) -> None:
        with closing(self._send("POST", {"method": method, "params": params})) as connection:
            expect(f"the status of {method}", connection.getresponse().status, 202)

    def _send(self, verb: str, message: Json | None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=PATIENCE)
        body = json.dumps({"jsonrpc": "2.0", **message}) if message else None
        connection.request(verb, "/mcp", body, self._headers)
        return connection
