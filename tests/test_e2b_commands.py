"""Commands and terminals through the E2B SDK."""

import http.client
import json
import os
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    Sandbox,
    SandboxException,
    SandboxNotRunningException,
    TimeoutException,
)

from harness.e2b import E2bServer, failure, out
from harness.observe import Sleeper, peak_memory, wait_until

pytest_plugins = ["harness.e2b"]
pytestmark = pytest.mark.only_as("user")


def call(api, sandbox, method, body, **headers):
    headers["X-Access-Token"] = sandbox._envd_access_token
    return api.visit(sandbox, 49983, f"/process.Process/{method}", "POST", body, headers)


def read_until(terminal, text):
    seen = b""
    for _, _, data in terminal:
        seen += data
        if text in seen:
            return seen
    raise AssertionError(seen)


@pytest.mark.portable
def test_output_exit_code_and_environment(sandbox):
    lines = []
    result = sandbox.commands.run("echo out; echo err >&2", on_stdout=lines.append)
    assert (result.stdout, result.stderr, result.exit_code) == ("out\n", "err\n", 0)
    assert (lines, result.error) == (["out\n"], None)
    failed = failure(sandbox, "echo no >&2; exit 3")
    assert (failed.exit_code, failed.stderr, failed.error) == (3, "no\n", "exit status 3")
    assert failure(sandbox, "nonesuch").exit_code == 127
    assert out(sandbox, "echo $A", envs={"A": "'$b"}) == "'$b"
    assert out(sandbox, "echo -$A-; cat") == "--"
    assert out(sandbox, r"printf '\342\202'; sleep .1; printf '\254\342'") == "€\ufffd"
    assert out(sandbox, "echo $0", shell=["/bin/sh", "-c"]) == "/bin/sh"
    assert out(sandbox, "python -c 'print(1)'") == "1"


def test_a_command_may_be_longer_than_one_argument(sandbox):
    text = '€ $1 \\ `x` " ${2}\n' * 70_000
    script = f"cat <<'END'\n{text}END\necho $# $0 $LINENO; exit 3"
    done = failure(sandbox, script)
    assert (done.exit_code, done.stderr) == (3, "")
    assert done.stdout == f"{text}0 /bin/bash 70003\n"
    for length in (128 << 10) - 1, 128 << 10:
        for shell in None, ["/bin/sh", "-c"]:
            assert out(sandbox, "echo $# #".ljust(length, "x"), shell=shell) == "0"
    with pytest.raises(InvalidArgumentException, match="write it to a file"):
        sandbox.commands.run("#" * (7 << 20))


def test_login_shell_keeps_the_operators_path(host):
    tools = host.mkdir(host.elsewhere / "bin")
    host.write(tools / "greet", "#!/bin/sh\necho hello\n", 0o755)
    E2bServer(host, f"--readable-root={tools}", f"--env=PATH={tools}:/usr/bin:/bin")
    assert out(Sandbox.create(), "greet") == "hello"


def test_working_directory(sandbox):
    sandbox.files.make_dir("sub")
    for cwd, expected in ("sub", "/home/user/sub"), ("~/sub", "/home/user/sub"), ("/tmp", "/tmp"):
        assert out(sandbox, "pwd", cwd=cwd) == expected
    for cwd in "missing", "/missing":
        with pytest.raises(InvalidArgumentException, match="missing' does not exist"):
            sandbox.commands.run("pwd", cwd=cwd)
    with pytest.raises(InvalidArgumentException, match="not found"):
        sandbox.commands.run("pwd", shell=["/bin/nonesuch"])


def test_root_needs_the_flag_and_other_users_do_not_exist(sandbox):
    assert out(sandbox, "whoami", user="user") == "user"
    assert "--allow-root" in failure(sandbox, "sudo true").stderr
    assert "can be written" in failure(sandbox, "touch /usr/mine").stderr
    for act in sandbox.commands.run, sandbox.files.read, sandbox.files.list:
        with pytest.raises(SandboxException, match="--allow-root"):
            act("/tmp", user="root")
        with pytest.raises(AuthenticationException, match="nobody"):
            act("/tmp", user="nobody")


def test_timeout_kills_the_whole_tree(sandbox):
    sleeper = Sleeper()
    with pytest.raises(TimeoutException):
        sandbox.commands.run(f"setsid {sleeper} & {sleeper}", timeout=1)
    sleeper.assert_gone()
    wait_until(lambda: not sandbox.commands.list(), "an empty list")


def test_what_is_left_in_the_background_outlives_the_command_and_its_timeout(sandbox):
    sleeper = Sleeper()
    assert out(sandbox, f"{sleeper} >&- 2>&- & echo hi", timeout=2) == "hi"
    with pytest.raises(TimeoutException):
        sandbox.commands.run(f"{sleeper} &", timeout=2)
    wait_until(lambda: sandbox.commands.list() == [], "the end of the wait for its output")
    assert len(sleeper.pids()) == 2
    sandbox.kill()
    sleeper.assert_gone()


