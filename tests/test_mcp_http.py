"""`mcp --listen`: who may talk to the server, what it accepts, and how it ends."""

import json
import os
import re
import signal
from urllib.parse import urljoin

import pytest

from harness.client import CLIENT_INFO, DEFAULT_REVISION, REVISIONS
from harness.lab import PRIVATE, curl
from harness.observe import PATIENCE, Sleeper, peak_memory, wait_until
from harness.sandboxes import Launched, cache_of
from harness.web import SseClient, WebServer

pytestmark = pytest.mark.only_as("user")
MIB = 1 << 20
NEWEST = "2026-07-28"
APP = "https://app.example.test"
INITIALIZE = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "initialize",
    "params": {"protocolVersion": DEFAULT_REVISION, "capabilities": {}, "clientInfo": CLIENT_INFO},
}
# The older transport answers on its stream.
ACCEPTED = {DEFAULT_REVISION: 200, NEWEST: 200, "sse": 202}
each_transport = pytest.mark.parametrize("transport", ACCEPTED)


@pytest.fixture
def web(host):
    return WebServer(host)


def statuses(web, headers=None):
    """The statuses of a first request to each transport. The same should hold for both."""
    return {
        web.fetch("POST", "/mcp", INITIALIZE, headers).status,
        web.fetch("GET", "/sse", None, {"Accept": "text/event-stream", **(headers or {})}).status,
    }


def write_call(client, **meta):
    """A message that makes `file` in the workspace."""
    arguments = {"path": "file", "content": ""}
    params = {"name": "write_file", "arguments": arguments, "_meta": client.meta() | meta}
    return {"jsonrpc": "2.0", "id": "raw", "method": "tools/call", "params": params}


def post(client, body, headers=None):
    """Posts any body in a client's name, with the headers that `write_call` needs."""
    own = client.headers(write_call(client))
    return client.server.fetch("POST", client.path, body, own | (headers or {}))


def assert_goes_on(client):
    assert client.output("echo alive") == "alive"


def items(header):
    return {item.strip().lower() for item in header.split(",")}


class TestServing:
    @pytest.mark.parametrize("transport", [*REVISIONS, "sse"])
    def test_every_revision_and_transport_is_served(self, host, web, transport):
        client = web.client(transport)
        assert client.greeting.get("protocolVersion", NEWEST) == client.revision
        assert client.tools == host.mcp(revision=client.revision).tools
        assert client.output("echo é | tee file") == "é"
        assert host.read("file") == "é\n"

    def test_sandboxes_belong_to_the_server_and_not_to_a_connection(self, web):
        owner = web.client("sse")
        sandbox = Launched(owner)
        sandbox.output("echo launched > file")
        owner.output("echo default > /tmp/file")
        owner.hang_up()
        for transport in (DEFAULT_REVISION, NEWEST, "sse"):
            client = web.client(transport)
            assert client.output("cat file", sandbox_id=sandbox.id) == "launched"
            assert client.output("cat /tmp/file") == "default"

    @each_transport
    def test_clients_that_use_the_same_id_get_their_own_answers(self, web, transport):
        reader, writer = web.client(transport), web.client(transport)
        reader.output("mkfifo /tmp/meet")
        read = reader.begin("run_command", {"command": "cat /tmp/meet"}, id=70)
        write = writer.begin("run_command", {"command": "echo met > /tmp/meet; echo wrote"}, id=70)
        assert (read.data()["output"], write.data()["output"]) == ("met\n", "wrote\n")
        assert reader.strays.empty()
        assert writer.strays.empty()

    @each_transport
    def test_progress_arrives_while_the_call_runs(self, host, web, transport):
        client = web.client(transport)
        arguments = {"command": "until test -e done; do echo working; sleep 0.1; done"}
        call = client.begin("run_command", arguments, meta={"progressToken": "job"})
        wait_until(lambda: client.notifications, "a progress report")
        host.write("done", "")
        assert call.data()["exit_code"] == 0
        assert client.notifications[0]["params"]["progressToken"] == "job"

    def test_stdin_and_stdout_play_no_part(self, web):
        web.process.stdin.close()
        assert_goes_on(web.client(NEWEST))
        web.process.terminate()
        assert (web.wait(), web.process.stdout.read()) == (0, b"")

    def test_unknown_path_and_session(self, web):
        assert web.fetch("GET", "/frobnicate").status == 404
        client = web.client("sse")
        ping = {"jsonrpc": "2.0", "id": "raw", "method": "ping"}
        assert client.path.startswith("/message?")
        assert web.fetch("POST", "/message", ping).status == 404
        assert web.fetch("POST", client.path + "0", ping).status == 404
        assert web.fetch("POST", client.path, ping).status == 202
        client.hang_up()
        wait_until(lambda: web.fetch("POST", client.path, ping).status == 404, "the session to end")

    def test_clients_that_vanish_leave_nothing_open(self, web):
        def descriptors():
            return len(os.listdir(f"/proc/{web.process.pid}/fd"))

        assert_goes_on(web.client(NEWEST))
        before = descriptors()
        for _ in range(50):
            web.client("sse").hang_up()
            with web.connect() as connection:
                connection.sendall(b"POST /mcp HTTP/1.1\r\nHost: local")
        wait_until(lambda: descriptors() <= before, "the connections to be closed")

    def test_stalled_and_garbled_connections_hold_nobody_up(self, web):
        for _ in range(20):
            web.connect().sendall(b"POST /mcp HTTP/1.1\r\nHost: local")
        web.connect().sendall(b"\x16\x03\x01\x02\x00" + b"\x1b[2J" * 99)
        assert_goes_on(web.client(NEWEST))
        assert "\x1b" not in web.log


