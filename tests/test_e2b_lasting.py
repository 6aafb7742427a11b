"""Sandboxes that outlast their processes and their server, through the E2B SDK."""

import asyncio
import os
import signal
from pathlib import Path
from uuid import UUID

import e2b_code_interpreter
import pytest
from e2b import (
    AsyncSandbox,
    RateLimitException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxNotRunningException,
    SandboxState,
    Secret,
    Volume,
)
from e2b.api.client.models import SandboxLogs, SandboxLogsV2Response

from harness import images
from harness.accounts import small_image, with_a_range
from harness.api import CURL, VALUE, serve_api
from harness.e2b import E2bServer, failure, listed, move_into_archive, out, stored_files
from harness.lab import API, allow
from harness.observe import Sleeper, children, wait_until
from harness.oci import stored

pytest_plugins = ["harness.e2b"]
pytestmark = pytest.mark.only_as("user")
PLACES = ["/home/user/note", "/workspace/note", "/tmp/note", "/var/tmp/note"]
GONE = "its processes are gone"
ARCHIVE = Path(__file__).with_name("released") / "serve-1.tgz"
KEY = "e2b_" + "1" * 40


def state_of(host):
    return host.home / ".local/share/tideyard/serve"


def fill(sandbox):
    for path in PLACES:
        sandbox.files.write(path, path)


def has_its_files(sandbox):
    return [sandbox.files.read(path) for path in PLACES] == PLACES


@pytest.mark.as_root_too
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_all_but_the_processes_survive_the_server(host, api, number):
    options = {"metadata": {"a": "é"}, "envs": {"NAME": "kept"}, "idempotency_key": "once"}
    running, paused, sleeper = Sandbox.create(**options), Sandbox.create(), Sleeper()
    for sandbox in running, paused:
        fill(sandbox)
        sandbox.commands.run(str(sleeper), background=True).disconnect()
    out(running, "echo 'export MINE=1' >> .profile")
    running.set_timeout(1000)
    paused.pause()
    before, link = running.get_info(), running.download_url("/tmp/note")
    sleeper.wait_started(2)

    api = api.restart(signal=number)
    sleeper.assert_gone()
    after = running.get_info()
    assert (after.state, after.metadata) == (SandboxState.PAUSED, {"a": "é"})
    assert (after.started_at, after.end_at) == (before.started_at, before.end_at)
    with pytest.raises(SandboxNotRunningException, match="connecting resumes it"):
        running.commands.run("true")
    assert Sandbox.create(**options).sandbox_id == running.sandbox_id

    # The handles and the link are from before, and so are their tokens.
    Sandbox.connect(running.sandbox_id, timeout=5)
    first = running.commands.run("echo $NAME $MINE; stat -c %a /tmp")
    assert (first.stdout, GONE in first.stderr) == ("kept 1\n1777\n", True)
    assert running.commands.run("true").stderr == ""
    assert api.fetch("GET", link.removeprefix(api.url)).text == "/tmp/note"
    assert running.get_info().end_at == before.end_at
    status, reply = api.api("POST", f"/v2/sandboxes/{paused.sandbox_id}/connect")
    assert (status, GONE in reply["warning"]) == (201, True)
    assert (has_its_files(running), has_its_files(paused)) == (True, True)

    assert (running.kill(), paused.kill(), stored_files(host)) == (True, True, set())
    api.restart()
    assert listed() == []


@pytest.mark.portable(in_turn=True)
@pytest.mark.only_on("user", "docker", "podman", "podman-rootless")
def test_filesystem_only_pause_ends_the_processes_and_keeps_the_files(sandbox):
    fill(sandbox)
    sandbox.commands.run("sleep 99", background=True).disconnect()
    assert (sandbox.pause(mode="filesystem"), sandbox.pause()) == (True, False)
    assert (sandbox.is_running(), sandbox.get_metrics()) == (False, [])
    sandbox.connect()
    assert (sandbox.commands.list(), has_its_files(sandbox)) == ([], True)
    assert sandbox.commands.run("true").stderr == ""


