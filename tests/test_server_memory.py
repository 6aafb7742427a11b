"""What output, messages and connections can make a server hold."""

import json

import pytest
from e2b import InvalidArgumentException
from e2b_code_interpreter import Sandbox

from harness.client import CLIENT_INFO, DEFAULT_REVISION
from harness.code import cell
from harness.e2b import E2bServer
from harness.observe import PATIENCE, Sleeper, peak_memory, resident_memory
from harness.web import WebServer, events
from harness.wrap import CAPABILITIES, STATELESS, WrapServer, begin, evaluate, wrapped

pytestmark = pytest.mark.only_as("user")
MIB = 1 << 20
# Each is some 4 MB of JSON.
SHAPES = {
    "values": lambda: [0] * 1_400_000,
    "keys": lambda: dict.fromkeys(map(str, range(300_000)), 0),
    "nested": lambda: [json.loads("[" * 100 + "]" * 100)] * 20_000,
}
each_shape = pytest.mark.parametrize("shape", SHAPES)


class Growth:
    """How far a process's peak memory has risen, in MiB."""

    def __init__(self, process):
        self.pid = process.pid
        self.before = peak_memory(self.pid)

    def __call__(self):
        return (peak_memory(self.pid) - self.before) / MIB


@pytest.mark.portable
@pytest.mark.requires("bulk")
def test_output_of_all_processes_and_sandboxes_shares_one_budget(server):
    quiet = server.start(f"echo listening; {Sleeper()}")
    server.expect(quiet, "listening")
    places = [{}, {"sandbox_id": server.call("launch_sandbox")["sandbox_id"]}]
    growth = Growth(server.process)
    flood = f"{Sleeper()} & echo first; yes | head -c 7M; echo last"
    ran = [server.run(flood, **places[number % 2]) for number in range(15)]
    assert growth() < 60
    assert all(it["output"][:6] + it["output"][-5:] == "first\nlast\n" for it in ran)

    oldest, newest, spared = (
        server.call("read_output", process_id=it)
        for it in (ran[0]["process_id"], ran[-1]["process_id"], quiet)
    )
    assert oldest["dropped_bytes"] > 6 * MIB
    assert (newest["output"][:6], spared["output"]) == ("first\n", "listening\n")


def test_output_that_waits_for_a_cell_counts_too(server):
    flood = "until test -e go; do sleep .1; done; yes | head -c 7M; touch $$.done"
    code = f"import subprocess; subprocess.Popen({flood!r}, shell=True)"
    contexts = [f"c{number}" for number in range(12)]
    for context in contexts:
        cell(server, code, context=context)
    growth = Growth(server.process)
    server.output(f"touch go; until set -- *.done; test $# = {len(contexts)}; do sleep .1; done")
    assert growth() < 60
    assert "bytes omitted between cells" in cell(server, "1", context=contexts[0])["stdout"]


@each_shape
def test_message_of_many_values_is_refused_cheaply(server, shape):
    server.output("true")
    growth = Growth(server.process)
    call = server.begin("run_command", {"command": "true", "extra": SHAPES[shape]()})
    assert "more JSON values" in call.request.response()["error"]["message"]
    assert growth() < 20
    assert server.output("echo alive") == "alive"


def test_message_of_as_many_values_as_are_allowed_is_served_cheaply(server):
    server.output("true")
    growth = Growth(server.process)
    for values in [0] * 32_000, [[[[]]]] * 8000, [{"a": {"b": {}}}] * 5000:
        call = server.begin("run_command", {"command": "echo ran"}, meta={"a.test/many": values})
        assert call.data()["output"] == "ran\n"
    assert growth() < 40


