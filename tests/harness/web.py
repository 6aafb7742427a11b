"""Tideyard as an HTTP server, and raw MCP clients for its two HTTP transports."""

import contextlib
import http.client
import json
import re
import socket
import threading
from dataclasses import dataclass

from harness.client import DEFAULT_REVISION, HANDSHAKE_REVISIONS, Session, forward, in_background
from harness.observe import PATIENCE, wait_until

POST_HEADERS = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str


def events(response):
    """Yields the type and the data of each server-sent event that has data."""
    kind, data = "message", []
    for line in response:
        field, _, value = line.decode().rstrip("\r\n").partition(":")
        if field == "event":
            kind = value.strip()
        elif field == "data":
            data.append(value.strip())
        elif not line.strip():
            if any(data):
                yield kind, "\n".join(data)
            kind, data = "message", []


class WebServer:
    """`tideyard mcp --listen`, or the server in `argv`, once it has said that it is ready."""

    def __init__(self, host, *flags, listen="127.0.0.1:0", token=None, argv=None, env=None):
        self.host = host
        self.log = ""
        env = (env or {}) | ({"TIDEYARD_TOKEN": token} if token else {})
        argv = argv or host.mcp_argv("--listen", listen, *flags)
        self.process = host.spawn(argv, cwd="/", env=env)
        self._log_reader = in_background(self._read_log)
        host.callback(self._check_log)
        ready = wait_until(self._listening, "the server to listen")
        self.address, self.port = ready[1], int(ready[2])
        self.url = f"http://127.0.0.1:{self.port}"
        made = re.search(r"^tideyard: token: (\w+)$", self.log[: ready.start()], re.MULTILINE)
        self.token = made[1] if made else token
        self.credentials = {"Authorization": f"Bearer {self.token}"} if self.token else {}

    def connect(self):
        if self.host.lab:
            return self.host.lab.connect(self.port)
        connection = socket.create_connection(("127.0.0.1", self.port), 2 * PATIENCE)
        return self.host.enter_context(connection)

    def bridge(self):
        """A port on the tests' loopback that leads to the server's in the lab."""
        listener = self.host.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.host.callback(listener.shutdown, socket.SHUT_RDWR)

        def accept():
            with contextlib.suppress(OSError):
                while True:
                    ours, theirs = self.host.enter_context(listener.accept()[0]), self.connect()
                    theirs.settimeout(None)
                    for ends in (ours, theirs), (theirs, ours):
                        threading.Thread(target=forward, args=ends, daemon=True).start()

        in_background(accept)
        return listener.getsockname()[1]

    def send(self, method, path, body=None, headers=None):
        """Sends a request with the token, and returns its connection. None leaves a header out."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.sock = self.connect()
        headers = (POST_HEADERS if method == "POST" else {}) | self.credentials | (headers or {})
        body = json.dumps(body) if isinstance(body, dict) else body
        # A server may refuse a request without reading all of it.
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            connection.request(method, path, body, {k: v for k, v in headers.items() if v})
        return connection

    def fetch(self, method, path, body=None, headers=None):
        with contextlib.closing(self.send(method, path, body, headers)) as connection:
            response = connection.getresponse()
            endless = method == "GET" and "event-stream" in response.getheader("Content-Type", "")
            text = "" if endless else response.read().decode()
            response.close()
            return Reply(response.status, response.headers, text)

    def client(self, transport):
        """A client that has been greeted. `transport` is "sse", or a revision for /mcp."""
        client = SseClient(self) if transport == "sse" else StreamableClient(self, transport)
        client.greet()
        return client

    def wait(self):
        code = self.process.wait(PATIENCE)
        self._log_reader.join(PATIENCE)
        return code

    def _listening(self):
        assert self._log_reader.is_alive(), f"the server has ended: {self.log}"
        return re.search(r"^tideyard: listening on http://(.+):(\d+)\n", self.log, re.MULTILINE)

    def _read_log(self):
        for line in self.process.stderr:
            self.log += line.decode(errors="replace")

    def _check_log(self):
        self.process.kill()
        self.wait()
        print(self.log, end="")
        assert "panicked at" not in self.log


class StreamableClient(Session):
    path = "/mcp"

    def __init__(self, server, revision):
        super().__init__(revision)
        self.server = server
        self.session_id = None
        self._sockets = {}

    def headers(self, message):
        headers = {"Mcp-Session-Id": self.session_id, "MCP-Protocol-Version": self.revision}
        if self.revision not in HANDSHAKE_REVISIONS:
            headers["Mcp-Method"] = message["method"]
            headers["Mcp-Name"] = message["params"].get("name")
        return headers

    def send(self, message):
        body = {"jsonrpc": "2.0", **message}
        if "id" not in message:
            assert self.server.fetch("POST", self.path, body, self.headers(message)).status == 202
            return
        connection = self.server.send("POST", self.path, body, self.headers(message))
        self._sockets[message["id"]] = connection.sock
        in_background(lambda: self._read_answer(connection, message["id"]))

    def hang_up(self, request):
        self._sockets[request.id].shutdown(socket.SHUT_RDWR)

    def _read_answer(self, connection, id):
        outcome = "the connection was closed"
        with contextlib.suppress(OSError, http.client.HTTPException):
            response = connection.getresponse()
            self.session_id = response.getheader("Mcp-Session-Id", self.session_id)
            outcome = f"status {response.status} without an answer"
            if "event-stream" in response.getheader("Content-Type", ""):
                for _, data in events(response):
                    self.receive(json.loads(data))
            elif "json" in response.getheader("Content-Type", ""):
                self.receive(json.load(response))
        connection.close()
        self.give_up([id], outcome)


class SseClient(Session):
    def __init__(self, server):
        super().__init__(DEFAULT_REVISION)
        self.server = server
        connection = server.send("GET", "/sse", headers={"Accept": "text/event-stream"})
        self._socket = connection.sock
        self._response = connection.getresponse()
        assert self._response.status == 200
        self._events = events(self._response)
        kind, self.path = next(self._events)
        assert kind == "endpoint"
        in_background(self._read_messages)

    def headers(self, _message):
        return {}

    def send(self, message):
        assert self.server.fetch("POST", self.path, {"jsonrpc": "2.0", **message}).status == 202

    def hang_up(self, _request=None):
        self._socket.shutdown(socket.SHUT_RDWR)

    def _read_messages(self):
        with contextlib.suppress(OSError, http.client.HTTPException):
            for _, data in self._events:
                self.receive(json.loads(data))
        self.give_up(list(self._pending), "the stream was closed")