@with_a_range
def test_an_image_and_the_changes_to_it_last(host, ids):
    api = E2bServer(
        host, small_image(host, images.archive({"old": b"", "kept": b"image"})), "--allow-root"
    )
    sandbox = Sandbox.create()
    fill(sandbox)
    sandbox.files.write("/etc/note", "root's", user="root")
    sandbox.files.remove("/old", user="root")
    api.process.kill()
    api.wait()
    assert "it is in use" in host.tideyard("clean", "--images").ok()
    for name in stored(host):
        host.tideyard("images", "--remove", name).ok()

    # This server has neither the image nor root.
    api.restart()
    files = sandbox.connect().files
    assert (files.read("/etc/note"), files.read("/kept"), files.exists("/old")) == (
        "root's",
        "image",
        False,
    )
    assert has_its_files(sandbox)
    with pytest.raises(SandboxException, match="--allow-root"):
        files.read("/etc/note", user="root")
    assert (sandbox.kill(), stored_files(host)) == (True, set())


def test_reboot_drops_the_memory_and_may_resize(host, api):
    sandbox, sleeper = Sandbox.create(memory_mb=128), Sleeper()
    fill(sandbox)
    sandbox.commands.run(str(sleeper), background=True).disconnect()
    sleeper.wait_started()
    sandbox.connect(on_resume={"action": "reboot", "memory_mb": 256})
    assert (len(sleeper.pids()), sandbox.get_info().memory_mb) == (1, 128)
    sandbox.pause()
    assert api.api("GET", f"/sandboxes/{sandbox.sandbox_id}")[1]["pauseMode"] == "full"
    with pytest.raises(SandboxException, match="only with a reboot"):
        sandbox.connect(on_resume={"memory_mb": 256})
    sandbox.connect(on_resume={"action": "reboot", "memory_mb": 256})
    assert (sleeper.pids(), sandbox.get_info().memory_mb) == ([], 256)
    assert has_its_files(sandbox)
    assert sandbox.sandbox_id in host.tideyard("ps", "--json").ok()
    host.tideyard("stop", sandbox.sandbox_id).ok()
    wait_until(lambda: not stored_files(host), "the operator's stop to remove it")


@pytest.mark.as_root_too
def test_only_a_cold_start_has_a_new_boot_id(sandbox):
    def boot_id():
        return UUID(sandbox.connect().files.read("/proc/sys/kernel/random/boot_id").strip())

    first = boot_id()
    sandbox.pause()
    assert boot_id() == first
    sandbox.pause(mode="filesystem")
    assert boot_id() != first


def test_run_code_starts_afresh_and_says_why(api):
    sandbox = e2b_code_interpreter.Sandbox.create("base")
    sandbox.run_code("x = 1")
    api.restart()
    cell = sandbox.connect().run_code("x")
    assert (cell.error.name, GONE in "".join(cell.logs.stderr)) == ("NameError", True)


def test_timeout_can_pause_with_only_the_files(api):
    async def run():
        lifecycle = {"on_timeout": {"action": "pause", "mode": "filesystem"}}
        sandbox = await AsyncSandbox.create(lifecycle=lifecycle)
        await sandbox.files.write("/tmp/note", "kept")
        await sandbox.set_timeout(0)
        wait_until(lambda: not children(api.process.pid), "its processes to end")
        await sandbox.connect()
        assert await sandbox.pause(mode="filesystem")
        await sandbox.connect(on_resume="reboot")
        assert await sandbox.files.read("/tmp/note") == "kept"

    asyncio.run(run())
    both = {"autoPause": True, "autoPauseMemory": False, "autoResume": {"enabled": True}}
    assert api.api("POST", "/v2/sandboxes", {"templateID": "base", **both})[0] == 400


