"""Making, finding, pausing and ending sandboxes through the E2B SDK."""

import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from e2b import (
    AuthenticationException,
    RateLimitException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxNotRunningException,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)

from harness.e2b import E2bServer, failure, listed, out, stored_files
from harness.observe import Sleeper, children, wait_until

pytest_plugins = ["harness.e2b"]
pytestmark = pytest.mark.only_as("user")
CLOCK = "while :; do date +%s.%N >> times; sleep 0.02; done"


def seconds_left(sandbox):
    return (sandbox.get_info().end_at - datetime.now(UTC)).total_seconds()


def test_start_prints_the_variables_and_the_network_policy(host):
    api = E2bServer(host)
    url = f"http://127.0.0.1:{api.port}"
    assert re.fullmatch("e2b_[0-9a-f]{40}", api.printed.pop("E2B_API_KEY"))
    assert api.printed.pop("E2B_DOMAIN") == f"localhost:{api.port}"
    urls = {name: value for name, value in api.printed.items() if name.startswith("E2B_")}
    assert urls == dict.fromkeys(["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"], url)
    assert "network: off; --allow-host" in api.log

    chosen = E2bServer(host, "--allow-host=a.test", "--network", token="my-own-key")
    assert "network: any public address, a.test" in chosen.log
    assert "my-own-key" not in chosen.log
    assert Sandbox.create().is_running()


@pytest.mark.parametrize("flag", ["--workspace=.", "--publish=8000", "--sandbox-mode=read-only"])
def test_flag_that_cannot_apply_is_refused_by_name(host, flag):
    result = host.tideyard("serve", "--listen=0", flag)
    assert result.code == 2
    assert flag.partition("=")[0] in result.err


def test_key_is_needed_unless_waived(host):
    api = E2bServer(host)
    with pytest.raises(AuthenticationException, match="E2B_API_KEY"):
        Sandbox.create(api_key="e2b_" + "0" * 40)
    assert api.api("GET", "/v2/sandboxes", headers={"X-API-Key": None})[0] == 401
    assert api.fetch("GET", "/healthz", headers={"X-API-Key": None}).status == 200
    for header in {"Host": "evil.test"}, {"Origin": "http://evil.test"}:
        assert api.fetch("GET", "/v2/sandboxes", headers=header).status == 403
    assert listed() == []
    E2bServer(host, "--no-auth")
    assert Sandbox.create(api_key="anything").is_running()


@pytest.mark.portable
def test_create_info_and_kill(api):
    sandbox = Sandbox.create(timeout=100, metadata={"a": "b"}, envs={"NAME": "é b"})
    assert out(sandbox, 'echo "$NAME" $HOME $PWD $(whoami)') == "é b /home/user /home/user user"
    info = Sandbox.get_info(sandbox.sandbox_id)
    assert (info.template_id, info.metadata, info.memory_mb) == ("base", {"a": "b"}, 2048)
    assert info.state == SandboxState.RUNNING
    assert (info.end_at - info.started_at).total_seconds() == pytest.approx(100, abs=1)

    assert sandbox.kill() is True
    assert (sandbox.kill(), sandbox.is_running(), listed()) == (False, False, [])
    with pytest.raises(SandboxNotRunningException):
        sandbox.commands.run("true")
    with pytest.raises(SandboxNotRunningException):
        sandbox.files.read("a")
    for call in sandbox.get_info, sandbox.connect, sandbox.pause, sandbox.get_metrics:
        with pytest.raises(SandboxNotFoundException):
            call()
    with pytest.raises(SandboxNotFoundException):
        sandbox.set_timeout(5)


