"""What goes out of a sandbox of `serve`, and what reaches its ports."""

import json
import shlex

import pytest
from e2b import ALL_TRAFFIC, Sandbox, SandboxException
from e2b_code_interpreter import Sandbox as Interpreter

from harness.e2b import E2bServer, failure, out, serve_files
from harness.lab import API, OTHER_PUBLIC, PUBLIC, allow, curl
from harness.mocks import authority
from harness.observe import wait_until

pytest_plugins = ["harness.e2b"]
pytestmark = [pytest.mark.only_as("user"), pytest.mark.needs("curl")]
OTHER = "other.example.test"
ECHO = """
import http.server, json
class Echo(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        size = len(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(201)
        self.end_headers()
        self.wfile.write(json.dumps([self.path, size, dict(self.headers)]).encode())
http.server.HTTPServer(("127.0.0.1", 8000), Echo).serve_forever()
"""
SECURE = """
import http.server, ssl
class Unmeasured(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\nsecure")
server = http.server.HTTPServer(("0.0.0.0", 8443), Unmeasured)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("both.pem")
server.socket = context.wrap_socket(server.socket, server_side=True)
print(flush=True)
server.serve_forever()
"""
UPGRADE = """
import socket
listener = socket.create_server(("127.0.0.1", 8000))
print(flush=True)
client, _ = listener.accept()
assert b"upgrade: websocket" in client.recv(9999).lower()
client.sendall(b"HTTP/1.1 101 OK\\r\\nConnection: Upgrade\\r\\nUpgrade: websocket\\r\\n\\r\\n")
client.sendall(client.recv(9999).upper())
"""


@pytest.fixture
def sites(lab):
    return lab.site(API), lab.site(OTHER, address=OTHER_PUBLIC)


def fetch(place, *options):
    return shlex.join(curl(*options, f"http://{place}/"))


def reachable(sandbox):
    places = API, OTHER, PUBLIC, OTHER_PUBLIC
    return [it for it in places if out(sandbox, f"{fetch(it)} || true") == "hello"]


@pytest.mark.portable
def test_denied_host_is_named_on_the_commands_stderr(host, sites):
    E2bServer(host, *allow(API))
    sandbox = Sandbox.create(allow_internet_access=True)
    sandbox.commands.run("sleep 99", background=True)
    assert f"--allow-host {OTHER}" in failure(sandbox, fetch(OTHER)).stderr
    allowed = sandbox.commands.run(fetch(API))
    assert (allowed.stdout, allowed.stderr) == ("hello\n", "")
    cell = Interpreter.connect(sandbox.sandbox_id).run_code(fetch(OTHER), language="bash")
    assert f"--allow-host {OTHER}" in "".join(cell.logs.stderr)


def test_callers_rules_narrow_the_operators(host, lab, sites, gateway):
    E2bServer(host, "--network", *gateway)
    assert reachable(Sandbox.create()) == [API, OTHER, PUBLIC, OTHER_PUBLIC]
    assert reachable(Sandbox.create(network={"deny_out": [PUBLIC]})) == [OTHER, OTHER_PUBLIC]
    by_range = {"deny_out": ["11.0.0.0/8"], "allow_out": [f"{PUBLIC}/32"]}
    assert reachable(Sandbox.create(network=by_range)) == [API, PUBLIC]
    by_name = Sandbox.create(network={"deny_out": [ALL_TRAFFIC], "allow_out": [API]})
    assert reachable(by_name) == [API]
    assert "own network rules" in failure(by_name, fetch(OTHER)).stderr
    failure(by_name, fetch(API, "-H", f"Host: {OTHER}"))
    assert OTHER not in sites[0].hosts
    with_server = {"deny_out": [ALL_TRAFFIC], "dns_servers": [OTHER_PUBLIC]}
    by_name.update_network(with_server | {"allow_out": [API]})
    assert reachable(by_name) == [API, OTHER_PUBLIC]
    by_name.update_network(with_server)
    assert reachable(by_name) == []

    lab.dns.asked.clear()
    assert reachable(Sandbox.create(allow_internet_access=False)) == []
    assert lab.dns.asked == []
    with pytest.raises(SandboxException, match="unless the rest is denied"):
        Sandbox.create(network={"allow_out": [API]})


def test_rules_are_replaced_while_it_runs_and_never_widen(host, sites):
    E2bServer(host, *allow(API))
    sandbox = Sandbox.create(allow_internet_access=False)
    assert reachable(sandbox) == []
    sandbox.update_network({"allow_out": [ALL_TRAFFIC]})
    assert reachable(sandbox) == [API]
    with pytest.raises(SandboxException, match="operator"):
        sandbox.update_network({"deny_out": [ALL_TRAFFIC], "allow_out": [OTHER]})
    assert reachable(sandbox) == [API]
    sandbox.update_network({"deny_out": [PUBLIC]})
    assert (reachable(sandbox), sandbox.get_info().network) == ([], {"deny_out": [PUBLIC]})