@pytest.mark.portable
def test_a_command_ends_when_its_children_have_closed_its_output(sandbox):
    sleeper = Sleeper()
    late = f"(sleep 0.5; echo late; exec >&-; sleep 0.2; echo later >&2; exec {sleeper} 2>&-) &"
    result = failure(sandbox, f"{late} echo first; exit 3")
    assert (result.stdout, result.stderr, result.exit_code) == ("first\nlate\n", "later\n", 3)
    sleeper.wait_started()


def test_a_command_whose_child_holds_its_output_is_listed_and_can_be_killed(sandbox):
    sleeper = Sleeper()
    command = sandbox.commands.run(f"setsid {sleeper} &", background=True)
    sleeper.wait_started()
    sandbox.commands.run(f"while kill -0 {command.pid}; do sleep 0.01; done")
    assert [it.pid for it in sandbox.commands.list()] == [command.pid]
    assert (command.kill(), command.wait().exit_code) == (True, 0)
    sleeper.assert_gone()


@pytest.mark.portable
def test_background_list_and_kill(sandbox):
    command = sandbox.commands.run("sleep 99; true", background=True, envs={"A": "b"}, cwd="/tmp")
    (info,) = sandbox.commands.list()
    assert (info.pid, info.cmd, info.args[-1]) == (command.pid, "/bin/bash", "sleep 99; true")
    assert (info.envs, info.cwd) == ({"A": "b"}, "/tmp")
    sandbox.commands.run(f"kill -0 {command.pid}")
    assert command.kill() is True
    failure(sandbox, f"kill -0 {command.pid}")
    with pytest.raises(CommandExitException) as killed:
        command.wait()
    assert (killed.value.exit_code, killed.value.error) == (-1, "signal: killed")
    assert (sandbox.commands.kill(command.pid), sandbox.commands.list()) == (False, [])
    with pytest.raises(NotFoundException):
        sandbox.commands.connect(command.pid)


def test_sigterm_can_be_handled(api, sandbox):
    script = "trap 'echo bye; exit 0' TERM; echo ready; sleep 99 & wait"
    command = sandbox.commands.run(script, background=True)
    next(iter(command))
    request = {"process": {"pid": command.pid}, "signal": "SIGNAL_SIGTERM"}
    assert call(api, sandbox, "SendSignal", request).status == 200
    assert command.wait().stdout == "ready\nbye\n"


def test_reconnecting_from_other_clients(sandbox):
    command = sandbox.commands.run("cat", background=True, stdin=True)
    command.disconnect()
    readers = [Sandbox.connect(sandbox.sandbox_id).commands.connect(command.pid) for _ in "ab"]
    readers[0].send_stdin("one ")
    sandbox.commands.stream_input(command.pid, ["two ", b"three"])
    readers[1].close_stdin()
    assert [it.wait().stdout for it in readers] == ["one two three"] * 2


def test_stdin_is_bulky_binary_and_only_there_if_asked_for(sandbox):
    counter = sandbox.commands.run("wc -c", background=True, stdin=True)
    counter.send_stdin(bytes(range(256)) * 8192)
    counter.close_stdin()
    assert counter.wait().stdout == f"{2 << 20}\n"
    deaf = sandbox.commands.run("sleep 99", background=True)
    with pytest.raises(SandboxException, match="stdin is not enabled"):
        deaf.send_stdin("a")
    with pytest.raises(NotFoundException):
        sandbox.commands.send_stdin(999999, "a")
    with pytest.raises(NotFoundException):
        sandbox.commands.stream_input(999999, ["a"])

    blocked = sandbox.commands.run("sleep 99", background=True, stdin=True)
    with pytest.raises(TimeoutException):
        blocked.send_stdin(bytes(1 << 20), request_timeout=1)
    assert blocked.kill()


def test_connection_can_be_used_again_after_a_refusal_that_came_before_the_body(api, sandbox):
    connection = api.connect()
    head = f"POST /files HTTP/1.1\r\nHost: {sandbox.get_host(49983)}\r\nContent-Length: 2\r\n\r\n"
    for _ in range(2):
        connection.sendall(head.encode())
        response = http.client.HTTPResponse(connection)
        response.begin()
        assert (response.status, b"missing signature" in response.read()) == (401, True)
        connection.sendall(b"{}")


def test_flood_of_output_leaves_the_servers_memory_flat(api, sandbox):
    assert len(sandbox.commands.run("head -c 5M /dev/zero").stdout) == 5 << 20
    before = peak_memory(api.process.pid)
    unread = sandbox.commands.run("yes", background=True)
    sandbox.commands.run("head -c 200M /dev/zero; touch over", background=True).disconnect()
    wait_until(lambda: sandbox.files.exists("over"), "output that nobody wants to pass")
    assert peak_memory(api.process.pid) - before < 20 << 20
    assert unread.kill()


