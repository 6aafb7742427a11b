"""`-v`, `TIDEYARD_LOG`, a server's lines about its sandboxes, and progress."""

import fcntl
import io
import os
import re
import socket

import pytest
from e2b import Sandbox

from harness.client import Client
from harness.e2b import E2bServer
from harness.host import DEFAULT_REVISION, TIDEYARD_FAILED
from harness.index import wheel
from harness.lab import API, allow, curl
from harness.terminal import Terminal
from harness.wrap import logged, wrap_argv, wrapped

pytestmark = pytest.mark.only_as("user")
CANARY = "Canary-7f3a9c"
TIME = r"[\d.]+[nµm]?s"
EVERYTHING = pytest.mark.parametrize(
    ("flags", "env"), [(["-vv"], {}), ([], {"TIDEYARD_LOG": "trace"})], ids=["flag", "variable"]
)


def lines(log):
    return re.findall(r"^tideyard: sandbox sb[0-9a-f]{6}: (.*)$", log, re.MULTILINE)


def assert_has(log, *patterns):
    for pattern in patterns:
        assert any(re.fullmatch(pattern, line) for line in lines(log)), f"{pattern} not in {log}"


def test_run_says_nothing_by_default(host):
    assert host.inside(["true"]).err == ""


@pytest.mark.portable
def test_verbose_shows_steps_and_commands_on_stderr(host):
    result = host.inside(["sh", "-c", "echo out; exit 3"], "-v")
    assert (result.code, result.out) == (3, "out\n")
    assert_has(
        result.err,
        *(f"{step} took {TIME}" for step in ("plan", "back end", "handshake and proof")),
        "command 1: sh -c echo out; exit 3",
        f"command 1 exited with 3 after {TIME}",
        "ended: it was closed",
    )
    assert "mount: " not in result.err


def test_twice_adds_mounts_and_native_steps(host):
    log = host.inside(["true"], "-vv").err
    assert_has(log, rf"mount: \S+ from {host.workspace} \(Write\)", "step: load the seccomp filter")


def test_flag_goes_before_or_after_the_commands_name(host):
    assert_has(host.tideyard("-v", "run", "true").err, "command 1: true")
    assert host.tideyard("-v", "run", "--no-such-flag").code == TIDEYARD_FAILED
    result = host.tideyard("run", "echo", "-v")
    assert (result.ok(), result.err) == ("-v", "")
    assert "mcpServers" in host.outside(wrap_argv(host, "-v", "--print-config")).ok()


@pytest.mark.needs("curl")
def test_network_decisions_alone(host, lab):
    lab.site(API)
    host.env["TIDEYARD_LOG"] = "network=debug"
    result = host.inside(curl(f"http://{API}/", "http://other.example.test/"), *allow(API))
    allowed, *denied = lines(result.err)
    assert allowed == f"allowed {API}:80"
    assert set(denied) == {"denied other.example.test: it is not allowed"}


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("loud", "`loud` is not a level; give off,"),
        ("launch=", "`` is not a level"),
        ("hyper=trace", "`hyper` is not a target; give one of sandbox,"),
    ],
)
def test_bad_variable_is_refused(host, value, cause):
    result = host.tideyard("run", "true", env={"TIDEYARD_LOG": value})
    assert result.code == TIDEYARD_FAILED
    assert result.err.startswith(f"tideyard: TIDEYARD_LOG: {cause}")


def test_lines_are_printable(host):
    log = host.inside(["true", "\x1b[2J\ntideyard: forged"], "-v").err
    assert_has(log, re.escape(r"command 1: true \u{1b}[2J\ntideyard: forged"))


@EVERYTHING
def test_run_shows_no_secret(host, flags, env):
    command = ["true", CANARY, "https://me:url-password@a.test/x", "own-token"]
    env = env | {"SOME_TOKEN": "own-token"}
    log = host.inside(command, f"--env=A={CANARY}", *flags, env=env).err
    assert_has(log, re.escape("command 1: true [redacted] https://[redacted]@a.test/x [redacted]"))
    assert not re.search(f"{CANARY}|url-password|own-token", log, re.IGNORECASE)