class TestAddress:
    @pytest.mark.needs("curl")
    @pytest.mark.usefixtures("lab")
    def test_bare_port_means_loopback(self, host):
        web = WebServer(host, listen="8700")
        assert (web.address, web.port) == ("127.0.0.1", 8700)
        assert web.fetch("GET", "/healthz").status == 200
        assert host.outside(curl(f"{PRIVATE}:8700/healthz")).code == 7

    @pytest.mark.needs("curl")
    @pytest.mark.usefixtures("lab")
    @pytest.mark.parametrize(
        ("listen", "address"),
        [("[::1]", "[::1]"), ("localhost", "localhost"), (PRIVATE, PRIVATE), ("0.0.0.0", PRIVATE)],
    )
    def test_server_answers_at_the_address_it_was_given(self, host, listen, address):
        web = WebServer(host, listen=f"{listen}:0")
        fetch = curl("--header", "Accept: application/json, text/event-stream")
        fetch += ["--json", json.dumps(INITIALIZE), f"http://{address}:{web.port}/mcp"]
        assert "401" in host.outside(fetch).err
        assert "serverInfo" in host.outside([*fetch, "--oauth2-bearer", web.token]).ok()

    def test_port_in_use_is_named(self, host, web):
        result = host.tideyard("mcp", "--listen", web.port)
        assert result.code == 1
        assert str(web.port) in result.err
        assert "listening" not in result.err

    @pytest.mark.usefixtures("lab")
    @pytest.mark.parametrize(
        "flag",
        [
            "--listen=",
            "--listen=65536",
            "--listen=127.0.0.1",
            "--listen=127.0.0.1:http",
            "--cors=",
            "--cors=*",
            "--cors=not an origin",
            "--base-url=",
            "--base-url=ftp://example.test",
        ],
    )
    def test_bad_value_is_named(self, host, flag):
        listen = [] if flag.startswith("--listen") else ["--listen", "0"]
        result = host.tideyard("mcp", *listen, flag, timeout=10)
        assert result.code == 2
        assert flag.partition("=")[0] in result.err
        assert "unexpected argument" not in result.err


class TestToken:
    def test_made_token_is_long_and_new(self, host, web):
        other = WebServer(host)
        assert re.fullmatch(r"[0-9a-f]{32,}", web.token)
        assert statuses(web) == {200}
        assert statuses(web, other.credentials) == {401}

    def test_given_token_is_used_and_never_shown(self, host):
        log = host.elsewhere / "audit.jsonl"
        web = WebServer(host, "--audit-log", log, token="canary-token")
        assert statuses(web, {"Authorization": "bearer canary-token"}) == {200}
        assert statuses(web, {"Authorization": "Bearer canary-token-2"}) == {401}
        seen = web.client(NEWEST).run("env; cat /proc/*/environ /proc/*/cmdline")["output"]
        assert "PATH=" in seen
        assert "canary-token" not in seen + web.log + log.read_text()

    def test_empty_variable_does_not_turn_the_token_off(self, host):
        host.env["TIDEYARD_TOKEN"] = ""
        result = host.tideyard("mcp", "--listen", "0", timeout=10)
        assert result.code == 2
        assert "TIDEYARD_TOKEN" in result.err

    def test_missing_or_wrong_token_is_401(self, web):
        token = web.token
        for value in (
            None,
            "Bearer ",
            f"Bearer {token[:-1]}",
            f"Bearer {token}0",
            f"Basic {token}",
        ):
            assert statuses(web, {"Authorization": value}) == {401}, value
        reply = web.fetch("POST", f"/mcp?token={token}", INITIALIZE, {"Authorization": None})
        assert reply.status == 401
        assert reply.headers["WWW-Authenticate"].startswith("Bearer")
        assert token not in reply.text

    def test_health_needs_none(self, web):
        reply = web.fetch("GET", "/healthz", headers={"Authorization": None})
        assert reply.status == 200
        assert web.token not in reply.text

    def test_no_auth_drops_the_token_and_keeps_the_other_checks(self, host):
        web = WebServer(host, "--no-auth")
        assert web.token is None
        assert_goes_on(web.client(NEWEST))
        assert statuses(web, {"Origin": APP}) == {403}
        assert statuses(web, {"Host": f"evil.example.test:{web.port}"}) == {403}

    @pytest.mark.usefixtures("lab")
    @pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0", f"{PRIVATE}:0"])
    def test_no_auth_is_refused_off_the_loopback(self, host, address):
        result = host.tideyard("mcp", "--listen", address, "--no-auth", timeout=10)
        assert result.code == 2
        assert "--no-auth" in result.err
        assert "loopback" in result.err
        assert WebServer(host, listen=address).token


