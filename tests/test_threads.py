"""What a server does off the thread that answers calls, and a launch among many descriptors."""

import contextlib
import os
import re
import shlex
import socket
from pathlib import Path

import pytest

from harness.host import python
from harness.lab import allow
from harness.observe import children, wait_until

# Sends bytes that are no text, and then waits with its connection open.
ECHO_CLIENT = """
import os, socket, threading
sent = bytes(byte | 128 for byte in os.urandom(1 << 16)) * 16
connection = socket.create_connection(("127.0.0.1", 7000))
threading.Thread(target=connection.sendall, args=(sent,)).start()
print("same:", connection.makefile("rb").read(len(sent)) == sent, flush=True)
input()
"""


def echo(connection):
    while received := connection.recv(1 << 16):
        connection.sendall(received)
    connection.shutdown(socket.SHUT_WR)


def readable(paths, read):
    """What can be read of things in /proc that may go meanwhile."""
    found = []
    for path in paths:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            found.append(read(path))
    return found


def workers(server):
    names = readable(Path(f"/proc/{server.process.pid}/task").glob("*/comm"), Path.read_text)
    return names.count("worker\n")


def descriptors(pid):
    return readable(Path(f"/proc/{pid}/fd").iterdir(), os.readlink)


@pytest.mark.only_as("user")
def test_a_sandboxs_connections_share_a_worker_that_ends_with_them(host, lab, gateway):
    lab.serve(echo, "127.0.0.1", 7000)
    server = host.mcp(*gateway, *allow("localhost:7000"))
    server.output("true")
    assert workers(server) == 0
    clients = [server.start(shlex.join(python(ECHO_CLIENT))) for _ in range(3)]
    for client in clients:
        server.expect(client, "same: True")
    assert workers(server) == 1
    for client in clients:
        server.call("stop_process", process_id=client)
    wait_until(lambda: workers(server) == 0, "the worker to end")
    server.expect(server.start(shlex.join(python(ECHO_CLIENT))), "same: True")


def holds_the_proxys_listeners(host, lab):
    lab.serve(echo, "127.0.0.1", 7000)
    server = host.mcp("--network-mode=proxy", *allow("localhost:7000"))
    server.expect(server.start(shlex.join(python(ECHO_CLIENT))), "same: True")
    rows = [row.split() for row in server.output("cat /proc/net/tcp").splitlines()[1:]]
    listeners = {int(row[1][-4:], 16): f"socket:[{row[9]}]" for row in rows if row[3] == "0A"}
    assert listeners.keys() == {7000, 61080}
    return set(listeners.values()) <= set(descriptors(server.process.pid))


@pytest.mark.only_as("user")
def test_the_gateway_holds_a_native_sandboxs_proxy_ports(host, lab):
    assert holds_the_proxys_listeners(host, lab)


@pytest.mark.portable
@pytest.mark.requires("container")
def test_a_containers_guest_hands_its_proxy_ports_over(host, lab):
    assert holds_the_proxys_listeners(host, lab)


@pytest.mark.as_root_too
def test_launches_among_many_descriptors_get_their_own_and_no_others(host):
    canary = host.write(host.elsewhere / "canary", "")
    fill = f'for _ in $(seq 600); do exec {{fd}}< {canary}; done; exec "$@"'
    server = host.connect(["bash", "-c", fill, "-", *host.mcp_argv()])
    launches = [server.begin("launch_sandbox", {}) for _ in range(6)]
    sandboxes = [launch.data()["sandbox_id"] for launch in launches]
    for sandbox in sandboxes:
        command = ["sh", "-c", f"echo {sandbox} >> /tmp/name; cat /tmp/name; ls /proc/self/fd"]
        result = server.call("execute_command", sandbox_id=sandbox, command=command)
        assert result["stdout"].split() == [sandbox, "0", "1", "2", "3"]
    assert descriptors(server.process.pid).count(str(canary)) == 600

    # Each guest ends with its stream, which it would miss if another held a copy of that.
    guests = children(server.process.pid)
    assert len(guests) >= len(sandboxes)
    server.process.kill()

    def have_ended():
        states = readable((Path(f"/proc/{pid}/status") for pid in guests), Path.read_text)
        return all(re.search(r"State:\s+Z", state) for state in states)

    wait_until(have_ended, "the guests to end")