@pytest.mark.parametrize(
    ("variable", "word", "shown"),
    [
        ("MODE=prod", "ghp_prodAAAABBBB", "[redacted]"),
        ("A=BBBB-tail", "ghp_prodAAAABBBB-tail", "[redacted]"),
        ("A=1", "https://me:ab/cd@a.test/", "https://[redacted]@a.test/"),
        ("A=1", "https://a.test/@scope", "https://a.test/@scope"),
        ("DB=postgres://me:db-word@a.test/db", "db-word", "[redacted]"),
        ("A=1", "proxy-word", "[redacted]"),
    ],
)
def test_no_part_of_a_secret_is_left(host, variable, word, shown):
    env = {"GH_TOKEN": "ghp_prodAAAABBBB", "HTTPS_PROXY": "http://me:proxy-word@127.0.0.1:1"}
    log = host.inside(["true", word], f"--env={variable}", "-v", env=env).err
    assert_has(log, re.escape(f"command 1: true {shown}"))


def test_engines_address_is_shown_without_its_password(host):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        env = {"DOCKER_HOST": f"tcp://me:{CANARY}@{address}"}
        log = host.tideyard("run", "-v", "--backend", "docker", "--", "true", env=env).err
    assert f"tcp://{address}, which DOCKER_HOST names: Connection refused" in log
    assert CANARY not in log


@EVERYTHING
@pytest.mark.needs("curl")
def test_mcp_shows_no_secret(host, lab, flags, env):
    server = host.mcp(f"--env=A={CANARY}", *flags, env=env)
    server.run(f"echo {CANARY} one-call; curl -s http://$A.example.test/", env={"B": "one-call"})
    server.call("write_file", path="file", content=CANARY)
    assert server.close() == 0
    logged(server, "ended: ")
    assert_has(server.log, r"denied \[redacted\]\.example\.test.*", r".*echo (\[redacted\].){2}.*")
    assert not re.search(f"{CANARY}|one-call", server.log, re.IGNORECASE)


@EVERYTHING
def test_serve_shows_no_secret(host, flags, env):
    host.env |= env
    token = "e2b_" + "5a" * 20
    api = E2bServer(host, *flags, token=token)
    sandbox = Sandbox.create(envs={"A": CANARY})
    sandbox.commands.run(f"echo {CANARY} {token} {sandbox.sandbox_id}")
    sandbox.kill()
    logged(api, f"sandbox {sandbox.sandbox_id[:8]}: ended: ")
    assert_has(api.log, r".*echo( \[redacted\]){3}")
    assert not re.search(f"{CANARY}|{token}|{sandbox.sandbox_id}", api.log, re.IGNORECASE)


@pytest.mark.parametrize(
    ("start", "reason"),
    [(lambda host: host.mcp(), "Tideyard is shutting down"), (wrapped, "it was closed")],
    ids=["mcp", "wrap"],
)
def test_server_logs_start_and_end_by_default(host, start, reason):
    server = start(host)
    assert server.close() == 0
    logged(server, "ended: ")
    assert lines(server.log) == ["started on native", f"ended: {reason}"]


def test_server_goes_on_while_its_stderr_is_full(host):
    reader, writer = os.pipe()
    host.callback(os.close, reader)
    host.callback(os.close, writer)
    size = fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)
    os.write(writer, bytes(size))
    process = host.spawn(host.mcp_argv("-v"), stderr=writer)
    process.stderr = io.BytesIO()
    server = host.enter_context(Client(process, DEFAULT_REVISION))
    server.greet()
    assert server.output("echo alive").strip() == "alive"
    assert os.read(reader, size) == bytes(size)
    server.run("true")
    assert re.match(rb"tideyard: warning: stderr was full, so \d+ lines", os.read(reader, size))


def test_spinner_gives_way_to_lines_and_is_gone_before_the_command(host):
    name, content = wheel("pebble")
    host.write(host.elsewhere / name, content)
    host.env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(host.elsewhere)}
    terminal = Terminal(host).start(host.run_argv(["pebble"], "--package=pebble", "-v"))
    terminal.expect(r"tideyard: [-\\|/] installing pebble")
    terminal.expect(r"pebble 1\.0\r*\n")
    assert terminal.wait() == 0
    left = [row.rpartition("\x1b[2K")[2] for row in terminal.screen.split("\n")]
    assert [row for row in left if re.search(r"tideyard: [-\\|/] ", row)] == []
    assert any("packages took" in row for row in left)
