"""The official clients drive every tool, over every transport."""

import asyncio
import contextlib
import json
import subprocess

import httpx2
import mcp
import pytest
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from harness.host import PROBES
from harness.node import NPM_PREFIX, find_node
from harness.observe import PATIENCE
from harness.web import WebServer

pytestmark = [pytest.mark.only_as("user"), pytest.mark.needs("setpriv")]
NEWEST = "2026-07-28"
PATHS = {"http": "/mcp", "sse": "/sse"}


async def use_every_tool(call_tool):
    """Returns the names of the tools that it called. Results are as on the wire."""
    used = set()

    async def call(name, /, **arguments):
        used.add(name)
        result = await call_tool(name, arguments)
        assert not result.get("isError"), result["content"]
        return result["structuredContent"]

    assert (await call("workspace_info"))["backend"] == "native"
    await call("make_directory", path="notes")
    await call("write_file", path="notes/a.txt", content="draft")
    await call("edit_file", path="notes/a.txt", old_text="draft", new_text="final")
    assert (await call("read_file", path="notes/a.txt"))["content"] == "final"
    assert (await call("run_command", command="cat a.txt", cwd="notes"))["output"] == "final"

    assert (await call("run_code", code="open('notes/a.txt').read()"))["result"] == "'final'"
    assert (await call("run_code", code="1 / 0"))["error"]["name"] == "ZeroDivisionError"
    assert (await call("run_code", code="await 6 * 7", language="javascript"))["result"] == "42"

    sandbox = {"sandbox_id": (await call("launch_sandbox", memory=256))["sandbox_id"]}
    await call("push_file", **sandbox, local_path="notes", sandbox_path="notes")
    copy = await call("execute_command", **sandbox, command=["cp", "notes/a.txt", "b.txt"])
    assert copy["returncode"] == 0
    await call("pull_file", **sandbox, sandbox_path="b.txt", local_path="notes/b.txt")
    assert (await call("read_file", path="notes/b.txt"))["content"] == "final"
    assert (await call("snapshot_sandbox", **sandbox, name="notes"))["snapshot"] == "notes"
    extended = await call("extend_sandbox", **sandbox, timeout_seconds=99)
    assert (await call("list_sandboxes"))["sandboxes"][0]["expires_at"] == extended["expires_at"]
    assert (await call("terminate_sandbox", **sandbox))["status"] == "stopped"
    assert (await call("list_sandboxes"))["sandboxes"][0]["status"] == "stopped"

    saved = (await call("create_checkpoint"))["checkpoint"]
    await call("remove_path", path="notes/b.txt")
    assert (await call("show_changes", checkpoint=saved))["changes"][0]["change"] == "deleted"
    assert (await call("restore_checkpoint"))["restored"] == ["notes/b.txt"]

    await call("remove_path", path="notes", recursive=True)
    assert (await call("list_directory"))["entries"] == []

    process = {"process_id": (await call("start_process", command="cat"))["process_id"]}
    await call("send_input", **process, text="echo")
    assert (await call("read_output", **process, wait_seconds=30))["output"] == "echo"
    assert any(entry["running"] for entry in (await call("list_processes"))["processes"])
    assert (await call("stop_process", **process))["status"] == "stopped"
    assert (await call("expose_port", port=8000))["url"].startswith("http://127.0.0.1:")

    failure = await call_tool("read_file", {"path": "missing"})
    assert failure["isError"]
    assert failure["content"][0]["text"].startswith("not_found: ")
    return used


def launch_parameters(host):
    command, *arguments = [*host.user.command_prefix(), *host.mcp_argv()]
    return {"command": command, "args": arguments, "env": host.env, "cwd": "/"}


@contextlib.asynccontextmanager
async def python_transport(host, transport):
    if transport == "stdio":
        yield mcp.StdioServerParameters(**launch_parameters(host))
        return
    web = WebServer(host)
    url = web.url + PATHS[transport]
    if transport == "sse":
        yield sse_client(url, headers=web.credentials)
        return
    async with httpx2.AsyncClient(headers=web.credentials, timeout=PATIENCE) as client:
        yield streamable_http_client(url, http_client=client)


@pytest.mark.parametrize("mode", ["legacy", "auto", NEWEST])
@pytest.mark.parametrize("transport", ["stdio", "http", "sse"])
def test_python_client(host, monkeypatch, transport, mode):
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    async def session():
        async with python_transport(host, transport) as to, mcp.Client(to, mode=mode) as client:

            async def call_tool(name, arguments):
                return (await client.call_tool(name, arguments)).model_dump(by_alias=True)

            listed = {tool.name for tool in (await client.list_tools()).tools}
            return listed, await use_every_tool(call_tool)

    listed, used = asyncio.run(session())
    assert used == listed


@pytest.mark.parametrize(
    ("name", "mode"),
    [("sdk", None), ("client", "legacy"), ("client", "auto"), ("client", {"pin": NEWEST})],
    ids=["sdk", "legacy", "auto", NEWEST],
)
@pytest.mark.parametrize("transport", ["stdio", "http", "sse"])
def test_typescript_client(host, transport, name, mode):
    node = find_node(20)
    plan = {"name": name, "mode": mode, "transport": transport, "launch": launch_parameters(host)}
    if transport != "stdio":
        web = WebServer(host)
        plan |= {"url": web.url + PATHS[transport], "headers": web.credentials}
    source = (PROBES / "typescript_client.mjs").read_text()
    client = host.spawn_as_tester(
        [node, "--input-type=module", "--eval", source, json.dumps(plan)],
        cwd=NPM_PREFIX,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )

    def answer():
        line = client.stdout.readline()
        assert line, "the client has ended: see its stderr"
        return json.loads(line)

    async def call_tool(name, arguments):
        print(json.dumps({"name": name, "arguments": arguments}), file=client.stdin, flush=True)
        return answer()

    listed = {tool["name"] for tool in answer()["tools"]}
    assert asyncio.run(use_every_tool(call_tool)) == listed
    client.stdin.close()
    assert client.wait(PATIENCE) == 0
