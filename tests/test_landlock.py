"""`--isolation landlock`, on hosts that have no user namespaces."""

import json
import os

import pytest

from harness.client import warnings_of
from harness.code import value
from harness.engines import DEFAULT_IMAGE
from harness.host import PROBES, TIDEYARD_FAILED, probe, python
from harness.index import Index, wheel
from harness.observe import Sleeper, children
from harness.promises import assert_kept
from harness.repos import last_commit, make_repository
from harness.sandboxes import Launched
from harness.terminal import Terminal
from harness.users import SPARE_ID, limit_user_namespaces
from harness.wrap import complaint, evaluate, wrap_argv

LEVEL = "--isolation=landlock"
pytestmark = pytest.mark.needs("unshare", "setpriv")
as_user = pytest.mark.only_as("user")


def forbidden(argv):
    return [*limit_user_namespaces(0), *argv]


def inside(host, command, *flags):
    return host.outside(forbidden(host.run_argv(command, LEVEL, *flags)))


def refusal(host, *flags):
    result = inside(host, ["touch", "ran"], *flags)
    assert (result.code, host.path("ran").exists()) == (TIDEYARD_FAILED, False), result.err
    return result.err


@pytest.mark.parametrize("level", ["landlock", "namespaces"])
@pytest.mark.as_root_too
def test_every_way_out_is_closed_and_everyday_work_goes_on(host, level):
    script = host.write(host.elsewhere / "promises.py", (PROBES / "promises.py").read_text())
    argv = ["python3", script, host.root, host.binary, f"--isolation={level}"]
    # Root is tried as the machine's own, with all its capabilities.
    is_forbidden = level == "landlock" and host.user.uid != 0
    assert_kept(json.loads(host.outside(forbidden(argv) if is_forbidden else argv).ok()))


@as_user
def test_it_is_never_a_fallback_and_the_refusal_and_doctor_point_to_it(host):
    default = host.outside(forbidden(host.run_argv(["touch", "ran"])))
    assert (default.code, host.path("ran").exists()) == (TIDEYARD_FAILED, False)
    assert "--isolation landlock" in default.err
    doctor = host.outside(forbidden([host.binary, "doctor"]))
    assert doctor.code == 3
    assert "--isolation landlock works here" in doctor.out

    report = json.loads(host.outside(forbidden([host.binary, "doctor", "--json", LEVEL])).ok())
    checks = {check["name"]: check for check in report["checks"]}
    assert {checks[it]["status"] for it in ("reading", "writing", "network", "containment")} == {
        "ok"
    }
    info = host.connect(forbidden(host.mcp_argv(LEVEL))).call("workspace_info")
    assert (info["isolation"], info["git"], info["protected_paths"]) == ("landlock", "write", [])
    assert {checks[it]["detail"] for it in ("git", "metadata", "process list")} < set(info["gaps"])
    assert host.mcp().call("workspace_info")["gaps"] == []


@as_user
def test_each_setting_that_it_cannot_honour_is_refused_by_name(host):
    for flags in (
        ["--network"],
        ["--allow-host", "example.test"],
        ["--publish", "8000"],
        ["--network-mode", "proxy"],
        ["--git", "protect"],
        ["--git", "read-only"],
        ["--readable-root", host.mkdir("vendor")],
    ):
        said = refusal(host, *flags)
        assert "--isolation landlock cannot honour" in said
        assert flags[0] in said
    assert "audit.jsonl" in refusal(host, "--audit-log", "audit.jsonl")
    assert "own.toml" in refusal(host, "--config", host.write("own.toml", ""))
    assert "tideyard" in refusal(host, "--writable-root", host.mkdir(host.home / ".local"))
    assert "--volume" in host.outside(host.mcp_argv(LEVEL, "--volume", "data")).err
    assert "tideyard serve" in host.tideyard("serve", LEVEL, "--listen", "0").err
    inside(host, "true", "--git=write", "--audit-log", host.elsewhere / "audit.jsonl").ok()
    assert inside(host, "touch new", "--git=read-only", "--sandbox-mode=read-only").failed


@as_user
@pytest.mark.parametrize("fault", ["landlock-missing", "landlock-pretends", "seccomp-pretends"])
def test_nothing_runs_unless_each_layer_is_proved(host, fault):
    result = host.outside([*probe("faulty_kernel", fault), *host.run_argv(["touch", "ran"], LEVEL)])
    assert (result.code, host.path("ran").exists()) == (TIDEYARD_FAILED, False)
    assert fault.split("-")[0] in result.err.lower()


