"""A command that ended in time is not called timed out, however late Tideyard hears of its end."""

import contextlib
import json
import signal
import struct
import time

import pytest
from e2b import Sandbox

from harness.code import value
from harness.e2b import E2bServer
from harness.observe import Sleeper, wait_until

pytestmark = [pytest.mark.portable, pytest.mark.requires("mounts"), pytest.mark.only_as("user")]
LIMIT = 2
WORK = "touch started; until [ -e go ]; do sleep .01; done; echo done; touch ended"


def suspend_past_the_limit(host, process):
    """Has `WORK` end while Tideyard is stopped."""
    wait_until(host.path("started").exists, "the command's start")
    # By then Tideyard has heard of the start, and runs its timer.
    time.sleep(0.2)
    process.send_signal(signal.SIGSTOP)
    with contextlib.ExitStack() as stack:
        stack.callback(process.send_signal, signal.SIGCONT)
        host.write("go", "")
        wait_until(host.path("ended").exists, "the command's end")
        time.sleep(LIMIT)


def test_command_and_what_it_left_running(host, server):
    sleeper = Sleeper()
    server.output("true")
    call = server.begin("run_command", {"command": f"{sleeper} & {WORK}", "timeout_seconds": LIMIT})
    suspend_past_the_limit(host, server.process)
    result = call.data()
    assert (result["exit_code"], result.get("killed"), result["output"]) == (0, None, "done\n")
    server.output("sleep .1")
    assert len(sleeper.pids()) == 1


def test_cell(host, server):
    value(server, "import os")
    code = f"os.system({WORK!r})"
    call = server.begin("run_code", {"code": code, "timeout_seconds": LIMIT})
    suspend_past_the_limit(host, server.process)
    result = call.data()
    assert (result.get("killed"), result["error"], result["result"]) == (None, None, "0")


def test_run(host):
    process = host.spawn(host.run_argv(WORK, f"--timeout={LIMIT}"))
    suspend_past_the_limit(host, process)
    assert (process.communicate(), process.returncode) == ((b"done\n", b""), 0)


@pytest.mark.only_on("user", "docker", "podman", "podman-rootless")
def test_run_whose_output_is_read_late(host):
    # Without namespaces, as in a container, the output passes through Tideyard.
    flags = ["--isolation=landlock"] if host.backend.is_plain else []
    work = "head -c 300000 /dev/zero; touch ended"
    process = host.spawn(host.run_argv(work, f"--timeout={LIMIT}", *flags))
    wait_until(host.path("ended").exists, "the command's end")
    time.sleep(LIMIT + 2)
    stdout, stderr = process.communicate()
    assert (len(stdout), stderr, process.returncode) == (300000, b"", 0)


@pytest.mark.requires("native")
def test_e2b_command(host):
    api = E2bServer(host, "--writable-root", host.workspace)
    sandbox = Sandbox.create()
    # The SDK would give up by itself, so only the server is told of the limit.
    process = {"cmd": "bash", "args": ["-c", WORK], "cwd": str(host.workspace)}
    start = json.dumps({"process": process}).encode()
    headers = {
        "Host": sandbox.get_host(49983),
        "X-Access-Token": sandbox._envd_access_token,
        "Content-Type": "application/connect+json",
        "Connect-Timeout-Ms": str(LIMIT * 1000),
    }
    framed = struct.pack(">BI", 0, len(start)) + start
    stream = api.send("POST", "/process.Process/Start", framed, headers).getresponse()
    suspend_past_the_limit(host, api.process)
    frames = stream.read()
    assert b'"exited":true' in frames
    assert b"deadline_exceeded" not in frames
