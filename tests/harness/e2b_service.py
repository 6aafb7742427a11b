"""What `--backend e2b` is tested against: `tideyard serve`, and a proxy that records and breaks."""

import collections
import contextlib
import json
import random
import re
import socket
import subprocess
import threading
import urllib.request
from dataclasses import dataclass

KEY = "e2b_" + "5e" * 20
START, INPUT = "/process.Process/Start", "/process.Process/SendInput"


class Service(contextlib.ExitStack):
    """A server with a home of its own, on the loopback."""

    def __init__(self, binary, directory, user, *flags):
        super().__init__()
        directory.mkdir()
        user.own(directory)
        env = {"HOME": str(directory), "PATH": "/usr/bin:/bin", "TIDEYARD_TOKEN": KEY}
        argv = [binary, "serve", "--listen=0", "--memory=64G", "--max-processes=16384", *flags]
        options = {"env": env, "cwd": "/", "stderr": subprocess.PIPE, "text": True}
        process = self.enter_context(subprocess.Popen(argv, **options, **user.popen_arguments()))
        self.callback(process.terminate)
        self.port = int(next(it for it in process.stderr if "listening on" in it).split(":")[-1])

    def call(self, method, path):
        url = f"http://127.0.0.1:{self.port}{path}"
        request = urllib.request.Request(url, method=method, headers={"X-API-Key": KEY})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.loads(reply.read() or "null")

    def sandboxes(self):
        return self.call("GET", "/v2/sandboxes")

    def clear(self):
        for sandbox in self.sandboxes():
            with contextlib.suppress(OSError):
                self.call("DELETE", f"/sandboxes/{sandbox['sandboxID']}")


def variables(port):
    url = f"http://127.0.0.1:{port}"
    places = {"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_DOMAIN": f"localhost:{port}"}
    return places | {"E2B_API_KEY": KEY}


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    body: bytes

    @property
    def path(self):
        return self.target.partition("?")[0]


@dataclass
class Fault:
    """A status in place of the answer, or a stream that is cut after `pieces` and a half."""

    status: int = 0
    # The server has acted, although the client is told otherwise.
    after_forwarding: bool = False
    pieces: int = -1
    header: str = ""
    message: str = "made up"
    # The status comes with a body that has no end.
    is_endless: bool = False


class Chaos:
    """Picks faults at random, and never more in a row than a client is meant to bear."""

    def __init__(self):
        self._random, self._streaks = random.Random(0), collections.Counter()

    def __call__(self, request):
        kind = request.path, request.headers.get("e2b-sandbox-id") or request.body
        kind += (request.headers.get("idempotency-key"),)
        luck = self._random.random() * (10 if request.path == INPUT else 1)
        if luck < 0.3 and self._streaks[kind] < 2:
            self._streaks[kind] += 1
            return Fault(429 if luck < 0.1 else 502, after_forwarding=luck > 0.2)
        self._streaks[kind] = 0
        return Fault(pieces=self._random.randint(2, 30)) if request.path == START else None


class Proxy(contextlib.ExitStack):
    """`choose` gives each request a `Fault`, or None. It may also change the request's body."""

    def __init__(self, port, choose=None):
        super().__init__()
        self.choose = choose or (lambda _: None)
        self.requests, self.injected = [], collections.Counter()
        self._target = port
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
        self.callback(listener.shutdown, socket.SHUT_RDWR)
        self.port = listener.getsockname()[1]
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                client = listener.accept()[0]
                threading.Thread(target=self.handle, args=(client,), daemon=True).start()

    def handle(self, client):
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError, EOFError):
            server = socket.create_connection(("127.0.0.1", self._target))
            for end in client, server:
                stack.enter_context(end).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            asked, answered = (stack.enter_context(it.makefile("rb")) for it in (client, server))
            while True:
                self._exchange(client, asked, server, answered)

    def _exchange(self, client, asked, server, answered):
        head, headers = _head(asked)
        pieces = list(_body(asked, headers))
        body = b"".join(data for _, data in pieces)
        request = Request(*head.decode().split()[:2], headers, body)
        self.requests.append(request)
        fault = self.choose(request) or Fault()
        if not fault.status or fault.after_forwarding:
            if request.body != body:
                head = re.sub(rb"(?i)(?<=content-length: )\d+", b"%d" % len(request.body), head)
                pieces = [(request.body, request.body)]
            server.sendall(head + b"".join(raw for raw, _ in pieces))
            head, headers = _head(answered)
        if fault.status:
            self.injected[fault.status] += 1
            if fault.is_endless:
                client.sendall(f"HTTP/1.1 {fault.status} -\r\n\r\n".encode())
                for _ in range(256):
                    client.sendall(bytes(1 << 20))
                self.injected["read to the end"] += 1
                raise EOFError
            text = json.dumps({"code": fault.status, "message": fault.message})
            lines = [f"HTTP/1.1 {fault.status} No", "Connection: close", fault.header]
            lines += [f"Content-Length: {len(text)}"]
            client.sendall("\r\n".join([*filter(None, lines), "", text]).encode())
            raise EOFError
        client.sendall(head)
        for number, (raw, _) in enumerate(_body(answered, headers)):
            if number == fault.pieces:
                self.injected["cut"] += 1
                client.sendall(raw[: len(raw) // 2])
                raise EOFError
            client.sendall(raw)


def _line(stream):
    if not (line := stream.readline()):
        raise EOFError
    return line


def _head(stream):
    lines = list(iter(lambda: _line(stream), b"\r\n"))
    fields = (line.decode().partition(":") for line in lines[1:])
    return b"".join(lines) + b"\r\n", {name.lower(): value.strip() for name, _, value in fields}


def _body(stream, headers):
    """Yields each piece as it was sent, and its data."""
    if "transfer-encoding" not in headers:
        yield (stream.read(int(headers.get("content-length", 0))),) * 2
        return
    while True:
        line = _line(stream)
        data = stream.read(int(line, 16) + 2)
        yield line + data, data[:-2]
        if len(data) <= 2:
            return