def test_routes_of_older_sdks(api):
    status, made = api.api("POST", "/sandboxes", {"templateID": "base", "secure": True})
    path = f"/sandboxes/{made['sandboxID']}"
    sandbox = Sandbox.connect(made["sandboxID"], timeout=1)
    assert (status, seconds_left(sandbox) <= 15) == (201, True)
    assert api.api("POST", f"{path}/refreshes", {"duration": 50})[0] == 204
    assert 15 < seconds_left(sandbox) <= 50
    assert api.api("POST", f"{path}/connect", {"timeout": 60})[0] == 200
    assert len(api.api("GET", "/sandboxes")[1]) == 1
    assert api.api("POST", f"{path}/pause")[0] == 204
    assert api.api("GET", "/sandboxes") == (200, [])
    assert api.api("POST", f"{path}/resume", {"timeout": 60})[0] == 201
    assert out(sandbox, "echo hi") == "hi"


def test_sandboxes_share_neither_files_nor_tokens(api):
    one, other = Sandbox.create(), Sandbox.create()
    one.files.write("note", "mine")
    one.files.write("/tmp/note", "mine")
    assert not other.files.exists("note")
    assert not other.files.exists("/tmp/note")

    def statuses(access, traffic):
        tokens = {"X-Access-Token": access, "E2B-Traffic-Access-Token": traffic}
        calls = [
            (49983, "/files?path=note", "GET", None),
            (49983, "/process.Process/List", "POST", {}),
            (49999, "/contexts", "GET", None),
        ]
        return [api.visit(one, *call, headers=tokens).status for call in calls]

    assert statuses(one._envd_access_token, one.traffic_access_token) == [200, 200, 200]
    assert statuses(other._envd_access_token, other.traffic_access_token) == [401, 401, 403]
    assert statuses(None, None) == [401, 401, 403]
    assert statuses(one.traffic_access_token, None) == [401, 401, 403]
    assert api.api("GET", "/sandboxes", headers={"X-API-Key": one._envd_access_token})[0] == 401


def test_requests_stay_under_the_operators_ceiling(host):
    E2bServer(host, "--memory=256m", "--cpus=1", "--lifetime=100", "--max-sandboxes=2")
    for flag, options in [
        ("--memory", {"memory_mb": 512}),
        ("--cpus", {"cpu_count": 2}),
        ("--lifetime", {"timeout": 101}),
        ("--volume", {"volume_mounts": {"/data": "notes"}}),
        ("--allow-host", {"network": {"allow_out": ["11.22.33.44"]}}),
    ]:
        with pytest.raises(SandboxException, match=flag):
            Sandbox.create(**options)
    small, usual = Sandbox.create(memory_mb=64, cpu_count=1), Sandbox.create()
    assert (small.get_info().memory_mb, usual.get_info().memory_mb) == (64, 256)
    assert seconds_left(usual) <= 100
    with pytest.raises(SandboxException, match="--lifetime"):
        usual.set_timeout(200)
    hog = "python3 -c 'import time; a = bytearray(b\"x\") * (128 << 20); time.sleep({})'"
    assert "memory limit" in failure(small, hog.format(20)).stderr
    usual.commands.run(hog.format(0.3))

    with pytest.raises(RateLimitException, match="--max-sandboxes"):
        Sandbox.create(retries=0)
    small.kill()
    assert Sandbox.create(retries=0).is_running()


def test_templates_and_volumes(host):
    config = host.config(host.elsewhere / "c.toml", '[templates.blue]\nenv = ["COLOUR=blue"]\n')
    E2bServer(host, f"--config={config}", "--volume=notes")
    blue = Sandbox.create("blue", volume_mounts={"/data": "notes"})
    assert out(blue, "echo $COLOUR | tee /data/colour") == "blue"
    assert blue.get_info().volume_mounts == [{"name": "notes", "path": "/data"}]
    blue.kill()
    plain = Sandbox.create(volume_mounts={"/mnt/notes": "notes"})
    assert out(plain, "echo $COLOUR; cat /mnt/notes/colour") == "blue"
    with pytest.raises(SandboxException, match=r"404: template 'blu' not found.*`blue`"):
        Sandbox.create("blu")


def test_repeated_creation_makes_one_sandbox(api):
    with ThreadPoolExecutor(4) as pool:
        made = list(pool.map(lambda _: Sandbox.create(idempotency_key="once"), range(4)))
    assert {it.sandbox_id for it in made} == set(listed())
    assert len(listed()) == 1
    with pytest.raises(SandboxException, match="another request"):
        Sandbox.create(idempotency_key="once", timeout=7)