def test_traffic_resumes_after_a_restart_only_where_that_was_asked_for(api):
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    waking, cold = Sandbox.create(lifecycle=lifecycle), Sandbox.create(lifecycle=lifecycle)
    cold.pause(mode="filesystem")
    api.restart()
    assert GONE in waking.commands.run("true").stderr
    assert not cold.is_running()


def test_a_crashed_guest_costs_no_files(api, sandbox):
    fill(sandbox)
    (guest,) = children(api.process.pid)
    os.kill(guest, signal.SIGKILL)
    wait_until(lambda: sandbox.get_info().state == SandboxState.PAUSED, "the crash to be seen")
    assert GONE in sandbox.connect().commands.run("true").stderr
    assert has_its_files(sandbox)


def test_a_warm_sandbox_lasts_and_an_unused_one_leaves_nothing(host):
    api = E2bServer(host, "--warm=2")
    wait_until(lambda: len(children(api.process.pid)) == 2, "the warm sandboxes")
    warm, sandbox = stored_files(host), Sandbox.create()
    assert sandbox.sandbox_id in warm
    fill(sandbox)
    api.restart()
    assert has_its_files(sandbox.connect())
    wait_until(lambda: stored_files(host) == {sandbox.sandbox_id}, "the unused files to go")


def test_deadlines_and_retention_free_the_disk(host, api):
    timed, retained, kept = (Sandbox.create() for _ in range(3))
    pausing = Sandbox.create(lifecycle={"on_timeout": "pause"})
    retained.pause()
    api = api.restart()
    # Its timeout was still running, so this pause is news.
    assert kept.pause()
    timed.set_timeout(0)
    pausing.set_timeout(0)
    retained.set_paused_retention(1)
    left = {kept.sandbox_id, pausing.sandbox_id}
    wait_until(lambda: stored_files(host) == left, "two to be deleted")
    with pytest.raises(SandboxNotFoundException):
        timed.connect()

    def expire_without_a_server(api):
        id = Sandbox.create().sandbox_id
        api.process.kill()
        api.wait()
        (record,) = state_of(host).glob(f"*/sandboxes/{id}.json")
        record.write_text(record.read_text().replace('"end":"2', '"end":"1'))
        return id

    assert host.tideyard("clean", "--sandboxes").ok() == "nothing to remove"
    assert expire_without_a_server(api) in host.tideyard("clean").ok()
    assert stored_files(host) == left
    expire_without_a_server(api.restart())
    E2bServer(host, token="another-key")
    wait_until(lambda: stored_files(host) == left, "a stranger's start to free it")
    host.tideyard("clean", "--sandboxes", "--older-than=1h").ok()
    assert stored_files(host) == left
    host.tideyard("clean", "--sandboxes").ok()
    assert stored_files(host) == set()


def test_resume_is_checked_against_the_new_ceiling(host):
    config = host.config(host.elsewhere / "c.toml", '[templates.blue]\nenv = ["COLOUR=blue"]\n')
    wide = [f"--config={config}", "--volume=notes", "--allow-host=a.test"]
    api = E2bServer(host, *wide)
    rules = {"a.test": [{"transform": {"headers": {"A": "b"}}}]}
    network = {"allow_out": ["a.test"], "deny_out": ["0.0.0.0/0"]}
    beyond = [
        ("--memory", Sandbox.create(memory_mb=512)),
        ("--allow-host", Sandbox.create(network=network)),
        ("--allow-host", Sandbox.create(network={"rules": rules})),
        ("--volume", Sandbox.create(volume_mounts={"/data": "notes"})),
        ("template 'blue'", Sandbox.create("blue")),
    ]
    plain = Sandbox.create()
    api = api.restart("--memory=256m", "--max-sandboxes=2")
    for words, sandbox in beyond:
        with pytest.raises(SandboxException, match=f"keeps its files.*{words}"):
            sandbox.connect()
    with pytest.raises(RateLimitException):
        Sandbox.create(retries=0)
    assert plain.connect().get_info().memory_mb == 256
    assert beyond[0][1].connect(on_resume={"memory_mb": 128}).is_running()
    beyond[1][1].update_network({})
    with pytest.raises(RateLimitException, match="--max-sandboxes"):
        beyond[1][1].connect(retries=0)
    plain.pause(mode="filesystem")
    assert beyond[1][1].connect().is_running()

    for record in state_of(host).glob("*/sandboxes/*.json"):
        record.write_text(record.read_text().replace('"started":"2', '"started":"1'))
    api = api.restart("--lifetime=1h")
    with pytest.raises(SandboxException, match="--lifetime"):
        plain.connect()
    api.restart(*wide)
    assert all(sandbox.connect().is_running() for _, sandbox in beyond)