@each_transport
def test_every_request_is_checked_and_not_just_the_first(host, web, transport):
    client = web.client(transport)
    call = write_call(client)
    refused = [({"Authorization": None}, 401), ({"Origin": APP}, 403), ({"Host": "evil.test"}, 403)]
    for headers, status in refused:
        assert post(client, call, headers).status == status
    assert client.output("ls") == ""
    assert post(client, call).status == ACCEPTED[transport]
    wait_until(host.path("file").exists, "the file to be written")


class TestHostAndOrigin:
    def test_host_must_be_the_servers_own(self, web):
        for name in ("localhost", "LOCALHOST", "127.0.0.1", "[::1]"):
            assert statuses(web, {"Host": f"{name}:{web.port}"}) == {200}, name
        for name in ("evil.test", "localhost.evil.test", "127.0.0.1.evil.test", "evillocalhost"):
            assert statuses(web, {"Host": f"{name}:{web.port}"}) == {403}, name
            assert statuses(web, {"Host": name, "X-Forwarded-Host": "localhost"}) == {403}, name
        assert "--base-url" in web.fetch("POST", "/mcp", INITIALIZE, {"Host": "evil.test"}).text

    def test_origin_must_be_the_servers_own(self, web):
        assert statuses(web, {"Origin": web.url}) == {200}
        another_local_page = f"http://127.0.0.1:{web.port - 1}"
        for origin in (APP, "null", f"http://localhost.evil.test:{web.port}", another_local_page):
            assert statuses(web, {"Origin": origin}) == {403}, origin
        reply = web.fetch("POST", "/mcp", INITIALIZE, {"Origin": APP})
        assert "--cors" in reply.text
        assert "Access-Control-Allow-Origin" not in reply.headers

    def test_cors_admits_exactly_the_named_origins(self, host):
        web = WebServer(host, "--cors", APP, "--cors", "http://localhost:6274")
        for origin in (APP, "http://localhost:6274"):
            assert statuses(web, {"Origin": origin}) == {200}
            headers = web.fetch("POST", "/mcp", INITIALIZE, {"Origin": origin}).headers
            assert headers["Access-Control-Allow-Origin"] == origin
            assert "origin" in items(headers["Vary"])
            if "Mcp-Session-Id" in headers:
                assert "mcp-session-id" in items(headers["Access-Control-Expose-Headers"])
        for origin in (f"{APP}.evil.test", f"{APP}:8443", APP.replace("https", "http"), "null"):
            assert statuses(web, {"Origin": origin}) == {403}, origin

    def test_admitted_page_needs_the_token_and_can_read_that_it_does(self, host):
        web = WebServer(host, "--cors", APP)
        reply = web.fetch("POST", "/mcp", INITIALIZE, {"Origin": APP, "Authorization": None})
        assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (401, APP)

    @pytest.mark.parametrize("path", ["/mcp", "/sse", "/message"])
    def test_preflight_needs_no_token(self, host, path):
        web = WebServer(host, "--cors", APP)
        wanted = (
            "authorization,content-type,mcp-method,mcp-name,mcp-protocol-version,mcp-session-id"
        )
        method = "GET" if path == "/sse" else "POST"
        asking = {
            "Authorization": None,
            "Access-Control-Request-Method": method,
            "Access-Control-Request-Headers": wanted,
        }
        reply = web.fetch("OPTIONS", path, headers=asking | {"Origin": APP})
        assert reply.status == 204
        assert reply.headers["Access-Control-Allow-Origin"] == APP
        assert method.lower() in items(reply.headers["Access-Control-Allow-Methods"])
        assert items(wanted) <= items(reply.headers["Access-Control-Allow-Headers"])
        reply = web.fetch("OPTIONS", path, headers=asking | {"Origin": "https://evil.test"})
        assert reply.status == 403
        assert "Access-Control-Allow-Origin" not in reply.headers

    @pytest.mark.parametrize("prefix", ["", "/", "/tools/sandbox", "/tools/sandbox/"])
    def test_base_url_is_the_address_behind_a_proxy(self, host, prefix):
        web = WebServer(host, "--base-url", APP + prefix)
        assert statuses(web, {"Host": "app.example.test", "Origin": APP}) == {200}
        assert statuses(web, {"Host": "app.example.test", "Authorization": None}) == {401}
        assert statuses(web, {"Host": "other.example.test"}) == {403}
        assert statuses(web) == {200}
        public = APP + prefix.rstrip("/")
        assert urljoin(f"{public}/sse", SseClient(web).path).startswith(f"{public}/message?")


