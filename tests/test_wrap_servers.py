"""Real servers through `wrap`, with the official clients on all three transports."""

import asyncio
import contextlib
import json
import subprocess
import sys
from pathlib import Path

import httpx2
import mcp
import pytest
from mcp import types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from harness.client import text_of
from harness.host import PROBES
from harness.node import NPM_PREFIX, PACKAGES, find_node
from harness.wrap import STATELESS, WrapServer, wrap_argv

# The servers are in the checkout, which may be closed to others.
pytestmark = pytest.mark.only_as("root")
transports = pytest.mark.parametrize("transport", ["stdio", "http", "sse"])
SLOW_MACHINE = "--ready-timeout=120"
# Calls to server-everything, and what each result must hold.
EVERYTHING = [
    ("echo", {"message": "é 'x' $y"}, "é 'x' $y"),
    ("trigger-sampling-request", {"prompt": "Hi"}, "sampled!"),
    ("trigger-elicitation-request", {}, "Elicited"),
    ("get-roots-list", {}, "file:///rooted"),
    ("trigger-long-running-operation", {"duration": 0.3, "steps": 3}, "completed"),
]


def node_server(name, *arguments):
    return [find_node(20), PACKAGES / name / "dist/index.js", *arguments]


def address(host, transport, *flags, command):
    """How an official client reaches a wrapped server."""
    if transport == "stdio":
        program, *arguments = wrap_argv(host, SLOW_MACHINE, *flags, command=command)
        return {"launch": {"command": program, "args": arguments, "env": host.env, "cwd": "/"}}
    web = WrapServer(host, SLOW_MACHINE, *flags, command=command)
    return {"url": web.url + {"http": "/mcp", "sse": "/sse"}[transport], "headers": web.credentials}


@contextlib.asynccontextmanager
async def python_client(where, **options):
    async with contextlib.AsyncExitStack() as stack:
        if "launch" in where:
            transport = mcp.StdioServerParameters(**where["launch"])
        elif where["url"].endswith("/sse"):
            transport = sse_client(where["url"], headers=where["headers"])
        else:
            http = httpx2.AsyncClient(headers=where["headers"], timeout=120)
            await stack.enter_async_context(http)
            transport = streamable_http_client(where["url"], http_client=http)
        yield await stack.enter_async_context(mcp.Client(transport, **options))


def call_all(where, *calls):
    async def session():
        async with python_client(where) as client:
            return [(await client.call_tool(*it)).model_dump(by_alias=True) for it in calls]

    return asyncio.run(session())


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@transports
@pytest.mark.parametrize("mode", ["legacy", STATELESS])
def test_everything_with_the_python_client(host, transport, mode):
    where, progress = address(host, transport, command=node_server("server-everything")), []

    def answer(result):
        async def callback(*_):
            return result

        return callback

    async def report(value, *_):
        progress.append(value)

    sampled = {"role": "assistant", "model": "m", "content": {"type": "text", "text": "sampled!"}}
    callbacks = {
        "sampling_callback": types.CreateMessageResult(**sampled),
        "elicitation_callback": types.ElicitResult(action="accept", content={"name": "Elicited"}),
        "list_roots_callback": types.ListRootsResult(roots=[{"uri": "file:///rooted"}]),
    }

    async def session():
        options = {name: answer(result) for name, result in callbacks.items()}
        async with python_client(where, mode=mode, **options) as client:
            assert {it[0] for it in EVERYTHING} <= {
                it.name for it in (await client.list_tools()).tools
            }
            for tool, arguments, expected in EVERYTHING:
                result = await client.call_tool(tool, arguments, progress_callback=report)
                assert expected in text_of(result.model_dump())
            resource = (await client.list_resources()).resources[0]
            assert (await client.read_resource(resource.uri)).contents[0].text
            assert (await client.get_prompt("simple-prompt")).messages

    asyncio.run(session())
    assert progress[:2] == [1, 2]


@transports
@pytest.mark.parametrize(
    ("name", "mode"), [("sdk", None), ("client", {"pin": STATELESS})], ids=["sdk", STATELESS]
)
def test_everything_with_the_typescript_client(host, transport, name, mode):
    plan = {"name": name, "mode": mode, "transport": transport, "calls": EVERYTHING}
    plan |= address(host, transport, command=node_server("server-everything"))
    source = (PROBES / "typescript_answering_client.mjs").read_text()
    argv = [find_node(20), "--input-type=module", "--eval", source, json.dumps(plan)]
    client = host.spawn_as_tester(argv, cwd=NPM_PREFIX, stdout=subprocess.PIPE)
    outcome = json.loads(client.communicate()[0])
    for (_, _, expected), result in zip(EVERYTHING, outcome["results"], strict=True):
        assert expected in text_of(result)
    assert {1, 2} <= set(outcome["progress"])


@transports
def test_filesystem_server_that_serves_everything_has_only_its_grants(host, canary, transport):
    granted = host.plant(host.root / "granted/secret.txt")
    flags = ["--workspace", host.workspace, "--readable-root", granted.path.parent]
    written, outside, inside, overwritten = call_all(
        address(host, transport, *flags, command=node_server("server-filesystem", "/")),
        ("write_file", {"path": str(host.workspace / "new.txt"), "content": "hello"}),
        ("read_text_file", {"path": str(canary.path)}),
        ("read_text_file", {"path": str(granted.path)}),
        ("write_file", {"path": str(granted.path), "content": "changed"}),
    )
    assert not written["isError"]
    assert host.read("new.txt") == "hello"
    assert outside["isError"]
    assert canary.secret not in text_of(outside)
    assert text_of(inside) == granted.secret
    assert overwritten["isError"]
    assert granted.intact


@transports
@pytest.mark.needs("git")
def test_git_server_commits(host, transport):
    host.outside("git init -q && git config user.name A && git config user.email a@b.test").ok()
    host.write("a.txt", "text")
    repository = {"repo_path": str(host.workspace)}
    command = [Path(sys.executable).with_name("mcp-server-git")]
    results = call_all(
        address(host, transport, "--workspace", host.workspace, command=command),
        ("git_add", repository | {"files": ["a.txt"]}),
        ("git_commit", repository | {"message": "Wrapped"}),
    )
    assert not any(it["isError"] for it in results), results
    assert host.outside("git log --format=%s --name-only").ok().split() == ["Wrapped", "a.txt"]
