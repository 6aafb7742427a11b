"""`tideyard wrap --listen`: sessions, their children, and clients that come and go."""

import contextlib
import json
import signal
import socket

import pytest

from harness.observe import wait_until
from harness.web import StreamableClient, WebServer, events
from harness.wrap import SOURCE, STATELESS, WrapServer, begin, evaluate, heard, logged, value_of

pytestmark = pytest.mark.only_as("user")
LEGACY = "2025-11-25"
PING = {"jsonrpc": "2.0", "id": 99, "method": "ping"}
HELLO = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {}}
# It starts at once, and answers each request with an empty result.
TINY = ["sed", "-unE", r's/.*"id": ?([0-9]+).*/{"jsonrpc":"2.0","id":\1,"result":{}}/p']


def session_of(client):
    return {"Mcp-Session-Id": client.session_id}


def listen(web, headers):
    """Opens a session's GET stream, and returns its socket and its events."""
    connection = web.send("GET", "/mcp", headers=headers | {"Accept": "text/event-stream"})
    sock, response = connection.sock, connection.getresponse()
    assert response.status == 200
    return sock, events(response)


@pytest.mark.portable
def test_each_session_has_a_sandbox_of_its_own(host):
    web = WrapServer(host)
    clients = [web.client(transport) for transport in (LEGACY, LEGACY, "sse")]
    evaluate(clients[0], "Path('/tmp/mine').touch()")
    assert len({evaluate(it, "instance") for it in clients}) == 3
    assert [evaluate(it, "Path('/tmp/mine').exists()") for it in clients] == [True, False, False]


@pytest.mark.parametrize("transport", [LEGACY, "sse", STATELESS])
def test_clients_with_the_same_ids_get_only_their_own_answers(host, transport):
    web = WrapServer(host)
    clients = [web.client(transport, first_id=100) for _ in range(3)]
    wait = "[notify('notifications/progress', progress=1, progressToken={}), time.sleep(1), {}][2]"
    token = "request['params']['_meta']['progressToken']"
    calls = [
        begin(client, wait.format(token, n), id=id, meta={"progressToken": 1})
        for n, (client, id) in enumerate(zip(clients, [1, "1", 1], strict=True))
    ]
    heard(clients[2], "notifications/progress")
    clients[2].hang_up(calls[2])
    reconnected = web.client(transport, first_id=100)
    assert evaluate(reconnected, "time.sleep(1.2) or 'new'", id=1) == "new"
    assert [(value_of(it), it.response()["id"]) for it in calls[:2]] == [(0, 1), (1, "1")]
    assert [len(it.notifications) for it in (*clients[:2], reconnected)] == [1, 1, 0]
    assert all(it.strays.empty() for it in (*clients, reconnected))


def test_what_belongs_to_no_request_waits_for_the_get_stream(host):
    web = WrapServer(host)
    client = web.client(LEGACY)
    later = "threading.Timer(.5, lambda: [notify('vendor/news', n={}), TOOLS.clear()]).start()"
    for number in (1, 2):
        evaluate(client, later.format(number))
        sock, stream = listen(web, session_of(client))
        assert json.loads(next(stream)[1])["params"] == {"n": number}
        sock.shutdown(socket.SHUT_RDWR)


def test_counts_return_after_200_clients_have_come_and_gone(host):
    web = WrapServer(host, "--idle-timeout=3", command=TINY)
    before = (web.children(), web.descriptors())
    for number in range(200):
        if number % 4 == 0:
            client = web.client("sse")
            client.hang_up()
            continue
        session = {"Mcp-Session-Id": web.fetch("POST", "/mcp", HELLO).headers["Mcp-Session-Id"]}
        if number % 4 == 1:
            assert web.fetch("DELETE", "/mcp", headers=session).status == 200
        elif number % 4 == 2:
            listen(web, session)[0].shutdown(socket.SHUT_RDWR)
    assert web.children()
    wait_until(lambda: (web.children(), web.descriptors()) == before, "the counts to return")


def test_client_that_loses_its_stream_is_reaped_and_one_that_keeps_it_is_not(host):
    web = WrapServer(host, command=TINY)
    kept, lost, quiet = (web.client(LEGACY) for _ in range(3))
    streams = [listen(web, session_of(it)) for it in (kept, lost)]
    each = len(web.children()) // 3
    streams[1][0].shutdown(socket.SHUT_RDWR)
    wait_until(lambda: len(web.children()) == 2 * each, "the vanished client's child to end", 60)
    statuses = [
        web.fetch("POST", "/mcp", PING, session_of(it)).status for it in (kept, lost, quiet)
    ]
    assert statuses == [200, 404, 200]


def test_idle_children_end_but_not_during_a_call(host):
    web = WrapServer(host, "--idle-timeout=2")
    calls = [begin(web.client(it), "time.sleep(4) or 1") for it in (LEGACY, STATELESS)]
    assert [value_of(it) for it in calls] == [1, 1]
    wait_until(lambda: not web.children(), "the idle children to end")
    assert evaluate(calls[1].client, "2") == 2