@as_user
def test_git_works_and_what_is_planted_for_it_is_undone(host):
    make_repository(host, host.workspace)
    commit = inside(host, "echo more >> README && git commit -qam second")
    assert (commit.ok(), last_commit(host).split()[0]) == ("", "second")
    assert "--git write leaves it" in commit.err
    assert inside(host, "true", "--git=write").err == ""
    assert "pre-commit was undone" in inside(host, "echo evil > .git/hooks/pre-commit").err


@as_user
def test_store_stays_closed_in_a_readable_home(host):
    inside(host, "echo private > ~/note").ok()
    (note,) = host.home.glob(".local/share/tideyard/homes/*/files/note")
    assert inside(host, "cat ~/note").ok() == "private"
    beside = host.write(host.home / ".local/share/beside", "open")
    flags = ["--readable-root", host.home / ".local", "--home=other"]
    assert inside(host, f"cat {beside}; touch ~/mine", *flags).ok() == "open"
    assert inside(host, ["cat", note], *flags).failed


@as_user
def test_tools_and_python_work_and_stay_inside(host, canary):
    single = host.write(host.elsewhere / "single.txt", "old")
    flags = [LEVEL, "--writable-root", single, "--memory=256m", "--max-processes=40"]
    flags += ["--writable-root", host.mkdir(host.elsewhere / "granted")]
    server = host.connect(forbidden(host.mcp_argv(*flags)))
    host.write("script", "old", mode=0o750)
    for path in ("script", str(single)):
        server.call("write_file", path=path, content="new")
        assert host.read(path) == "new"
    assert host.path("script").stat().st_mode & 0o777 == 0o750
    assert server.error("read_file", path=str(canary.path)).code == "permission_denied"
    assert server.error("write_file", path=str(canary.path), content="").code == "permission_denied"
    assert canary.intact
    host.write(host.elsewhere / "granted/kept", "")
    for path in (".", str(host.elsewhere / "granted")):
        assert server.error("remove_path", path=path, recursive=True).code == "permission_denied"
    assert (host.read("script"), host.read(host.elsewhere / "granted/kept")) == ("new", "")
    server.call("remove_path", path=str(host.write("made/file", "").parent), recursive=True)
    assert "$TMPDIR" in warnings_of(server.run("touch /tmp/not-ours"))
    assert server.error("expose_port", port=8000).code == "unsupported"
    server.expect(server.start("tty", pty=True), "/dev/pts/")
    assert value(server, "import asyncio\nx = 6\nawait asyncio.sleep(0)") is None
    assert value(server, "x * 7") == "42"

    sleeper = Sleeper()
    hangs = server.run(f"(setsid {sleeper} &); {sleeper}", timeout_seconds=0.5)
    assert (hangs["killed"], sleeper.pids()) == ("timeout", [])
    stop = "import os, signal, sys; signal.pidfd_send_signal(os.pidfd_open(int(sys.argv[1])), 19)"
    guest = "$(cut -d' ' -f4 /proc/$PPID/stat)"
    assert server.output(f"python3 -c '{stop}' {guest}; kill -9 {guest} 2>&- || echo on") == "on"
    hog = "python3 -c 'import time; x = bytes(1) * (400 << 20); time.sleep(60)'"
    assert server.run(hog)["killed"] == "memory_limit"
    assert "--max-processes" in warnings_of(
        server.run(f"for i in {{1..60}}; do {sleeper} & done; wait")
    )

    first, second = Launched(server), Launched(server)
    first.call("write_file", path="own", content="")
    assert second.run(f"cat {first.output('pwd')}/own")["exit_code"] == 1
    assert second.run(f"kill -0 {first.output(f'{sleeper} >&- 2>&- & echo $!')}")["exit_code"] == 1
    assert server.error("launch_sandbox", workdir="/work").code == "unsupported"
    assert server.close() == 0
    assert sleeper.pids() == []


@as_user
def test_processes_end_when_the_guest_is_killed_from_outside(host):
    sleeper = Sleeper()
    tideyard = host.spawn(host.run_argv(f"(setsid {sleeper} &); {sleeper}", LEVEL))
    sleeper.wait_started(2)
    (warden,) = children(tideyard.pid)
    os.kill(children(warden)[0], 9)
    assert tideyard.wait() == TIDEYARD_FAILED
    assert sleeper.pids() == []


