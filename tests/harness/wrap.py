"""`tideyard wrap`, and a server for it that does what a test tells it."""

import itertools
import json
import os
import re
from pathlib import Path

from harness.client import DEFAULT_REVISION, Client, text_of
from harness.host import PROBES, as_argv
from harness.observe import wait_until
from harness.web import SseClient, StreamableClient, WebServer

STATELESS = "2026-07-28"
CAPABILITIES = "io.modelcontextprotocol/clientCapabilities"
SOURCE = (PROBES / "mcp_server.py").read_text()


def install_probe(host, path="server/probe.py"):
    """Puts the server outside every grant, and returns its path."""
    return host.write(host.elsewhere / path, SOURCE, mode=0o755)


def wrap_argv(host, *flags, command=None, arguments=()):
    command = as_argv(command or ["python3", install_probe(host), *arguments])
    return as_argv([host.binary, "wrap", *flags, "--", *command])


def wrapped(host, *flags, command=None, arguments=(), **options):
    """A client on the stdio of `tideyard wrap`, once it has been greeted."""
    return host.connect(wrap_argv(host, *flags, command=command, arguments=arguments), **options)


def ungreeted(host, argv, revision=DEFAULT_REVISION, **options):
    return host.enter_context(Client(host.spawn(argv, **{"cwd": "/"} | options), revision))


def refusal_of(host, argv, **options):
    """The error that a client's first request gets, and the exit code that follows."""
    client = ungreeted(host, argv, **options)
    hello = {"protocolVersion": DEFAULT_REVISION, "capabilities": {}, "clientInfo": {}}
    return client.request("initialize", hello).response()["error"], client.close()


def begin(client, code, tool="eval", params=None, **options):
    call = {"name": tool, "arguments": {"code": code}} | (params or {})
    return client.request("tools/call", call, **options)


def value_of(request):
    result = request.result()
    assert not result.get("isError"), text_of(result)
    return json.loads(text_of(result))


def evaluate(client, code, **options):
    return value_of(begin(client, code, **options))


def complaint(client, code):
    result = begin(client, code).result()
    assert result.get("isError"), text_of(result)
    return text_of(result)


def heard(client, method):
    """Waits for a notification or a request of the server's."""
    matching = lambda: [it for it in client.notifications if it["method"] == method]  # noqa: E731
    return wait_until(matching, method)


def logged(speaker, text):
    wait_until(lambda: text in speaker.log, f"{text!r} in the log")


def descendants(pid):
    parents = {}
    for entry in filter(str.isdigit, os.listdir("/proc")):
        try:
            stat = Path("/proc", entry, "stat").read_bytes()
        except OSError:
            continue
        parents[int(entry)] = int(stat.rpartition(b")")[2].split()[1])
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    return family[1:]


class WrapServer(WebServer):
    """`tideyard wrap --listen`, once it has said that it is ready."""

    def __init__(self, host, *flags, argv=None, env=None, **server):
        argv = argv or wrap_argv(host, "--listen", "0", *flags, **server)
        super().__init__(host, token="a-token", argv=argv, env=env)
        host.callback(self._stop)

    def _stop(self):
        self.process.terminate()
        self.wait()

    def client(self, transport, first_id=1):
        client = SseClient(self) if transport == "sse" else StreamableClient(self, transport)
        client._ids = itertools.count(first_id)
        client.greet()
        return client

    def named(self, name, revision=DEFAULT_REVISION):
        """A greeted client of one server of a file."""
        client = StreamableClient(self, revision)
        client.path = re.search(rf"{re.escape(name)} is at http://[^/]+(\S+)", self.log)[1]
        client.greet()
        return client

    def children(self):
        return descendants(self.process.pid)

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))


def connect(host, transport, *flags, **server):
    """A greeted client. `transport` is "stdio", "sse", or a revision for /mcp."""
    if transport == "stdio":
        return wrapped(host, *flags, **server)
    return WrapServer(host, *flags, **server).client(transport)


def respond(client, request, result):
    """Answers a request of the server's."""
    response = {"jsonrpc": "2.0", "id": request["id"], "result": result}
    if isinstance(client, StreamableClient):
        reply = client.server.fetch("POST", client.path, response, client.headers(response))
        assert reply.status == 202
    else:
        client.send(response)