def test_at_the_limit_an_idle_session_gives_way_and_a_busy_one_does_not(host):
    web = WrapServer(host, "--max-sandboxes=2", command=TINY)
    busy, idle = web.client(LEGACY), web.client(LEGACY)
    streams = [listen(web, session_of(busy))]
    streams.append(listen(web, session_of(web.client(LEGACY))))
    assert web.fetch("POST", "/mcp", PING, session_of(idle)).status == 404
    refusal = web.fetch("POST", "/mcp", HELLO)
    assert refusal.status == 503
    assert "--max-sandboxes" in refusal.text
    assert busy.request("ping").result() == {}


def test_session_whose_server_died_is_told_once_and_then_gone(host):
    web = WrapServer(host)
    client = web.client(LEGACY)
    evaluate(client, "threading.Timer(.3, os._exit, [5]).start()")
    wait_until(lambda: not web.children(), "the server to exit")
    assert client.request("ping").response()["error"]["data"]["exitCode"] == 5
    assert web.fetch("POST", "/mcp", PING, session_of(client)).status == 404
    assert evaluate(web.client(LEGACY), "1") == 1


def test_stateless_client_gets_a_new_child_after_a_crash(host):
    client = WrapServer(host).client(STATELESS)
    assert "code 5" in begin(client, "os._exit(5)").response()["error"]["message"]
    assert evaluate(client, "1") == 1


def test_slow_start_goes_on_when_its_stateless_client_gives_up(host):
    web = WrapServer(
        host, command=["sh", "-c", 'echo up >&2; sleep 2; exec python3 -c "$0"', SOURCE]
    )
    impatient = StreamableClient(web, STATELESS)
    request = impatient.request("tools/list")
    logged(web, "up")
    impatient.hang_up(request)
    assert evaluate(web.client(STATELESS), "1") == 1
    assert web.log.count("] up") == 1


def test_shared_child_that_an_abandoned_call_has_blocked_is_replaced(host):
    web = WrapServer(host)
    client = web.client(STATELESS)
    call = begin(client, "[notify('started'), writing.acquire(), time.sleep(99)]")
    heard(client, "started")
    client.hang_up(call)
    logged(web, "so it is replaced")
    assert evaluate(web.client(STATELESS), "1") == 1


def test_client_that_takes_only_json_gets_it_for_a_batch_too(host):
    web = WrapServer(host)
    headers = session_of(web.client("2025-03-26")) | {"Accept": "application/json"}
    assert json.loads(web.fetch("POST", "/mcp", PING, headers).text)["result"] == {}
    batch = json.dumps([PING, PING | {"id": 98}], indent=2)
    assert {it["id"] for it in json.loads(web.fetch("POST", "/mcp", batch, headers).text)} == {
        98,
        99,
    }


def test_bad_requests_start_no_server(host):
    web = WrapServer(host)
    for status, body, headers in [
        (401, HELLO, {"Authorization": None}),
        (403, HELLO, {"Origin": "http://evil.test"}),
        (415, HELLO, {"Content-Type": "text/plain"}),
        (400, "{not json", {}),
        (400, PING, {}),
        (404, PING, {"Mcp-Session-Id": "unknown"}),
        (400, PING, {"MCP-Protocol-Version": STATELESS}),
    ]:
        assert web.fetch("POST", "/mcp", body, headers).status == status, (body, headers)
    assert web.fetch("GET", "/mcp").status == 405
    assert not web.children()


def test_stopping_answers_open_calls_and_ends_every_child(host):
    web = WrapServer(host)
    calls = []
    for transport in (LEGACY, STATELESS, "sse"):
        client = web.client(transport)
        calls.append(begin(client, "[notify('started'), time.sleep(99)]"))
        heard(client, "started")
    children = web.children()
    web.process.send_signal(signal.SIGTERM)
    assert all("stopped" in it.response()["error"]["message"] for it in calls)
    assert web.wait() == 0
    assert not any(host.path(f"/proc/{pid}").exists() for pid in children)


def test_own_mcp_server_ends_the_idlest_of_too_many_abandoned_sessions(host):
    web = WebServer(host)
    listening, idle, used = (web.client(LEGACY) for _ in range(3))
    stream = listen(web, session_of(listening))
    hello = {
        "protocolVersion": LEGACY,
        "capabilities": {},
        "clientInfo": {"name": "", "version": ""},
    }
    for number in range(1010):
        with contextlib.closing(web.send("POST", "/mcp", HELLO | {"params": hello})) as connection:
            connection.getresponse().read()
        if number == 500:
            used.request("ping").result()
    replies = [web.fetch("POST", "/mcp", PING, session_of(it)) for it in (listening, idle, used)]
    assert [it.status for it in replies] == [200, 404, 200]
    stream[0].close()