def test_requests_wait_while_earlier_replies_are_unread(host):
    host.write("big", "x" * MIB)
    hello = {"protocolVersion": DEFAULT_REVISION, "capabilities": {}, "clientInfo": CLIENT_INFO}
    requests = [
        ("initialize", hello),
        *[("resources/read", {"uri": "tideyard://workspace/big"})] * 60,
        ("tools/call", {"name": "write_file", "arguments": {"path": "late", "content": ""}}),
    ]
    process = host.spawn(host.mcp_argv())
    for id, (method, params) in enumerate(requests):
        message = {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
        process.stdin.write(json.dumps(message).encode() + b"\n")
    process.stdin.flush()
    replies = [process.stdout.readline() for _ in range(10)]
    assert not host.path("late").exists()
    replies += [process.stdout.readline() for _ in requests[10:]]
    assert all("result" in json.loads(reply) for reply in replies)
    assert host.path("late").exists()


def test_batch_has_a_limit(server):
    server.send_bytes(json.dumps([{"jsonrpc": "2.0", "method": "x"}] * 1025).encode() + b"\n")
    assert "1024 messages" in server.strays.get(timeout=PATIENCE)["error"]["message"]


@pytest.mark.parametrize("transport", [DEFAULT_REVISION, "sse"])
def test_body_of_many_values_is_refused_cheaply(host, transport):
    web = WebServer(host)
    client = web.client(transport)
    growth = Growth(web.process)
    for make in SHAPES.values():
        message = {"jsonrpc": "2.0", "id": 9, "method": "ping", "params": {"extra": make()}}
        reply = web.fetch("POST", client.path, message, client.headers(message))
        assert (reply.status, json.loads(reply.text)["id"]) == (400, 9)
    assert growth() < 25


def test_wrap_relays_many_values_cheaply(host):
    client = wrapped(host)
    growth = Growth(client.process)
    evaluate(
        client, "notify('big', it=request['params']['extra'])", params={"extra": [0] * 500_000}
    )
    assert len(client.notifications.pop()["params"]["it"]) == 500_000
    assert growth() < 20


def test_wrap_refuses_many_values_where_it_would_parse_them(host):
    client, many = wrapped(host, revision=STATELESS), {"experimental": [0] * 40_000}
    for request in (
        begin(client, "0", meta={CAPABILITIES: many}),
        client.request("subscriptions/listen", {"notifications": many}),
    ):
        assert "more JSON values" in request.response()["error"]["message"]


def test_e2b_api_refuses_many_values_cheaply(host):
    api = E2bServer(host)
    sandbox = Sandbox.create("base")
    growth = Growth(api.process)
    for make in SHAPES.values():
        assert "more JSON values" in api.api("POST", "/sandboxes", {"mcp": make()})[1]["message"]
    with pytest.raises(InvalidArgumentException, match="more JSON values"):
        sandbox.commands.run("true", envs=dict.fromkeys(map(str, range(100_000)), ""))
    assert growth() < 25


def test_many_values_from_a_cell_are_passed_on_cheaply(host):
    api = E2bServer(host)
    sandbox = Sandbox.create("base")
    sandbox.run_code("class Many:\n def _repr_json_(self): return {'a': [0] * 1_400_000}")
    growth = Growth(api.process)
    assert len(sandbox.run_code("Many()").results[0].json["a"]) == 1_400_000
    assert growth() < 30


def test_replies_that_were_delivered_are_freed(host):
    host.write("big", "x" * 2 * MIB)
    web = WebServer(host)
    client = web.client(DEFAULT_REVISION)

    def read():
        client.request("resources/read", {"uri": "tideyard://workspace/big"}).result()

    read()
    before = resident_memory(web.process.pid)
    for _ in range(25):
        read()
    assert resident_memory(web.process.pid) - before < 25 * MIB


@pytest.mark.parametrize("is_noticed", [True, False], ids=["closed", "vanished"])
def test_reply_that_was_not_delivered_can_be_fetched_again(host, is_noticed):
    web = WebServer(host)
    client = web.client(DEFAULT_REVISION)
    command = "until test -e go; do sleep .05; done; echo late"
    params = {"name": "run_command", "arguments": {"command": command}}
    message = {"jsonrpc": "2.0", "id": 99, "method": "tools/call", "params": params}
    headers = client.headers(message)
    cut = web.send("POST", "/mcp", message, headers)
    with cut.getresponse() as lines:
        last_id = next(line for line in lines if line.startswith(b"id:"))[3:].strip().decode()
    if is_noticed:
        cut.close()
        client.output("touch go; sleep .3")
    headers |= {"Accept": "text/event-stream", "Last-Event-ID": last_id}
    resumed = web.send("GET", "/mcp", None, headers).getresponse()
    client.output("touch go")
    _, reply = next(events(resumed))
    assert json.loads(reply)["result"]["structuredContent"]["output"] == "late\n"


def test_connections_that_never_finish_their_headers_are_closed_and_idle_ones_are_not(host):
    def reused(web):
        connection = web.send("GET", "/healthz")
        connection.getresponse().read()
        return connection

    proxied = host.mcp("--network-mode=proxy", "--allow-host=localhost:7000")
    opening = proxied.start("exec 3<>/dev/tcp/127.0.0.1/61080; printf 'CONNECT a' >&3; cat <&3")
    servers = WebServer(host), WrapServer(host), E2bServer(host)
    idle = [reused(web) for web in servers]
    stalled = [socket for web in servers for socket in (web.connect(), reused(web).sock)]
    for socket in stalled:
        socket.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n")
    silent = [web.connect() for web in servers]
    assert [socket.recv(1) for socket in stalled + silent] == [b""] * 9
    assert proxied.finish(opening) == ("", 0)
    for connection in idle:
        connection.request("GET", "/healthz")
        assert connection.getresponse().status == 200
