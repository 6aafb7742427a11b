"""Commands and files as `root`, and as the accounts of an image."""

import asyncio

import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    PtySize,
    Sandbox,
    SandboxException,
    TimeoutException,
)
from e2b_code_interpreter import Sandbox as Interpreter

from harness.accounts import with_a_range, with_ids
from harness.e2b import E2bServer, failure, out
from harness.e2b_templates import BASE_IMAGE, serve_with_base_image
from harness.observe import Sleeper, wait_until

HOMES = {"user": "/home/user", "root": "/root", "db": "/var/db"}


@pytest.fixture
def api(host, ids):
    return serve_with_base_image(host, f"--image={BASE_IMAGE}", "--allow-root")


@with_a_range
def test_commands(api):
    sandbox = Sandbox.create()
    for user, home in HOMES.items():
        assert out(sandbox, "echo $(whoami) $USER $HOME $PWD", user=user) == (
            f"{user} {user} {home} {home}"
        )
        scripts = ["exit 3", "nonesuch", "/etc", "kill -9 $$"]
        assert [failure(sandbox, it, user=user).exit_code for it in scripts] == [3, 127, 126, -1]
        sleeper = Sleeper()
        running = sandbox.commands.run(f"cat; {sleeper}", user=user, background=True, stdin=True)
        running.close_stdin()
        sleeper.wait_started()
        assert running.kill()
        with pytest.raises(TimeoutException):
            sandbox.commands.run(str(sleeper), user=user, timeout=0.1)
        sleeper.assert_gone()
        terminal, shown = sandbox.pty.create(PtySize(24, 80), user=user), []
        sandbox.pty.send_stdin(terminal.pid, b"echo is-$(whoami); exit\n")
        terminal.wait(on_pty=shown.append)
        assert f"is-{user}".encode() in b"".join(shown)
    assert out(sandbox, "id -Gn", user="db") == "db keys"
    out(sandbox, "echo ann:*:71:71::/code:/bin/sh >> /etc/passwd; mkdir /code", user="root")
    assert out(sandbox, "pwd", user="ann") == "/code"


@with_a_range
def test_files(api):
    sandbox = Sandbox.create()
    files = sandbox.files
    for user, home in HOMES.items():
        assert files.make_dir("made", user=user)
        watcher = files.watch_dir("made", user=user)
        assert files.write("made/deep/a", user, user=user).path == f"{home}/made/deep/a"
        assert wait_until(watcher.get_new_events, "an event")[0].name == "deep"
        files.rename("made/deep/a", "~/made/b", user=user)
        found = [files.get_info("made", user=user), *files.list("made", user=user)]
        assert [(it.owner, it.group) for it in found] == [(user, user)] * 3
        assert files.read("made/b", user=user) == user
        url = sandbox.download_url("made/b", user=user).removeprefix(api.url)
        assert api.fetch("GET", url).text == user
        files.remove("made", user=user)
        assert not files.exists("made", user=user)

    assert files.read("/var/db/rows", user="root") == files.read("rows", user="db") == "rows\n"
    assert files.read("/var/db/rows") == "rows\n"
    with pytest.raises(SandboxException, match=r"(?i)permission denied"):
        files.read("/root/notes", user="db")
    for act in files.remove, lambda it, user: files.write(it, "", user=user):
        with pytest.raises(SandboxException, match=r"(?i)permission denied"):
            act("/etc/passwd", user="db")
    for act in sandbox.commands.run, files.read, files.list:
        with pytest.raises(AuthenticationException, match="invalid username: 'ghost'"):
            act("/etc", user="ghost")


@with_ids("one")
def test_with_one_id_there_is_root_and_no_other_account(api):
    sandbox = Sandbox.create()
    assert out(sandbox, "echo $(whoami) $PWD", user="root") == "root /root"
    assert out(sandbox, "pwd") == "/home/user"
    with pytest.raises(SandboxException, match="subordinate ids"):
        sandbox.commands.run("true", user="db")


@with_ids("subordinate")
def test_async_client(api):
    async def run():
        sandbox = await AsyncSandbox.create()
        await sandbox.files.write("note", "text", user="db")
        result = await sandbox.commands.run("stat -c %U /var/db/note", user="root")
        assert result.stdout == "db\n"
        with pytest.raises(AuthenticationException):
            await sandbox.files.read("note", user="ghost")

    asyncio.run(run())


@with_ids("subordinate")
def test_cells_are_roots_on_an_image(api):
    sandbox = Interpreter.create("base")

    def said(code, **options):
        return "".join(sandbox.run_code(code, language="bash", **options).logs.stdout).strip()

    assert (
        said("echo $(whoami) $HOME $PWD $PYTHONUSERBASE")
        == "root /root /home/user /home/user/.local"
    )
    said("umask 77; mkdir /data; echo made > /data/a; KEPT=yes")
    assert sandbox.files.read("/data/a") == "made\n"
    assert [it.owner for it in sandbox.files.list("/data")] == ["root"]
    with pytest.raises(TimeoutException):
        said("sleep 99", timeout=0.3)
    assert (said("echo $KEPT"), out(sandbox, "whoami")) == ("yes", "user")


@with_ids("subordinate")
def test_cells_are_the_users_on_the_hosts_root(host, ids):
    E2bServer(host, "--allow-root")
    assert Interpreter.create("base").run_code("id -un", language="bash").logs.stdout == ["user\n"]


@with_a_range
def test_temporary_directories_are_roots_also_after_a_cold_start(api):
    sandbox = Sandbox.create()
    show = "stat -c '%U %a' /tmp /var/tmp; cat /var/tmp/mine"
    out(sandbox, "echo kept > /var/tmp/mine")
    assert out(sandbox, show) == "root 1777\nroot 1777\nkept"
    sandbox.pause(mode="filesystem")
    assert out(sandbox.connect(), show) == "root 1777\nroot 1777\nkept"


@with_ids("subordinate")
def test_a_tmp_that_root_has_closed_is_open_again_under_a_server_without_root(api):
    sandbox = Sandbox.create()
    out(sandbox, "chmod 700 /tmp", user="root")
    api.restart(f"--image={BASE_IMAGE}")
    assert out(sandbox.connect(), "touch /tmp/new; stat -c %a /tmp") == "1777"
