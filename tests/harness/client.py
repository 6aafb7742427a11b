"""A raw MCP client, which can also send what a well-behaved client never would."""

import contextlib
import itertools
import json
import queue
import re
import socket
import subprocess
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property

from jsonschema import Draft202012Validator

from harness.observe import PATIENCE

HANDSHAKE_REVISIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
REVISIONS = (*HANDSHAKE_REVISIONS, "2026-07-28")
DEFAULT_REVISION = "2025-11-25"
CLIENT_INFO = {"name": "tideyard-tests", "version": "1"}
ERROR_CODES = {
    "already_exists",
    "ambiguous_match",
    "backend_unavailable",
    "input_blocked",
    "install_failed",
    "internal",
    "isolation_unavailable",
    "invalid_argument",
    "io_error",
    "limit_reached",
    "no_match",
    "not_found",
    "not_running",
    "not_text",
    "outside_workspace",
    "permission_denied",
    "sandbox_not_running",
    "still_preparing",
    "too_large",
    "unknown_process",
    "unknown_sandbox",
    "unsupported",
}
# A path that is hidden may look missing, so any of these is a refusal.


def text_of(result):
    return "\n".join(part["text"] for part in result["content"] if part["type"] == "text")


def warnings_of(data):
    return "\n".join(data.get("warnings", []))


@dataclass
class ToolError:
    code: str
    message: str


class Request:
    """A request whose answer may not have come yet."""

    def __init__(self, client, id):
        self.client = client
        self.id = id
        self.answer = Future()

    def response(self):
        return self.answer.result(2 * PATIENCE)

    def result(self):
        response = self.response()
        assert "result" in response, response
        return response["result"]

    def cancel(self):
        self.client.notify("notifications/cancelled", {"requestId": self.id})


class ToolCall:
    """A request to a tool. Reading its outcome checks the rules that hold for every tool."""

    def __init__(self, request, schema):
        self.request = request
        self.schema = schema

    def data(self):
        result = self.request.result()
        assert not result.get("isError"), text_of(result)
        assert result["content"], "a result needs a form that a model can read"
        Draft202012Validator(self.schema).validate(result["structuredContent"])
        return result["structuredContent"]

    def error(self):
        result = self.request.result()
        assert result.get("isError"), f"the call succeeded: {str(result)[:1000]}"
        assert "structuredContent" not in result
        match = re.fullmatch(r"(\w+): (.+)", text_of(result), re.DOTALL)
        assert match, text_of(result)
        assert match[1] in ERROR_CODES
        return ToolError(*match.groups())