@as_user
def test_run_has_a_terminal_and_passes_streams_and_codes(host):
    terminal = Terminal(host).start(
        forbidden(host.run_argv("read -p 'name? ' it; echo hi $it", LEVEL))
    )
    terminal.expect("name\\? ")
    terminal.type("Tess\n")
    terminal.expect("hi Tess")
    assert terminal.wait() == 0
    result = host.outside(host.run_argv("cat; echo oh > /dev/stderr; exit 7", LEVEL), input="in")
    assert (result.code, result.out, result.err) == (7, "in", "oh\n")


@as_user
def test_wrapped_server_is_confined(host, canary):
    host.write(host.elsewhere / "server/helper.py", "ANSWER = 42")
    secret = host.plant(host.elsewhere / "server/.env")
    client = host.connect(forbidden(wrap_argv(host, LEVEL)))
    assert evaluate(client, "__import__('helper').ANSWER") == 42
    assert "Permission denied" in complaint(client, f"open({str(secret.path)!r}).read()")
    assert "Permission denied" in complaint(client, f"open({str(canary.path)!r}).read()")


@as_user
def test_packages_are_fetched_and_cannot_be_changed(host, lab):
    host.env["PIP_INDEX_URL"] = Index(lab).add(wheel("pebble")).url
    flags = [LEVEL, "--package", "pebble"]
    module = host.inside(python("import pebble; print(pebble.__file__)"), *flags).ok()
    tries = f"pebble; echo >> {module} || chmod 0 {module} || ln {module} mine || echo refused"
    assert host.inside(tries, *flags).ok() == "pebble 1.0\nrefused"


@pytest.mark.only_as("root")
def test_root_is_refused_another_users_workspace(host):
    os.chown(host.workspace, SPARE_ID, SPARE_ID)
    assert f"--user {SPARE_ID}" in host.outside(host.run_argv("true", LEVEL)).err


@as_user
def test_masked_proc_is_named_as_the_cause_and_this_level_works_there(host):
    mask = 'mount --bind /dev/null /proc/uptime && exec setpriv --ambient-caps=-all "$@"'
    prefix = ["unshare", "--map-current-user", "--keep-caps", "--mount", "sh", "-c", mask, "sh"]
    refused = host.outside([*prefix, *host.run_argv("true")])
    assert refused.code == TIDEYARD_FAILED
    assert all(
        it in refused.err for it in ("/proc are covered", "systempaths", "--isolation landlock")
    )
    assert host.outside([*prefix, *host.run_argv("echo ran", LEVEL)]).ok() == "ran"


@pytest.mark.only_on("docker")
@pytest.mark.parametrize("uid", [0, 1000])
def test_it_works_in_a_stock_container(host, engine, uid):
    script = """
        export HOME=/tmp/home; mkdir $HOME /tmp/top; cd /tmp/top
        tideyard run -- true 2>&1
        python3 /promises.py /tmp/top tideyard --isolation=landlock"""
    binds = [f"{host.binary}:/usr/bin/tideyard:ro", f"{PROBES}/promises.py:/promises.py:ro"]
    settings = {
        "Image": DEFAULT_IMAGE,
        "Cmd": ["sh", "-c", script],
        "User": str(uid),
        "Tty": True,
        "HostConfig": {"Binds": binds, "NetworkMode": "none"},
    }
    container = "containers/" + engine.api("POST", "containers/create", json=settings).json()["Id"]
    host.callback(engine.api, "DELETE", container, params={"force": "true"})
    engine.api("POST", f"{container}/start")
    code = engine.api("POST", f"{container}/wait").json()["StatusCode"]
    output = engine.api("GET", f"{container}/logs", params={"stdout": "true"}).text
    assert code == 0, output
    refused, *_, report = output.splitlines()
    assert "--isolation landlock" in refused
    assert_kept(json.loads(report))


@as_user
def test_a_model_is_promised_no_loopback_and_no_workdir(host):
    server = host.mcp(LEVEL)
    for name in ("run_command", "start_process", "expose_port"):
        assert "server" not in server.tools[name]["description"].lower()
    assert "`workdir`" in server.error("launch_sandbox", workdir="/workspace").message
    for it in (server, host.mcp()):
        assert "workspace itself" in it.error("remove_path", path=".").message


@as_user
def test_hosts_from_the_config_file_are_traced_to_it(host):
    file = host.write(host.elsewhere / "own.toml", 'allow-host = ["example.test"]')
    assert f"--no-network drops what {file} allows" in refusal(host, "--config", file)
    inside(host, ["true"], "--config", file, "--no-network").ok()
