"""Connections that their clients have closed, to a server that hangs, give way to other traffic."""

import os
import resource
import shlex
import socket

import pytest

from harness.client import warnings_of
from harness.host import python
from harness.lab import allow
from harness.observe import PATIENCE, wait_until

pytestmark = [pytest.mark.portable, pytest.mark.any_engine, pytest.mark.requires("bulk")]
# More than a listener serves at once.
FLOOD = 2200


def serve_hanging(lab, port):
    """A server that accepts, and then does nothing. Returns the connections that it holds."""
    listener, held = lab.socket(), []
    listener.bind(("127.0.0.1", port))
    listener.listen(FLOOD)
    lab.repeat(lambda: held.append(lab.host.enter_context(listener.accept()[0])), listener)
    return held


@pytest.fixture(autouse=True)
def many_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_closed_connections_give_way_and_a_half_closed_one_gets_its_answer(host, lab, gateway):
    held = serve_hanging(lab, 7000)
    source = f"""
import socket

def send():
    connection = socket.create_connection(("127.0.0.1", 7000))
    connection.sendall(b"question")
    return connection

honest = send()
honest.shutdown(socket.SHUT_WR)
input()
for _ in range({FLOOD}):
    send().close()
print(honest.makefile().read())
"""
    client = host.spawn(host.run_argv(python(source), *gateway, *allow("localhost:7000")))
    (honest,) = wait_until(lambda: held, "the first connection")
    client.stdin.write(b"\n")
    client.stdin.flush()
    wait_until(lambda: len(held) == 1 + FLOOD, "every connection to get through")
    assert all(connection.recv(99) == b"question" for connection in held)
    honest.sendall(b"answer")
    honest.close()
    assert client.communicate(timeout=PATIENCE)[0] == b"answer\n"


@pytest.mark.requires("native")
def test_closed_connections_to_a_server_that_accepts_none_give_way(host, lab, gateway):
    full = lab.socket()
    full.bind(("127.0.0.1", 7000))
    full.listen(0)
    lab.serve(lambda connection: connection.sendall(b"hello"), "127.0.0.1", 7001)
    source = f"""
import socket
for _ in range({FLOOD}):
    socket.create_connection(("127.0.0.1", 7000)).close()
print(socket.create_connection(("127.0.0.1", 7001)).recv(9).decode())
"""
    server = host.mcp(*gateway, *allow("localhost:7000", "localhost:7001"))
    result = server.run(shlex.join(python(source)))
    assert result["output"] == "hello\n"
    warnings = [warnings_of(result)]

    def cut_is_reported():
        warnings.append(warnings_of(server.run("true")))
        return "closed ones were cut" in "".join(warnings)

    wait_until(cut_is_reported, "the warning")


def test_closed_connections_to_a_published_port_give_way(host, lab):
    source = f"""
import resource, socket
resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
listener = socket.create_server(("127.0.0.1", 8080), backlog={FLOOD})
print("listening", flush=True)
honest = listener.accept()[0]
print("accepted", flush=True)
held = [listener.accept() for _ in range({FLOOD})]
honest.sendall(b"answer")
"""
    process = host.spawn(host.run_argv(python(source), "--publish", "8080"))
    assert process.stdout.readline() == b"listening\n"
    honest = lab.connect(8080)
    honest.shutdown(socket.SHUT_WR)
    assert process.stdout.readline() == b"accepted\n"
    for _ in range(FLOOD):
        lab.connect(8080).close()
    assert honest.recv(99) == b"answer"


@pytest.mark.requires("transparent_gateway")
@pytest.mark.only_as("user")
def test_a_few_closed_connections_are_let_go_too(host, lab):
    held, server = serve_hanging(lab, 7000), host.mcp(*allow("localhost:7000"))
    server.output("true")
    before = descriptors(server)
    server.output("for i in $(seq 20); do echo hello > /dev/tcp/127.0.0.1/7000; done")
    wait_until(lambda: len(held) == 20, "the connections")
    wait_until(lambda: descriptors(server) <= before, "their descriptors to be closed")


def descriptors(server):
    return len(os.listdir(f"/proc/{server.process.pid}/fd"))
