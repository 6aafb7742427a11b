"""`--ask`: a connection to a new host waits for the operator, and for nobody else."""

import asyncio
import json

import mcp
import pytest
from mcp.client.streamable_http import streamable_http_client
from mcp.types import ElicitResult

from harness.control import enter, logs, pending, ps, start
from harness.lab import API, PRIVATE, curl
from harness.observe import PATIENCE
from harness.terminal import Terminal
from harness.web import WebServer

pytestmark = pytest.mark.needs("curl")


def fetch_later(host, name):
    return host.spawn([host.binary, "exec", "web", "--", *curl(f"http://{name}/")])


@pytest.mark.portable(in_turn=True)
def test_a_connection_and_its_look_up_wait_for_allow_or_deny(host, lab, gateway):
    site = lab.site(API, "evil.test")
    owner = start(host, "--ask", *gateway)
    waiting = [fetch_later(host, API), fetch_later(host, API), fetch_later(host, "evil.test")]
    assert sorted(pending(host, 2)) == [API, "evil.test"]
    assert (lab.dns.asked, site.requests) == ([], [])
    assert f"tideyard allow web {API}" in host.tideyard("ps").ok()

    host.tideyard("deny", "web", "evil.test").ok()
    host.tideyard("allow", "web", API).ok()
    assert [it.communicate(timeout=PATIENCE)[0] for it in waiting] == [b"hello\n", b"hello\n", b""]
    assert enter(host, "web", curl("http://evil.test/")).failed
    assert (len(logs(host, "web", "question")), "evil.test" in lab.dns.asked) == (2, False)
    assert owner.communicate(timeout=PATIENCE)[1].decode().count(f"`tideyard allow web {API}`") == 1


def test_a_host_is_asked_about_once_and_a_private_address_never(host, lab):
    lab.site(API)
    lab.site(address=PRIVATE)
    start(host, "--ask", "--ask-timeout=0.2")
    for name in (API, API, PRIVATE):
        assert enter(host, "web", curl(f"http://{name}/")).failed
    assert [entry["host"] for entry in logs(host, "web", "question")] == [API]
    assert ps(host)[0]["denied_hosts"] == [API, PRIVATE]
    host.tideyard("allow", "web", API).ok()
    assert enter(host, "web", curl(f"http://{API}/")).ok() == "hello"


def test_a_saved_no_is_not_asked_about_again_until_a_saved_yes(host, lab):
    lab.site(API)
    fetch = curl(f"http://{API}/")
    start(host, "--ask")
    host.tideyard("deny", "web", API, "--save").ok()
    later = host.inside(fetch, "--ask")
    assert (later.failed, "is waiting" in later.err) == (True, False)
    host.tideyard("allow", "web", API, "--save").ok()
    assert host.inside(fetch, "--ask").ok() == "hello"
    host.tideyard("allow", "web", "*.example.test", "--save").ok()
    wider = host.tideyard("deny", "web", API, "--save")
    assert (wider.failed, "the rule *.example.test counts again" in wider.err) == (True, True)


def test_only_so_many_questions_are_open_and_none_holds_up_the_end(host, lab):
    flood = "for n in $(seq 12); do curl -s host$n.test & done; cat"
    owner = start(host, "--ask", command=flood)
    assert len(pending(host, 8)) == 8
    assert enter(host, "web", curl("http://one-more.test/")).failed
    assert len(pending(host, 8)) == 8
    assert (b"was cut" in owner.communicate(timeout=PATIENCE)[1], lab.dns.asked) == (False, [])


def test_a_full_screen_program_is_not_disturbed_and_cannot_answer(host, lab):
    lab.site(API)
    script = f"echo begin; curl -sS {API} & echo y tideyard allow web {API}; read; wait"
    terminal = Terminal(host).start(host.run_argv(script, "--ask", "--name=web"))
    terminal.expect(rf"\x1b\]2;waiting for: tideyard allow web {API}\x07")
    terminal.type("y\n")
    assert pending(host) == [API]
    host.tideyard("allow", "web", API).ok()
    assert terminal.wait() == 0
    shown = terminal.screen[terminal.screen.index("begin") :]
    assert ("hello" in shown, "tideyard:" in shown) == (True, False)
    assert shown.count("\x1b[22;2t") == shown.count("\x1b[23;2t") == 1


def test_ask_is_explained_and_refused_where_there_is_no_gateway(host):
    rows = json.loads(host.tideyard("explain", "--ask", "--json").ok())["network"]
    assert [(it["value"], it["origin"]) for it in rows] == [("asked about for 60 s", "--ask")]
    for flag in ("--isolation=landlock", "--no-network"):
        result = host.tideyard("run", "--ask", flag, "--", "true")
        assert (result.code, "--ask" in result.err) == (125, True), result


def test_a_client_without_elicitation_leaves_the_answer_to_the_operator(host, lab):
    lab.site(API)
    server = host.mcp("--ask")
    call = server.begin("run_command", {"command": f"curl -sS {API}"})
    assert pending(host) == [API]
    # Neither a response that nothing has asked for, nor a made-up repeat, is an answer.
    yes = {"action": "accept", "content": {"answer": "allow"}}
    server.send({"id": 0, "result": yes})
    repeat = {"name": "list_processes", "requestState": "0", "inputResponses": {"host": yes}}
    assert "requestState" in server.request("tools/call", repeat).response()["error"]["message"]
    assert (pending(host), server.notifications) == ([API], [])
    host.tideyard("allow", ps(host)[0]["id"], API).ok()
    assert call.data()["output"] == "hello\n"


@pytest.mark.parametrize("mode", ["legacy", "2026-07-28"])
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_the_official_client_asks_its_user(host, lab, monkeypatch, transport, mode):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    answers = {
        "once.test": ElicitResult(action="accept", content={"answer": "allow"}),
        "always.test": ElicitResult(action="accept", content={"answer": "always"}),
        "declined.test": ElicitResult(action="decline"),
        "empty.test": ElicitResult(action="accept", content={}),
    }
    site, asked = lab.site(*answers), []

    async def answer(_, params):
        (name,) = (name for name in answers if name in params.message)
        asked.append(name)
        return answers[name]

    if transport == "http":
        server = WebServer(host, "--ask", "--no-auth")
        connection = streamable_http_client(f"http://127.0.0.1:{server.bridge()}/mcp")
    else:
        prefix = [*lab.command_prefix(), *host.user.command_prefix()]
        program, *arguments = [*prefix, *host.mcp_argv("--ask")]
        launch = {"command": program, "args": arguments, "env": host.env, "cwd": "/"}
        connection = mcp.StdioServerParameters(**launch)

    async def use():
        async with mcp.Client(connection, mode=mode, elicitation_callback=answer) as client:
            command = f"echo >> ran; curl -s {' '.join([*answers] * 2)}"
            return await client.call_tool("run_command", {"command": command})

    result = asyncio.run(asyncio.wait_for(use(), PATIENCE))
    assert (result.structured_content["output"], asked) == ("hello\n" * 4, [*answers])
    assert (set(site.hosts), host.read("ran")) == ({"once.test", "always.test"}, "\n")
    assert host.inside("curl -s once.test always.test").out == "hello\n"
