"""A proxy that makes the rig's engine behave as one that cannot be installed here does."""

import contextlib
import http.client
import io
import json
import re
import socket

from harness.client import forward, in_background


class EngineProxy(contextlib.ExitStack):
    """Passes everything on. A subclass overrides what its engine does otherwise."""

    def __init__(self, host):
        super().__init__()
        self._engine = host.backend.engine.socket
        path = host.root / "proxy.sock"
        listener = self.enter_context(socket.create_server(str(path), family=socket.AF_UNIX))
        self.callback(listener.shutdown, socket.SHUT_RDWR)
        host.user.own(path)
        host.env[host.backend.socket_variable] = f"unix://{path}"
        host.enter_context(self)
        in_background(lambda: self._accept(listener))

    def route(self, target):
        """Returns the path and query to pass on."""
        return target

    def create(self, config):
        """May change the `HostConfig` of a new container."""

    def inspect(self, config):
        """May change the `HostConfig` that is reported."""

    def version(self, answer):
        """May change the engine's description of itself."""

    def refuse(self, action):
        """Returns why a call such as `start` fails, or None."""

    def answer(self, action, headers):
        """Returns the pieces of an answer in place of the engine's, or None."""

    def feed(self, client, engine):
        """Carries an attached container's input."""
        forward(client, engine)

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                client, _ = listener.accept()
                in_background(lambda client=client: self._serve(client))

    def _serve(self, client):
        """One request for each connection."""
        with client, socket.socket(socket.AF_UNIX) as engine, contextlib.suppress(OSError):
            stream = client.makefile("rb", buffering=0)
            if not (line := stream.readline().decode()):
                return
            method, target, _ = line.split()
            headers = http.client.parse_headers(stream)
            length = int(headers.get("content-length", 0))
            body = io.BufferedReader(stream).read(length) if length else b""
            action = re.sub(r"\?.*", "", target).rpartition("/")[2]
            if reason := self.refuse(action):
                return _answer(client, 500, {"message": reason})
            if pieces := self.answer(action, headers):
                for piece in pieces:
                    client.sendall(piece)
                return None
            if "/containers/create" in target:
                self.create((wanted := json.loads(body))["HostConfig"])
                body = json.dumps(wanted).encode()
            fields = {name.lower(): value for name, value in headers.items()}
            fields = {"connection": "close"} | fields | {"content-length": len(body)}
            head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
            engine.connect(str(self._engine))
            engine.sendall(f"{method} {self.route(target)} HTTP/1.1\r\n{head}\r\n".encode() + body)
            if action == "version" or (action == "json" and "/containers/" in target):
                return self._edit_answer(client, engine, action)
            if action == "attach":
                in_background(lambda: self.feed(client, engine))
            forward(engine, client)

    def _edit_answer(self, client, engine, action):
        with http.client.HTTPResponse(engine) as response:
            response.begin()
            answer = json.load(response)
        if action == "version":
            self.version(answer)
        else:
            self.inspect(answer["HostConfig"])
        _answer(client, response.status, answer)


def _answer(client, status, value):
    body = json.dumps(value)
    fields = f"Connection: close\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    client.sendall(f"HTTP/1.1 {status} -\r\n{fields}\r\n\r\n{body}".encode())