@pytest.mark.needs("curl")
def test_rules_and_secrets_survive(host, lab):
    service = serve_api(lab, API)
    service.routes["/"] = lambda it: it.reply(b"%d" % (it.headers["Key"] == VALUE))
    api = E2bServer(host, *allow(API))
    headers = {"Key": Secret.fill(Secret.create("key", "first value"))}
    ruled = Sandbox.create(network={"rules": {API: [{"transform": {"headers": headers}}]}})
    closed = Sandbox.create()
    closed.update_network({"allow_internet_access": False})
    Secret.update("key", VALUE)
    Secret.destroy(Secret.create("other", "x").secret_id)
    api.restart(*allow(API))
    assert [(it.name, it.version) for it in Secret.list().next_items()] == [("key", 2)]
    assert out(Sandbox.connect(ruled.sandbox_id), f"{CURL} https://{API}/") == "1"
    assert (
        "tideyard:" in failure(Sandbox.connect(closed.sandbox_id), f"{CURL} https://{API}/").stderr
    )


def test_what_is_stored_is_for_the_user_alone(host):
    shared = host.mkdir(host.elsewhere / "shared")
    host.env["XDG_DATA_HOME"], marker = str(shared), host.write(shared / "marker", "visible")
    argv = ["sh", "-c", 'umask 0; exec "$@"', "-", host.binary, "serve", "--listen=0"]
    E2bServer(host, argv=[*argv, f"--readable-root={shared}"], token=KEY)
    sandbox = Sandbox.create()
    Secret.create("key", VALUE)
    Volume.create("notes")
    assert out(sandbox, f"find {shared} -type f || true") == str(marker)
    own = [it for it in (shared / "tideyard/serve").rglob("*") if it.name != "FORMAT"]
    own = [it for it in own if "files" not in it.parts[:-2]]
    assert [it for it in own if it.stat().st_mode & 0o077] == []
    stored = "".join(it.read_text() for it in own if it.is_file())
    assert (VALUE in stored, sandbox._envd_access_token in stored) == (True, True)
    assert KEY not in stored


def test_two_servers_share_nothing_and_each_gets_its_own_back(host):
    servers = []
    for name in "ab":
        api = E2bServer(host, token=KEY)
        assert (listed(), Secret.list().next_items(), Volume.list()) == ([], [], [])
        servers.append((api, Sandbox.create().sandbox_id))
        Secret.create(name, "value")
        Volume.create(name)
    with pytest.raises(SandboxNotFoundException):
        Sandbox.connect(servers[0][1])
    servers[0][0].process.kill()
    for api, id in reversed(servers):
        api.restart()
        assert listed() == [id]


def test_a_chosen_key_keeps_its_sandboxes_to_itself(host):
    def listed_by(*flags, **options):
        api = E2bServer(host, *flags, **options)
        found = listed()
        api.process.kill()
        api.wait()
        return found

    api = E2bServer(host)
    id = Sandbox.create().sandbox_id
    api.process.kill()
    api.wait()
    assert (listed_by("--no-auth"), listed_by(), listed_by(token=KEY)) == ([], [id], [id])
    assert (listed_by(), listed_by(token="another"), listed_by(token=KEY)) == ([], [], [id])
    (state_of(host) / "0/server.json").unlink()
    assert listed_by(token="another") == [id]


