"""The other official clients: Python's asynchronous one, and JavaScript's."""

import asyncio

import pytest
from e2b import (
    CommandExitException,
    FileNotFoundException,
    NotFoundException,
    PtySize,
    SandboxNotFoundException,
    SandboxNotRunningException,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)
from e2b_code_interpreter import AsyncSandbox

from harness.e2b import run_javascript
from harness.observe import PATIENCE

pytest_plugins = ["harness.e2b"]
pytestmark = pytest.mark.only_as("user")


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.01)


async def lifecycle(sandbox):
    await sandbox.set_timeout(77)
    assert (await sandbox.get_info()).metadata == {"a": "b c"}
    assert (await sandbox.get_metrics())[-1].mem_total == 2 << 30
    await sandbox.update_network({"allow_internet_access": False})
    assert (await sandbox.pause(), await sandbox.is_running()) == (True, False)
    query = SandboxQuery(metadata={"a": "b c"}, state=[SandboxState.PAUSED])
    (found,) = await AsyncSandbox.list(query).next_items()
    again = await AsyncSandbox.connect(found.sandbox_id)
    running = await again.commands.run("sleep 99", background=True)
    assert (await sandbox.kill(), await sandbox.kill()) == (True, False)
    with pytest.raises(SandboxNotRunningException):
        await running.wait()
    with pytest.raises(SandboxNotFoundException):
        await sandbox.connect()


async def commands(sandbox):
    results = await asyncio.gather(*(sandbox.commands.run(f"echo {n}") for n in range(20)))
    assert [int(it.stdout) for it in results] == list(range(20))
    with pytest.raises(CommandExitException):
        await sandbox.commands.run("exit 2")
    with pytest.raises(TimeoutException):
        await sandbox.commands.run("sleep 99", timeout=1)
    first = await sandbox.commands.run("cat", background=True, stdin=True)
    await first.disconnect()
    assert first.pid in [it.pid for it in await sandbox.commands.list()]
    second = await sandbox.commands.connect(first.pid)
    await second.send_stdin("a")
    await second.close_stdin()
    assert (await second.wait()).stdout == "a"
    assert await sandbox.commands.kill(first.pid) is False
    with pytest.raises(NotFoundException):
        await sandbox.commands.connect(first.pid)


async def terminal(sandbox):
    seen = bytearray()
    shell = await sandbox.pty.create(PtySize(rows=24, cols=80), on_data=lambda _: None)
    await shell.disconnect()
    await sandbox.pty.connect(shell.pid, on_data=seen.extend)
    await sandbox.pty.resize(shell.pid, PtySize(rows=30, cols=100))
    await sandbox.pty.send_stdin(shell.pid, b"stty size\n")
    await until(lambda: b"30 100" in seen)
    assert await sandbox.pty.kill(shell.pid)


async def files(sandbox):
    async def pieces():
        yield b"one "
        yield b"two"

    files, events = sandbox.files, []
    assert await files.make_dir("w")
    watch = await files.watch_dir("w", events.append, recursive=True, include_entry=True)
    await files.write("w/in/a", pieces(), gzip=True)
    await until(lambda: any(it.name == "in/a" and it.entry for it in events))
    await watch.stop()
    await files.write_files([{"path": "w/b", "data": "b"}, {"path": "w/c", "data": b"c"}])
    assert (await files.rename("w/in/a", "w/a")).size == 7
    assert [it async for it in await files.read("w/a", format="stream")] == [b"one two"]
    await files.remove("w/in")
    assert [it.name for it in await files.list("w")] == ["a", "b", "c"]
    assert ((await files.get_info("w/b")).size, await files.exists("w/in")) == (1, False)
    with pytest.raises(FileNotFoundException):
        await files.read("w/in")
    with pytest.raises(FileNotFoundException):
        await files.watch_dir("w/in", events.append)


async def code(sandbox):
    context = await sandbox.create_code_context()
    await sandbox.run_code("x = 1", context=context)
    cells = await asyncio.gather(*(sandbox.run_code("x += 1; x", context=context) for _ in "abc"))
    assert sorted(it.text for it in cells) == ["2", "3", "4"]
    await sandbox.restart_code_context(context)
    assert (await sandbox.run_code("x", context=context)).error.name == "NameError"
    await sandbox.remove_code_context(context)
    assert context not in await sandbox.list_code_contexts()
    assert (await sandbox.run_code("echo a", language="bash")).logs.stdout == ["a\n"]
    await sandbox.run_code("let n = 0", language="js")
    cells = await asyncio.gather(*(sandbox.run_code("await ++n", language="js") for _ in "ab"))
    assert sorted(it.text for it in cells) == ["1", "2"]
    with pytest.raises(TimeoutException):
        await sandbox.run_code("for (;;);", language="js", timeout=1)
    assert (await sandbox.run_code("throw Error(n)", language="js")).error.value == "2"
    with pytest.raises(NotFoundException, match="no Jupyter kernel for cobol"):
        await sandbox.run_code("1", language="cobol")


@pytest.mark.parametrize("scenario", [lifecycle, commands, terminal, files, code])
def test_asynchronous_python(api, scenario):
    async def run():
        await scenario(await AsyncSandbox.create("base", metadata={"a": "b c"}))

    asyncio.run(run())


def test_javascript(api):
    assert run_javascript(api, "e2b_client") == 7