def test_list_filters_and_pages(api):
    awkward = {"a b": "c&d=%20+é"}
    first, second, third = [Sandbox.create(metadata=it) for it in (awkward, {}, awkward)]
    ids = [third.sandbox_id, second.sandbox_id, first.sandbox_id]
    second.pause()
    assert (listed(), listed(order="asc")) == (ids, ids[::-1])
    assert listed(query=SandboxQuery(metadata=awkward)) == ids[::2]
    assert listed(query=SandboxQuery(metadata=awkward | {"x": "y"})) == []
    assert listed(query=SandboxQuery(state=[SandboxState.PAUSED])) == [second.sandbox_id]
    assert listed(query=SandboxQuery(state=list(SandboxState), template="base")) == ids
    assert listed(query=SandboxQuery(template="other")) == []
    assert listed(query=SandboxQuery(started_after=second.get_info().started_at)) == ids[:2]

    pages = Sandbox.list(limit=2)
    assert [it.sandbox_id for it in pages.next_items()] == ids[:2]
    second.kill()
    assert [it.sandbox_id for it in pages.next_items()] == ids[2:]
    assert not pages.has_next
    for query in "limit=0", "state=asleep", "nextToken=x", "startedAfter=noon", "metadata=x":
        assert api.api("GET", f"/v2/sandboxes?{query}")[0] == 400


def test_timeout_is_set_and_connect_only_lengthens_it(sandbox):
    sleeper = Sleeper()
    sandbox.commands.run(str(sleeper), background=True)
    end = sandbox.get_info().end_at
    assert Sandbox.connect(sandbox.sandbox_id, timeout=10).get_info().end_at == end
    sandbox.connect(timeout=900)
    assert 800 < seconds_left(sandbox) <= 900
    sleeper.wait_started()
    sandbox.set_timeout(1)
    sleeper.assert_gone()
    assert (sandbox.is_running(), listed()) == (False, [])


@pytest.mark.portable
def test_pause_freezes_every_process_until_the_next_connect(sandbox):
    def times():
        return [float(it) for it in sandbox.files.read("times").split()]

    sandbox.commands.run(f"touch times; setsid bash -c '{CLOCK}' >/dev/null 2>&1 &")
    waiter = sandbox.commands.run("read line; echo $line", background=True, stdin=True, timeout=0)
    wait_until(times, "the first tick")
    assert (sandbox.pause(), sandbox.pause(), sandbox.is_running()) == (True, False, False)
    began = time.time()
    assert sandbox.get_info().state == SandboxState.PAUSED
    with pytest.raises(SandboxNotRunningException, match="paused"):
        sandbox.commands.run("true")
    time.sleep(0.5)
    ended = time.time()

    sandbox.connect()
    wait_until(lambda: times()[-1] > ended, "another tick")
    assert not [it for it in times() if began < it < ended]
    waiter.send_stdin("still here\n")
    assert waiter.wait().stdout == "still here\n"


def test_pause_keeps_a_commands_own_timeout_from_running(sandbox):
    command = sandbox.commands.run("sleep 99", background=True, timeout=3)
    command.disconnect()
    sandbox.pause()
    time.sleep(3.5)
    sandbox.connect()
    assert [it.pid for it in sandbox.commands.list()] == [command.pid]
    wait_until(lambda: not sandbox.commands.list(), "the rest of its time")


def test_timeout_can_pause_and_traffic_can_resume(api):
    manual = Sandbox.create(timeout=1, lifecycle={"on_timeout": "pause"})
    waking = Sandbox.create(timeout=1, lifecycle={"on_timeout": "pause", "auto_resume": True})
    paused = SandboxQuery(state=[SandboxState.PAUSED])
    wait_until(lambda: len(listed(query=paused)) == 2, "both to pause")
    assert not manual.is_running()
    assert out(waking, "echo awake") == "awake"
    assert waking.get_info().lifecycle["auto_resume"] is True
    assert manual.get_info().paused_expires_at is None
    manual.set_paused_retention(1)
    wait_until(lambda: listed() == [waking.sandbox_id], "the paused one to be dropped")