@pytest.mark.portable
def test_port_is_reached_by_its_host_name(api, sandbox):
    assert sandbox.get_host(8000) == f"8000-{sandbox.sandbox_id}.localhost:{api.port}"
    closed = api.visit(sandbox, 8000)
    assert (closed.status, json.loads(closed.text)["port"]) == (502, 8000)
    assert "port is not open" in closed.text
    sandbox.files.write("healthz", "x" * 3_000_000)
    serve_files(api, sandbox)
    assert len(api.visit(sandbox, 8000, "/healthz").text) == 3_000_000
    assert api.visit(sandbox, 8000, "/sandboxes", headers=api.credentials).status == 404
    assert api.visit(sandbox, 8000, headers={"Origin": "http://app.test"}).status == 200
    assert api.visit(Sandbox.create(), 8000).status == 502
    elsewhere = {"Host": f"8000-{sandbox.sandbox_id}.evil.test"}
    assert api.visit(sandbox, 8000, headers=elsewhere).status == 403
    sandbox.kill()
    assert "was not found" in api.visit(sandbox, 8000).text


def test_private_port_needs_the_token_and_never_sees_it(api):
    mask = "inner.test:${PORT}"
    sandbox = Sandbox.create(network={"allow_public_traffic": False, "mask_request_host": mask})
    sandbox.commands.run(shlex.join(["python3", "-c", ECHO]), background=True)
    token = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token, **api.credentials}
    wait_until(lambda: api.visit(sandbox, 8000, headers=token).status == 501, "the server")
    assert api.visit(sandbox, 8000, "/", "POST", "a").status == 403
    reply = api.visit(sandbox, 8000, "/a?b=c", "POST", bytes(2 << 20), token)
    path, size, headers = json.loads(reply.text)
    assert (reply.status, path, size) == (201, "/a?b=c", 2 << 20)
    assert headers["Host"] == "inner.test:8000"
    assert not set(token.values()) & set(headers.values())


def test_https_ports_are_reached_over_tls(api):
    sandbox = Sandbox.create(network={"https_ports": [8443]})
    assert "port is not open" in api.visit(sandbox, 8443).text
    sandbox.files.write("both.pem", authority().certificate_and_key)
    next(iter(sandbox.commands.run(shlex.join(["python3", "-c", SECURE]), background=True)))
    sandbox.update_network({})
    assert api.visit(sandbox, 8443).text == "secure"
    assert sandbox.get_info().network == {"https_ports": [8443]}
    with pytest.raises(SandboxException, match="the agent's port"):
        Sandbox.create(network={"https_ports": [49983]})


def test_servers_for_the_loopback_can_be_kept_private(api):
    sandbox = Sandbox.create(network={"expose_localhost_ports": False})
    sandbox.update_network({})
    serve_files(api, sandbox)
    command = "python3 -u -m http.server --bind 127.0.0.1 8001"
    next(iter(sandbox.commands.run(command, background=True)))
    assert "Directory listing" in out(sandbox, fetch("127.0.0.1:8001"))
    hidden = api.visit(sandbox, 8001)
    assert (hidden.status, "exposeLocalhostPorts" in hidden.text) == (502, True)


def test_websocket_is_carried(api, sandbox):
    next(iter(sandbox.commands.run(shlex.join(["python3", "-c", UPGRADE]), background=True)))
    connection = api.connect()
    connection.sendall(
        f"GET / HTTP/1.1\r\nHost: {sandbox.get_host(8000)}\r\nConnection: Upgrade\r\n"
        "Upgrade: websocket\r\nSec-WebSocket-Key: a2V5\r\n\r\n".encode()
    )
    stream = connection.makefile("rb")
    assert b" 101 " in b"".join(iter(stream.readline, b"\r\n"))
    connection.sendall(b"hi")
    assert stream.read() == b"HI"


def test_base_url_names_the_ports_and_the_hosts_own_are_not_offered(host):
    api = E2bServer(host, "--base-url=https://boxes.example.test", *allow("localhost:8000"))
    assert api.printed["E2B_API_URL"] == "https://boxes.example.test"
    url = f"http://127.0.0.1:{api.port}"
    sandbox = Sandbox.create(api_url=url, sandbox_url=url)
    assert sandbox.get_host(8001) == f"8001-{sandbox.sandbox_id}.boxes.example.test"
    serve_files(api, sandbox, 8001)
    assert "leads out" in api.visit(sandbox, 8000).text