class Session:
    """The client's side of MCP. A subclass has `send`, and hands what arrives to `receive`."""

    def __init__(self, revision):
        self.revision = revision
        self.greeting = None
        self.notifications = []
        # Responses to no request that this client is waiting for.
        self.strays = queue.Queue()
        self._ids = itertools.count(1)
        self._pending = {}

    # JSON-RPC.

    def receive(self, message):
        if "method" in message:
            self.notifications.append(message)
        elif request := self._pending.pop(message.get("id"), None):
            request.answer.set_result(message)
        else:
            self.strays.put(message)

    def give_up(self, ids, reason):
        for id in ids:
            if request := self._pending.pop(id, None):
                request.answer.set_exception(AssertionError(reason))

    def notify(self, method, params=None):
        self.send({"method": method, "params": params or {}})

    def request(self, method, params=None, *, id=None, meta=None):
        request = Request(self, next(self._ids) if id is None else id)
        params, meta = dict(params or {}), self.meta() | (meta or {})
        if meta:
            params["_meta"] = meta
        self._pending[request.id] = request
        self.send({"id": request.id, "method": method, "params": params})
        return request

    # MCP.

    def meta(self):
        """What every request carries in a revision that has no handshake."""
        if self.revision in HANDSHAKE_REVISIONS:
            return {}
        return {
            "io.modelcontextprotocol/protocolVersion": self.revision,
            "io.modelcontextprotocol/clientCapabilities": {},
            "io.modelcontextprotocol/clientInfo": CLIENT_INFO,
        }

    def greet(self):
        if self.revision in HANDSHAKE_REVISIONS:
            self.greeting = self.initialize(self.revision)
        else:
            self.greeting = self.request("server/discover").result()

    def initialize(self, revision):
        hello = {"protocolVersion": revision, "capabilities": {}, "clientInfo": CLIENT_INFO}
        result = self.request("initialize", hello).result()
        self.notify("notifications/initialized")
        return result

    @cached_property
    def tools(self):
        return {tool["name"]: tool for tool in self.request("tools/list").result()["tools"]}

    def begin(self, tool, arguments, **options):
        schema = self.tools[tool]["outputSchema"]
        params = {"name": tool, "arguments": arguments}
        return ToolCall(self.request("tools/call", params, **options), schema)

    def call(self, tool, **arguments):
        """Calls a tool that must succeed, and returns its structured content."""
        return self.begin(tool, arguments).data()

    def error(self, tool, **arguments):
        """Calls a tool that must fail."""
        return self.begin(tool, arguments).error()

    # Short forms for the terminal tools.

    def run(self, command, **arguments):
        return self.call("run_command", command=str(command), **arguments)

    def output(self, command, **arguments):
        """Runs a command that must succeed, and returns its output, stripped."""
        result = self.run(command, **arguments)
        assert result["exit_code"] == 0, result
        return result["output"].strip()

    def start(self, command, **arguments):
        return self.call("start_process", command=str(command), **arguments)["process_id"]

    def pages(self, process_id, since=0):
        """Yields each page of a process's output, until it has ended and all is read."""
        deadline = time.monotonic() + 2 * PATIENCE
        while True:
            page = self.call("read_output", process_id=process_id, since=since, wait_seconds=1)
            yield page
            if not page["running"] and not page["output"]:
                return
            assert time.monotonic() < deadline, f"still running: {page}"
            since = page["next_offset"]

    def finish(self, process_id, since=0):
        """Waits for a process, and returns its output and exit code."""
        pages = list(self.pages(process_id, since))
        return "".join(page["output"] for page in pages), pages[-1]["exit_code"]

    def expect(self, process_id, pattern):
        """Waits until a process's output matches."""
        output = ""
        for page in self.pages(process_id):
            output += page["output"]
            if match := re.search(pattern, output):
                return match
        raise AssertionError(f"the process ended without printing {pattern!r}: {output!r}")


class Client(Session):
    """A session on a server's stdio."""

    def __init__(self, process, revision):
        super().__init__(revision)
        self.process = process
        self.log = ""
        self._not_protocol = []
        self._ended = False
        self._writing = threading.Lock()
        self._log_reader = in_background(self._read_log)
        self._reader = in_background(self._read_messages)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.close(timeout=5)
        self.process.kill()
        print(self.log, end="")
        assert not self._not_protocol, "stdout must carry nothing but JSON-RPC"
        assert "panicked at" not in self.log

    def close(self, timeout=PATIENCE):
        """Closes stdin, and returns the server's exit code."""
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()
        code = self.process.wait(timeout)
        self._reader.join(timeout)
        return code

    def send_bytes(self, data):
        with self._writing:
            self.process.stdin.write(data)
            self.process.stdin.flush()

    def send(self, message):
        assert not self._ended, f"the server has ended: {self.log}"
        self.send_bytes(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def _read_log(self):
        for line in self.process.stderr:
            self.log += line.decode(errors="replace")

    def _read_messages(self):
        for line in self.process.stdout:
            try:
                message = json.loads(line)
                assert message["jsonrpc"] == "2.0"
            except (ValueError, TypeError, KeyError, AssertionError):
                self._not_protocol.append(line[:200])
                continue
            self.receive(message)
        self._log_reader.join(5)
        self._ended = True
        self.give_up(list(self._pending), f"the server has ended: {self.log}")


def in_background(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread


def forward(source, target):
    """Copies one socket into another, and then shuts that one down both ways."""
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 18):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
