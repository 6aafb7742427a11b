"""Reaching a sandbox's servers from the host: `--publish` and `expose_port`."""

import random
import re
import socket
from urllib.parse import urlsplit

import pytest

from harness.host import probe, python
from harness.lab import API, PRIVATE, allow, curl
from harness.observe import PATIENCE, wait_until

pytestmark = [pytest.mark.portable, pytest.mark.needs("curl"), pytest.mark.usefixtures("lab")]
CANNOT_CONNECT = 7


def serve_workspace(server, port, address="0.0.0.0"):
    server.call("write_file", path="index.html", content="from inside")
    process_id = server.start(f"python3 -u -m http.server {port} --bind {address}")
    server.expect(process_id, "Serving HTTP")
    return process_id


def publish(host, command, port):
    """Runs a command that prints a line when it listens. Returns its process and host port."""
    process = host.spawn(host.run_argv(command, "--publish", port))
    notice = process.stderr.readline().decode()
    inner = port.rpartition(":")[2]
    match = re.fullmatch(
        rf"tideyard: port {inner} is published at http://127.0.0.1:(\d+)\n", notice
    )
    assert match, notice
    assert process.stdout.readline()
    return process, int(match[1])


@pytest.mark.parametrize("address", ["0.0.0.0", "127.0.0.1", "::1"])
def test_exposed_port_is_reached_whatever_the_server_binds(host, address):
    server = host.mcp()
    serve_workspace(server, 8080, address)
    url = server.call("expose_port", port=8080)["url"]
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+", url)
    assert host.outside(curl(url)).ok() == "from inside"
    assert server.call("expose_port", port=8080)["url"] == url


def test_dev_server_shares_its_port_number_with_an_allowed_host(host, lab, gateway):
    lab.site(API, ports=(8080,))
    server = host.mcp(*gateway, *allow(f"{API}:8080"))
    assert server.output(f"curl -sS {API}:8080") == "hello"
    serve_workspace(server, 8080)
    assert server.output(f"curl -sS {API}:8080 localhost:8080") == "hello\nfrom inside"
    assert host.outside(curl("127.0.0.1:8080")).code == CANNOT_CONNECT
    assert host.outside(curl(server.call("expose_port", port=8080)["url"])).ok() == "from inside"


def test_exposed_port_is_on_the_loopback_only_and_ends_with_the_server(host):
    server = host.mcp()
    serve_workspace(server, 8080)
    url = server.call("expose_port", port=8080)["url"]
    host.outside(curl(url)).ok()
    assert host.outside(curl(f"{PRIVATE}:{urlsplit(url).port}")).code == CANNOT_CONNECT
    server.close()
    assert host.outside(curl(url)).code == CANNOT_CONNECT


def test_port_can_be_exposed_before_its_server_starts_and_outlasts_a_restart(host):
    server = host.mcp()
    url = server.call("expose_port", port=8080)["url"]
    address = "127.0.0.1", urlsplit(url).port
    listen = f"import socket; socket.create_connection({address}).recv(1)"
    for _ in range(2):
        assert "ConnectionResetError" in host.outside(python(listen)).err
        process_id = serve_workspace(server, 8080)
        assert host.outside(curl(url)).ok() == "from inside"
        server.call("stop_process", process_id=process_id)


def test_exposing_a_port_opens_no_way_out(host, lab):
    lab.site(address="127.0.0.1", ports=(8080,))
    server = host.mcp()
    assert server.call("expose_port", port=8080)["url"] != "http://127.0.0.1:8080"
    assert server.run("curl -sS localhost:8080")["exit_code"] == CANNOT_CONNECT
    assert host.outside(curl("localhost:8080")).ok() == "hello"


@pytest.mark.requires("native")
@pytest.mark.only_as("user")
def test_ports_that_lead_out_of_the_sandbox_cannot_be_exposed(host):
    server = host.mcp("--network-mode=proxy", *allow("localhost:5432"))
    assert "--allow-host" in server.error("expose_port", port=5432).message
    assert "proxy" in server.error("expose_port", port=61080).message
    assert server.call("expose_port", port=8080)["url"]


@pytest.mark.requires("native")
@pytest.mark.only_as("user")
@pytest.mark.parametrize("port", [0, -1, 65536, "http"])
def test_expose_port_refuses_what_is_no_port(host, port):
    error = host.mcp().error("expose_port", port=port)
    assert error.code == "invalid_argument"
    assert "port" in error.message


@pytest.mark.as_root_too
def test_publish_on_a_chosen_port(host):
    host.write("index.html", "from inside")
    process, port = publish(host, "exec python3 -u -m http.server 8080", "9090:8080")
    assert port == 9090
    assert host.outside(curl("127.0.0.1:9090")).ok() == "from inside"
    assert host.outside(curl(f"{PRIVATE}:9090")).code == CANNOT_CONNECT
    process.kill()
    wait_until(lambda: host.outside(curl("127.0.0.1:9090")).code == CANNOT_CONNECT, "it to close")


def test_publish_repeats_and_works_for_the_server(host):
    server = host.mcp("--publish", "9001:8001", "--publish", "9002:8002")
    serve_workspace(server, 8001)
    serve_workspace(server, 8002)
    assert host.outside(curl("127.0.0.1:9001", "127.0.0.1:9002")).ok() == "from inside" * 2


def test_websocket_through_a_published_port(host, lab):
    _, port = publish(host, probe("websocket_echo", 8080), "8080")
    connection = lab.connect(port)
    connection.sendall(
        b"GET / HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        b"Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Version: 13\r\n\r\n"
    )
    with connection.makefile("rb") as stream:
        head = b"".join(iter(stream.readline, b"\r\n"))
        assert b"s3pPLMBiTxaQ9kYGzzhZRbK+xOo=" in head
        for text in (b"one", b"two"):
            connection.sendall(b"\x81\x83\1\1\1\1" + bytes(byte ^ 1 for byte in text))
            assert stream.read(5) == b"\x81\x03" + text


@pytest.mark.requires("bulk")
def test_50_mb_each_way_through_a_half_closed_published_port(host, lab):
    source = """
import socket
listener = socket.create_server(("127.0.0.1", 8080))
print("listening", flush=True)
connection, _ = listener.accept()
connection.sendall(connection.makefile("rb").read())
"""
    process, port = publish(host, python(source), "8080")
    data = random.randbytes(50_000_000)
    connection = lab.connect(port)
    connection.sendall(data)
    connection.shutdown(socket.SHUT_WR)
    with connection.makefile("rb") as stream:
        echoed = stream.read()
    assert (len(echoed), echoed == data) == (len(data), True)
    assert process.wait(PATIENCE) == 0


def test_host_port_in_use_is_named_and_nothing_runs(host, lab):
    lab.site(address="127.0.0.1", ports=(9090,))
    result = host.tideyard("run", "--publish", "9090:8080", "--", "touch", "ran")
    assert result.code == 125
    assert "9090" in result.err
    assert not host.path("ran").exists()


@pytest.mark.requires("native")
@pytest.mark.only_as("user")
@pytest.mark.parametrize("value", ["", "0", "65536", "http", "1:2:3", "9090:"])
def test_malformed_publish_is_refused(host, value):
    result = host.tideyard("run", f"--publish={value}", "--", "true")
    assert result.code == 125
    assert "--publish" in result.err
    assert "unexpected argument" not in result.err