def test_floods_and_uploads_that_take_turns_arrive_whole_and_in_order(sandbox):
    def echo(box):
        text = os.urandom(1 << 20).hex()
        box.files.write("text", text)
        return box.commands.run("cat text").stdout == text

    # Its output is not read, which must hold up nobody else.
    unread = sandbox.commands.run("yes", background=True)
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(echo, [sandbox, Sandbox.create(), Sandbox.create()])) == [True] * 3
    assert unread.kill()


@pytest.mark.parametrize("flags", [[], ["--allow-host=a.test"]], ids=["offline", "online"])
@pytest.mark.parametrize("end", [Sandbox.kill, lambda id: Sandbox.set_timeout(id, 0)], ids="kt")
def test_command_hears_of_its_sandboxs_end(host, flags, end):
    E2bServer(host, *flags)
    sandbox = Sandbox.create()
    command = sandbox.commands.run("sleep 99", background=True)
    end(sandbox.sandbox_id)
    with pytest.raises(SandboxNotRunningException, match="killed or reached its end of life") as e:
        command.wait()
    # SDK 2.45 does not ask whether the sandbox is there, and shows only the server's own words.
    assert "sandbox was killed or reached its end of life" in e.value.__cause__.message


def test_tags_keepalives_and_malformed_calls(api, sandbox):
    start = json.dumps({"process": {"cmd": "sleep", "args": ["2.5"]}, "tag": "nap"}).encode()
    framed = struct.pack(">BI", 0, len(start)) + start
    headers = {
        "Host": sandbox.get_host(49983),
        "X-Access-Token": sandbox._envd_access_token,
        "Content-Type": "application/connect+json",
        "Keepalive-Ping-Interval": "1",
    }
    stream = api.send("POST", "/process.Process/Start", framed, headers).getresponse()
    assert call(api, sandbox, "CloseStdin", {"process": {"tag": "nap"}}).status == 200
    assert b'{"event":{"keepalive":{}}}' in stream.read()

    for body in framed[:-1], framed * 2, b"\0\0\0\0\1x", b"\0\x7f\0\0\0":
        reply = api.send("POST", "/process.Process/Start", body, headers).getresponse().read()
        assert json.loads(reply[5:])["error"]["code"] == "invalid_argument"
    assert call(api, sandbox, "SendSignal", {}).status == 400
    assert call(api, sandbox, "Nonesuch", {}).status == 501
    assert call(api, sandbox, "List", "", **{"Content-Type": "application/proto"}).status == 415


@pytest.mark.portable
def test_terminal_is_sized_resized_rejoined_and_left(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80), envs={"A": "b"}, cwd="/tmp")
    sandbox.pty.send_stdin(terminal.pid, b"echo $A $PWD $TERM $(stty size)\n")
    read_until(terminal, b"b /tmp xterm-256color 24 80")
    terminal.disconnect()
    again = sandbox.pty.connect(terminal.pid)
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    sandbox.pty.stream_input(terminal.pid, [b"stty size\n", b"exit 4\n"])
    seen = []
    with pytest.raises(CommandExitException) as left:
        again.wait(on_pty=seen.append)
    assert (left.value.exit_code, b"30 100" in b"".join(seen)) == (4, True)


def test_terminals_job_survives_a_pause_and_ends_on_ctrl_c(sandbox):
    sleeper, terminal = Sleeper(), sandbox.pty.create(PtySize(rows=24, cols=80))
    sandbox.pty.send_stdin(terminal.pid, f"{sleeper}\n".encode())
    sleeper.wait_started()
    sandbox.pause()
    sandbox.connect()
    sandbox.pty.send_stdin(terminal.pid, b"\x03")
    sleeper.assert_gone()
    with pytest.raises(SandboxException, match="terminal"):
        sandbox.commands.close_stdin(terminal.pid)
    assert (sandbox.pty.kill(terminal.pid), sandbox.pty.kill(terminal.pid)) == (True, False)


@pytest.mark.needs("git")
def test_sdks_git_helpers(sandbox):
    sandbox.git.init("repo")
    sandbox.files.write("repo/a", "a")
    sandbox.git.add("repo")
    sandbox.git.commit("repo", "First", author_name="A", author_email="a@example.test")
    assert sandbox.git.status("repo").is_clean


@pytest.mark.only_on("docker", "podman", "podman-rootless", "image", "image-root")
def test_root_and_sudo_work_where_the_operator_allows_them(host):
    E2bServer(host, "--allow-root")
    sandbox = Sandbox.create()
    assert out(sandbox, "echo $(whoami) $HOME $PWD", user="root") == "root /root /root"
    # Under a rootless engine only uid 0 writes the user's files, so every command has that uid.
    plain = "root" if host.backend.id == "podman-rootless" else "user"
    assert out(sandbox, "echo $(whoami) $(sudo whoami)") == f"{plain} root"
    assert sandbox.files.write("note", "text", user="root").path == "/root/note"
    assert sandbox.files.read("note", user="root") == out(sandbox, "cat note", user="root")
    assert sandbox.commands.run("sleep 99", user="root", background=True).kill()
