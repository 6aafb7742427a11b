"""Whole sessions, as an agent would have them."""

import asyncio

import mcp
import pytest

from harness.client import REFUSALS
from harness.repos import AUTHOR, git, last_commit, make_repository

MAKEFILE = "check: answer\n\ttest $$(./answer) = 42\n"
PROGRAM = '#include <stdio.h>\nint main(void) { printf("%d\\n", 6 * 9); }\n'


@pytest.mark.needs("cc", "make", "curl")
def test_agent_fixes_builds_commits_and_serves_a_project(host, canary):
    host.write("Makefile", MAKEFILE)
    host.write("answer.c", PROGRAM)
    host.write(".gitignore", "/answer\n")
    make_repository(host, host.workspace)
    server = host.mcp()

    assert server.run("make check")["exit_code"] == 2
    assert "6 * 9" in server.call("read_file", path="answer.c")["content"]
    server.call("edit_file", path="answer.c", old_text="6 * 9", new_text="6 * 7")
    server.output("make -B check")
    server.call("write_file", path="site/index.html", content="<p>42</p>")
    server.output("git add -A && git commit -m 'Fix the answer'")

    dev_server = server.start("python3 -u -m http.server 8000", cwd="site")
    server.expect(dev_server, "Serving HTTP")
    assert server.output("curl -sS localhost:8000") == "<p>42</p>"
    server.expect(dev_server, '"GET / HTTP/1.1" 200')
    assert server.call("stop_process", process_id=dev_server)["status"] == "stopped"
    assert server.run("curl -sS localhost:8000")["exit_code"] == 7

    assert server.error("read_file", path=str(canary.path)).code in REFUSALS
    assert server.run(f"echo x > {canary.path}")["exit_code"] == 1
    assert server.close() == 0
    assert canary.intact
    assert last_commit(host) == f"Fix the answer by {AUTHOR}"
    assert git(host, "status", "--porcelain") == ""


async def use_every_tool(client):
    """Returns the names of the tools that it called."""
    used = set()

    async def call(name, **arguments):
        used.add(name)
        result = await client.call_tool(name, arguments)
        assert not result.is_error, result.content
        return result.structured_content

    assert (await call("workspace_info"))["backend"] == "native"
    await call("make_directory", path="notes")
    await call("write_file", path="notes/a.txt", content="draft")
    await call("edit_file", path="notes/a.txt", old_text="draft", new_text="final")
    assert (await call("read_file", path="notes/a.txt"))["content"] == "final"
    assert (await call("run_command", command="cat a.txt", cwd="notes"))["output"] == "final"
    await call("remove_path", path="notes", recursive=True)
    assert (await call("list_directory"))["entries"] == []

    process = {"process_id": (await call("start_process", command="cat"))["process_id"]}
    await call("send_input", **process, text="echo")
    assert (await call("read_output", **process, wait_seconds=30))["output"] == "echo"
    assert any(entry["running"] for entry in (await call("list_processes"))["processes"])
    assert (await call("stop_process", **process))["status"] == "stopped"
    assert (await call("expose_port", port=8000))["url"].startswith("http://127.0.0.1:")

    failure = await client.call_tool("read_file", {"path": "missing"})
    assert failure.is_error
    assert failure.content[0].text.startswith("not_found: ")
    return used


@pytest.mark.needs("setpriv")
@pytest.mark.parametrize("mode", ["legacy", "auto", "2026-07-28"])
def test_official_python_client_drives_every_tool(host, mode):
    command, *arguments = [*host.user.command_prefix(), *host.mcp_argv()]
    launch = mcp.StdioServerParameters(command=command, args=arguments, env=host.env, cwd="/")

    async def session():
        async with mcp.Client(launch, mode=mode) as client:
            listed = {tool.name for tool in (await client.list_tools()).tools}
            return listed, await use_every_tool(client)

    listed, used = asyncio.run(session())
    assert used == listed