def test_a_damaged_record_and_a_newer_format_are_left_alone(host, api):
    damaged, whole = Sandbox.create().sandbox_id, Sandbox.create().sandbox_id
    (state_of(host) / f"0/sandboxes/{damaged}.json").write_text('{"id": ')
    api = api.restart()
    assert (listed(), f"{damaged}.json: it is damaged" in api.log) == ([whole], True)
    (state_of(host) / "FORMAT").write_text("2\n")
    for command in ["serve", "--listen=0"], ["clean", "--sandboxes"]:
        result = host.tideyard(*command)
        assert (result.code, "upgrade Tideyard" in result.err) == (1, True)
    assert stored_files(host) == {damaged, whole}


def test_logs(host, api):
    sandbox = Sandbox.create(envs={"PASSWORD": "very secret"})
    out(sandbox, "echo one very secret")
    sandbox.pause(mode="filesystem")
    out(sandbox.connect(), "echo two")
    api = api.restart(signal=signal.SIGTERM)
    out(sandbox.connect(), "echo three")

    def lines(query=""):
        return api.api("GET", f"/v2/sandboxes/{sandbox.sandbox_id}/logs?{query}")[1]["logs"]

    def words(query):
        return [it["message"].split("echo ")[1] for it in lines(f"search=echo&{query}")]

    assert words("") == ["one [redacted]", "two", "three"]
    assert words("direction=backward&limit=2") == ["three", "two"]
    assert [it["fields"]["event"] for it in lines()].count("start") == 3
    assert GONE in lines("level=warn")[-1]["message"]
    assert {it["level"] for it in lines("level=warn")} == {"warn"}
    assert (lines(f"cursor={10**13}"), lines("cursor=0&direction=backward")) == ([], [])

    old = SandboxLogs.from_dict(api.api("GET", f"/sandboxes/{sandbox.sandbox_id}/logs?start=0")[1])
    assert old.log_entries == SandboxLogsV2Response.from_dict({"logs": lines()}).logs
    assert [it.line for it in old.logs] == [it.message for it in old.log_entries]
    assert api.api("GET", f"/v2/sandboxes/{sandbox.sandbox_id}/logs?level=loud")[0] == 400
    assert api.api("GET", "/v2/sandboxes/nothing/logs")[0] == 404


def test_what_a_release_has_served_still_opens(host):
    """`WRITE_RELEASED_SERVE=1` writes the archive, if there is none. It is never rewritten."""
    data = host.mkdir(host.home / ".local/share/tideyard")
    if os.environ.get("WRITE_RELEASED_SERVE"):
        api = E2bServer(host, token=KEY)
        Secret.create("key", "value", {"a": "b"})
        volume = Volume.create("notes")
        volume.write_file("/note", "in the volume")
        sandbox = Sandbox.create(
            metadata={"a": "b"},
            envs={"NAME": "kept"},
            volume_mounts={"/data": volume},
            network={"allow_public_traffic": False},
        )
        fill(sandbox)
        sandbox.files.write("token", sandbox._envd_access_token)
        out(sandbox, "echo earlier")
        sandbox.pause(mode="filesystem")
        move_into_archive(host, api, data, ARCHIVE)
    host.outside(["tar", "-xzp", "-C", data], input=ARCHIVE.read_bytes()).ok()

    api = E2bServer(host, token=KEY)
    (id,) = listed()
    sandbox = Sandbox.connect(id)
    info = sandbox.get_info()
    assert (info.metadata, info.network["allow_public_traffic"]) == ({"a": "b"}, False)
    assert out(sandbox, "echo $NAME; cat /data/note") == "kept\nin the volume"
    assert has_its_files(sandbox)
    assert sandbox.files.read("token") == sandbox._envd_access_token
    assert Secret.get_info("key").metadata == {"a": "b"}
    (volume,) = Volume.list()
    assert Volume.connect(volume.volume_id).read_file("/note") == "in the volume"
    assert api.api("GET", f"/v2/sandboxes/{id}/logs?search=earlier")[1]["logs"]