def test_paused_sandbox_ends_with_the_operators_lifetime(host):
    E2bServer(host, "--lifetime=3")
    assert Sandbox.create().pause()
    wait_until(lambda: not listed(), "its end")


@pytest.mark.portable
def test_metrics_show_what_is_used(sandbox):
    start = datetime.now(UTC)
    burn = "a = bytearray(b'x') * (200 << 20); print(flush=True)\nwhile 1: pass"
    next(iter(sandbox.commands.run(f'python3 -c "{burn}"', background=True)))

    def busy():
        return [it for it in sandbox.get_metrics(start=start) if it.cpu_used_pct > 0]

    wait_until(busy, "some CPU time")
    wait_until(lambda: sandbox.get_metrics()[-1].mem_used > 200 << 20, "the memory")
    last = sandbox.get_metrics()[-1]
    assert last.mem_used < 400 << 20 < last.mem_total == 2 << 30
    assert 0 < last.disk_used < last.disk_total
    assert sandbox.get_metrics(end=start - timedelta(minutes=1)) == []


def test_an_idle_sandbox_is_left_alone_and_still_has_a_history(sandbox):
    def next_pid():
        return int(out(sandbox, "echo $$"))

    first, second = next_pid(), next_pid()
    # One sample follows the last use. Another would be due after 10 s, and would take a pid.
    time.sleep(12)
    third = next_pid()
    assert (third - second) - (second - first) == 1
    measured, repeated, *_ = sandbox.get_metrics()
    assert (repeated.timestamp - measured.timestamp).total_seconds() == 5
    assert (repeated.mem_used, repeated.cpu_used_pct) == (measured.mem_used, 0)


def test_what_is_not_supported_is_named(sandbox):
    with pytest.raises(Exception, match=r"does not support.*`mcp`"):
        Sandbox.create(mcp={"duckduckgo": {}})
    assert listed() == [sandbox.sandbox_id]
    assert sandbox.is_running()


def test_bad_bodies_are_refused_and_the_server_goes_on(api):
    for body, words in [
        ("{", "EOF"),
        ({}, "templateID"),
        ({"templateID": "base", "timeout": -1}, "timeout"),
        ({"templateID": "base", "envVars": {"A=B": "c"}}, "env"),
        ({"templateID": "base", "memoryMB": 0}, "8 MiB"),
        ({"templateID": "base", "network": {"denyOut": ["a.test"]}}, "a.test"),
        ('{"templateID": "base", "mcp": ' + "[" * 200, "recursion"),
    ]:
        status, reply = api.api("POST", "/v2/sandboxes", body)
        assert (status, words in reply["message"]) == (400, True), reply
    status, reply = api.api("POST", "/v2/sandboxes", headers={"Content-Length": str(65 << 20)})
    assert (status, "64 MiB" in reply["message"]) == (413, True)
    assert api.api("GET", "/nothing")[0] == 404
    assert Sandbox.create().is_running()


def test_many_at_once_leave_nothing_behind(host, api):
    def task(number):
        with Sandbox.create() as sandbox:
            sandbox.files.write("n", str(number))
            return int(out(sandbox, "cat n"))

    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(task, range(60))) == list(range(60))
    wait_until(lambda: not children(api.process.pid), "every sandbox to be gone")
    assert not stored_files(host)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_servers_end_is_that_of_running_and_paused_processes(api, number):
    sleeper, sandboxes = Sleeper(), [Sandbox.create(), Sandbox.create()]
    running, _ = [it.commands.run(str(sleeper), background=True) for it in sandboxes]
    sleeper.wait_started(2)
    sandboxes[1].pause()
    api.process.send_signal(number)
    assert api.wait() == (0 if number == signal.SIGTERM else -number)
    sleeper.assert_gone()
    with pytest.raises((SandboxException, TimeoutException)):
        running.wait()