@each_transport
class TestBodies:
    def test_over_64_mib_is_413_without_being_kept(self, web, transport):
        client = web.client(transport)
        before = peak_memory(web.process.pid)
        announced = post(client, b"{", {"Content-Length": str(64 * MIB + 1)})
        chunked = post(client, (b" " * MIB for _ in range(300)))
        for reply in (announced, chunked):
            assert reply.status == 413
            assert "64 MiB" in reply.text
        assert peak_memory(web.process.pid) - before < 200 * MIB
        assert_goes_on(client)

    def test_just_under_64_mib_is_served(self, host, web, transport):
        size = 64 * MIB - 1024
        assert web.client(transport).call("write_file", path="big", content="x" * size)["size"]
        assert host.path("big").stat().st_size == size

    def test_nesting_may_be_128_deep(self, host, web, transport):
        client = web.client(transport)

        def nested(depth):
            # The message, its params and their _meta are the first three levels.
            nest = "[" * (depth - 3) + "]" * (depth - 3)
            return json.dumps(write_call(client, x="nest")).replace('"nest"', nest)

        for depth in (129, 1_000_000):
            reply = post(client, nested(depth))
            assert reply.status == 400
            assert "128" in reply.text
        assert client.output("ls") == ""
        assert post(client, nested(120)).status == ACCEPTED[transport]
        wait_until(host.path("file").exists, "the file to be written")

    def test_what_is_no_message_is_a_client_error(self, web, transport):
        client = web.client(transport)
        for body in (b"", b"not json", b'{"jsonrpc": ', b'"\xff"'):
            assert post(client, body).status == 400, body
        for body in (b"42", b"[]", b"{}"):
            # The older transport accepts any JSON, and answers it on the stream.
            assert post(client, body).status == (202 if transport == "sse" else 400), body
            if transport == "sse":
                assert "error" in client.strays.get(timeout=PATIENCE), body
        assert_goes_on(client)


class TestEnding:
    @each_transport
    def test_cancelling_ends_the_call_of_that_client_alone(self, web, transport):
        clients, sleepers = [web.client(transport) for _ in range(2)], [Sleeper(), Sleeper()]
        calls = [
            client.begin("run_command", {"command": f"setsid {sleeper} & {sleeper}"}, id=70)
            for client, sleeper in zip(clients, sleepers, strict=True)
        ]
        for sleeper in sleepers:
            sleeper.wait_started(2)
        # With no session for an id to belong to, a client cancels by closing the connection.
        if transport == NEWEST:
            clients[0].hang_up(calls[0].request)
        else:
            calls[0].request.cancel()
        sleepers[0].assert_gone()
        assert_goes_on(clients[0])
        assert len(sleepers[1].pids()) == 2

    def test_sse_client_that_vanishes_ends_its_call_and_not_its_background_process(self, web):
        client, foreground, background = web.client("sse"), Sleeper(), Sleeper()
        client.start(background)
        client.begin("run_command", {"command": str(foreground)})
        foreground.wait_started()
        client.hang_up()
        foreground.assert_gone()
        assert background.pids()

    @pytest.mark.as_root_too
    @pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT], ids=lambda s: s.name)
    def test_signal_shuts_down_cleanly_with_calls_in_flight(self, host, web, ending):
        sleeper = Sleeper()
        for transport in (DEFAULT_REVISION, NEWEST, "sse"):
            sandbox = Launched(web.client(transport))
            sandbox.begin("run_command", command=f"trap '' TERM; {sleeper}")
        web.connect().sendall(b"POST /mcp HTTP/1.1\r\nHost: local")
        sleeper.wait_started(3)
        web.process.send_signal(ending)
        assert web.wait() == 0
        sleeper.assert_gone()
        assert not list(cache_of(host).glob("scratch/*"))

    @pytest.mark.usefixtures("lab")
    def test_port_is_free_at_once_for_the_next_server(self, host):
        for _ in range(2):
            web = WebServer(host, listen="8700")
            assert_goes_on(web.client("sse"))
            web.process.terminate()
            assert web.wait() == 0
