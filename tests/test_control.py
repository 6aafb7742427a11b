"""`ps`, `exec`, `logs`, `allow`, `deny`, `stop`, `--detach` and `attach`."""

import json
import os
import signal
import threading

import pytest
from e2b import Sandbox
from prometheus_client.parser import text_string_to_metric_families

from harness.control import detach, enter, logs, ps, read_line, sockets, start
from harness.e2b import E2bServer
from harness.host import probe, python
from harness.lab import API, PRIVATE, PUBLIC, allow, curl
from harness.observe import PATIENCE, Sleeper, wait_until
from harness.terminal import Terminal
from harness.web import WebServer
from harness.wrap import evaluate, wrapped

pytestmark = pytest.mark.needs("curl")
REFUSED = "permission denied: one end of the control socket"


@pytest.mark.portable(in_turn=True)
@pytest.mark.as_root_too
def test_a_denied_host_is_seen_and_allowed_while_a_dev_server_runs_on(host, lab):
    site = lab.site(API)
    lab.site(address="127.0.0.1", ports=(5432,))
    serve = "python3 -u -m http.server 8000 --bind 127.0.0.1 2>&1"
    owner = start(host, command=serve)
    assert "Serving" in read_line(owner)
    (row,) = ps(host)
    assert (row["name"], row["status"], row["backend"]) == ("web", "running", host.backend.name)
    assert (row["workspace"], row["denied_hosts"]) == (str(host.workspace), [])
    assert serve in row["command"]
    assert row["memory_bytes"] > 1 << 20

    follower = host.spawn([host.binary, "logs", "web", "--follow", "--json"], bufsize=0)
    assert serve in json.loads(read_line(follower))["message"]
    denied = enter(host, "web", curl(f"http://{API}/"))
    assert denied.failed
    assert f"tideyard allow {row['id'][:12]} {API}" in denied.err
    while (entry := json.loads(read_line(follower)))["event"] != "denial":
        pass
    assert (entry["host"], ps(host)[0]["denied_hosts"], lab.dns.asked) == (API, [API], [])

    host.tideyard("allow", "web", API).ok()
    assert enter(host, row["id"][:6], curl(f"http://{API}/")).ok() == "hello"
    assert site.hosts == [API]
    assert enter(host, "web", curl("http://localhost:5432/")).failed
    host.tideyard("allow", "web", "localhost:5432").ok()
    assert enter(host, "web", curl("http://localhost:5432/")).ok() == "hello"
    assert "Directory listing" in enter(host, row["id"], curl("http://127.0.0.1:8000/")).ok()

    host.tideyard("stop", "web").ok()
    assert (ps(host), sockets(host)) == ([], [])
    assert (owner.wait(PATIENCE), follower.wait(PATIENCE)) == (128 + signal.SIGTERM, 0)
    assert b'"stop"' in follower.stdout.read()


def test_a_live_rule_means_what_the_flag_would_and_deny_cuts_connections(host, lab, gateway):
    lab.site("intranet.corp.test", address=PRIVATE)
    lab.site("loop.test", address="127.0.0.1")
    lab.dns.records["slow.test"], done = PUBLIC, threading.Event()
    host.callback(done.set)
    head = b"HTTP/1.0 200 OK\r\nContent-Length: 99\r\n\r\nfirst\n"
    lab.serve(lambda it: (it.recv(999), it.sendall(head), done.wait()), PUBLIC, 8080)
    audit = host.elsewhere / "audit.jsonl"
    start(host, *gateway, f"--audit-log={audit}")
    for rule, name, is_reached in [
        ("*.corp.test", "intranet.corp.test", False),
        ("intranet.corp.test", "intranet.corp.test", True),
        ("loop.test", "loop.test", False),
    ]:
        host.tideyard("allow", "web", rule).ok()
        assert (enter(host, "web", curl(f"http://{name}/")).code == 0) == is_reached, rule

    host.tideyard("allow", "web", "slow.test:8080").ok()
    download = curl("--no-buffer", "--max-time", "170", "http://slow.test:8080/")
    process = host.spawn([host.binary, "exec", "web", "--", *download], bufsize=0)
    assert read_line(process) == "first\n"
    host.tideyard("deny", "web", "slow.test").ok()
    assert process.wait(PATIENCE) != 0
    assert "the operator has denied it" in enter(host, "web", download).err
    records = map(json.loads, audit.read_text().splitlines())
    actions = [(it["action"], it["host"]) for it in records if it["event"] == "control"]
    assert actions[-2:] == [("allow", "slow.test:8080"), ("deny", "slow.test")]


def test_a_live_rule_lifts_no_request_rule(host, lab):
    site = lab.site(API)
    start(host, f"--allow-request=GET {API}/")
    refusal = host.tideyard("allow", "web", API)
    assert refusal.failed
    assert "the request rules still bind" in refusal.err
    host.tideyard("deny", "web", API).ok()
    host.tideyard("allow", "web", API).ok()
    assert enter(host, "web", curl(f"http://{API}/")).ok() == "hello"
    assert "403" in enter(host, "web", curl("--data", "x", f"http://{API}/")).err
    host.tideyard("deny", "web", API).ok()
    assert enter(host, "web", curl(f"http://{API}/")).failed
    assert len(site.requests) == 1


def test_a_host_that_is_allowed_late_goes_through_the_companys_proxy(host, lab):
    lab.dns.records[API], heard = PUBLIC, []
    lab.serve(lambda connection: heard.append(connection.recv(999)), "127.0.0.1", 3128)
    host.env["HTTPS_PROXY"] = "http://127.0.0.1:3128"
    start(host)
    host.tideyard("allow", "web", API).ok()
    assert enter(host, "web", curl(f"http://{API}/")).failed
    assert heard[0].startswith(f"CONNECT {API}:80 ".encode())


def test_a_saved_host_is_for_that_workspace_and_costs_no_home(host, lab):
    lab.site(API)
    fetch, before = curl(f"http://{API}/"), sorted(host.workspace.iterdir())
    start(host, command="echo kept > ~/note; cat")
    host.tideyard("allow", "web", API, "--save").ok()
    assert host.inside(f"cat ~/note; {' '.join(fetch)}").ok() == "kept\nhello"
    assert "saved for this workspace" in host.tideyard("explain", "--host", API).ok()
    assert sorted(host.workspace.iterdir()) == before
    assert host.inside(fetch, cwd=host.elsewhere).failed
    assert host.inside(fetch, "--no-network").failed
    host.tideyard("deny", "web", API, "--save").ok()
    assert host.inside(fetch).failed


@pytest.mark.parametrize("flag", ["--no-network", "--isolation=landlock"])
def test_allow_is_refused_where_no_flag_could_allow(host, flag):
    start(host, flag)
    result = host.tideyard("allow", "web", API)
    assert (result.code, flag.split("=")[0] in result.err) == (2, True), result
    assert enter(host, "web", "echo in").ok() == "in"


@pytest.mark.portable
def test_exec_has_the_streams_and_exit_codes_of_run(host):
    host.write("sub/file", "")
    start(host, "--env=TOKEN=hunter2-secret")
    data = os.urandom(1 << 20)
    result = enter(host, "web", "cat; echo -n oops >&2; exit 7", input=data)
    assert (result.code, result.stdout == data, result.err) == (7, True, "oops")
    assert enter(host, "web", "pwd", cwd="sub").ok() == host.seen("sub")
    assert enter(host, "web", "touch made; pwd", cwd="/").ok() == host.seen()
    assert host.path("made").exists()
    for command, code in [(["no-such-program"], 127), (["/dev/null"], 126), ("kill -9 $$", 137)]:
        assert enter(host, "web", command).code == code
    missing = enter(host, "other", "true")
    assert (missing.code, "tideyard ps" in missing.err) == (125, True)

    enter(host, "web", ["echo", "hunter2-secret", "\x1b]0;x\x07\x9b"]).ok()
    text = host.tideyard("logs", "web").ok()
    assert r"echo [redacted] \u{1b}]0;x\u{7}\u{9b}" in text


def test_exec_gives_a_terminal_and_takes_its_command_along_when_killed(host):
    start(host)
    terminal = Terminal(host, rows=31, columns=99).start([host.binary, "exec", "web"])
    terminal.type("stty size\n")
    terminal.expect("31 99")
    terminal.type("exit 3\n")
    assert terminal.wait() == 3
    shell = Terminal(host).start(["bash", "--norc", "-i"])
    shell.type(f"{host.binary} exec web -- sh -c 'echo $((6 * 7)); read word; echo $word$word'\n")
    shell.expect("42\r")
    shell.type("\x1a")
    shell.expect("Stopped")
    assert ps(host)[0]["status"] == "running"
    shell.type("fg\n")
    shell.expect("exec web")
    shell.type("ab\n")
    shell.expect("abab")
    for number, code in [(signal.SIGTERM, 143), (signal.SIGKILL, -9)]:
        sleeper = Sleeper()
        process = host.spawn([host.binary, "exec", "web", "--", *sleeper.argv])
        sleeper.wait_started()
        process.send_signal(number)
        assert process.wait(PATIENCE) == code
        sleeper.assert_gone()


def test_a_stopped_full_screen_program_gives_the_screen_back(host):
    script = r"printf '\033[?1049h\033[?1000hready'; sleep 60"
    terminal = Terminal(host).start(host.run_argv(script, "--name=web"))
    terminal.expect("ready")
    host.tideyard("stop", "web").ok()
    terminal.expect(r"\x1b\[\?1000l.*\x1b\[\?1049l")


def test_names_are_unique_and_ids_must_be(host):
    assert (ps(host), host.tideyard("logs", "web").code) == ([], 1)
    start(host)
    start(host, name=None, command="cat # \x1b[2J")
    for flag, words in [("--name=web", "has that name"), ("--name=../x", "a name is")]:
        result = host.tideyard("run", flag, "--", "touch", "ran")
        assert (result.code, words in result.err) == (125, True), result
    assert not host.path("ran").exists()
    assert "could mean 2 sandboxes" in host.tideyard("stop", "sb").err
    assert "--detach" in host.tideyard("attach", "web").err
    table = host.tideyard("ps").ok()
    assert (len(table.splitlines()), "\x1b" in table) == (3, False)


def test_a_suspended_process_holds_up_nothing_and_a_killed_one_leaves_nothing(host):
    suspended, killed, server = start(host), start(host, name="killed"), host.mcp()
    killed.kill()
    killed.wait()
    for process in (suspended, server.process):
        process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
    result = host.tideyard("ps", "--json")
    assert [(row["name"], row["status"]) for row in json.loads(result.ok())] == [("web", "stopped")]
    assert f"process {server.process.pid} is suspended" in result.err
    assert len(sockets(host)) == 2
    assert "suspended" in enter(host, "web", "true").err
    server.process.send_signal(signal.SIGCONT)
    host.tideyard("stop", "web").ok()
    assert suspended.wait(PATIENCE) == 128 + signal.SIGTERM

    # A socket that takes connections and says nothing.
    mute = sockets(host)[0].with_name(f"{os.getpid()}.sb00.mute")
    listen = "import socket, sys; s = socket.socket(1); s.bind(sys.argv[1]); s.listen(); input()"
    host.spawn(python(listen, mute.name), cwd=mute.parent)
    wait_until(lambda: "mute" in [row["name"] for row in ps(host)], "it to be listed")


def test_the_next_process_clears_what_a_killed_one_has_left(host):
    killed = start(host)
    (stale,) = sockets(host)
    killed.kill()
    killed.wait()
    start(host, name=None)
    wait_until(lambda: not stale.exists(), "the sweep")


def another_store(host):
    """With it, a sandbox's own Tideyard does not know the directory, and does not hide it."""
    return {"XDG_CACHE_HOME": str(host.mkdir(host.elsewhere / "cache"))}


@pytest.mark.only_on("user", "docker")
def test_no_sandbox_can_use_a_socket_whatever_it_is_granted(host):
    start(host)
    (path,), cache = sockets(host), host.env["XDG_CACHE_HOME"]
    knock = probe("control_peer", "client", path)
    assert host.outside(knock).ok().startswith(f"secret readable\n{REFUSED}")
    assert host.inside(["test", "-e", path], f"--writable-root={cache}").failed

    grants = [f"--writable-root={path.parent}", f"--readable-root={host.binary}"]
    levels = [[]]
    if host.backend.name == "native":
        levels = [["--network", "--isolation=no-landlock"]]
        # Before that, such a sandbox cannot make a Unix socket at all.
        if int(host.outside(probe("landlock_version")).ok()) >= 9:
            grants.append(f"--writable-root={path}")
            levels += [[], ["--isolation=landlock"]]
    for flags in levels:
        options = {"env": another_store(host)}
        answer = host.inside(knock, *grants, *flags, **options)
        if host.backend.name == "native":
            assert answer.ok().startswith(REFUSED), flags
            # There it has the host's name, and so finds the directory.
            link = f"mkdir -p ~/c/tideyard/control; ln -sfn {path.parent} ~/c/tideyard/control/"
            nested = f"{link}$(uname -n | tr . _); XDG_CACHE_HOME=~/c {host.binary} stop web"
            assert REFUSED in host.inside(nested, *grants, *flags, **options).err, flags
        else:
            # The kernel may refuse the connection first.
            assert "secret readable" not in answer.out
            assert REFUSED in answer.out or "PermissionError" in answer.err, answer
    assert ps(host)[0]["status"] == "running"


def test_a_socket_that_a_sandbox_has_planted_is_told_nothing(host):
    start(host)
    path = sockets(host)[0].with_name("1.sb00.planted")
    argv = host.run_argv(probe("control_peer", "server", path), f"--writable-root={path.parent}")
    impostor = host.spawn(argv, env=another_store(host), bufsize=0)
    assert read_line(impostor) == "listening\n"
    result = enter(host, "planted", "cat", input="a password")
    assert (result.code, REFUSED in result.err) == (125, True), result
    assert impostor.communicate(timeout=PATIENCE)[0] == b""


@pytest.mark.only_as("root")
def test_another_user_is_refused_even_where_the_modes_let_them_in(host):
    start(host)
    (path,) = sockets(host)
    as_other = ["setpriv", "--reuid=60124", "--regid=60124", "--clear-groups"]
    assert "Permission denied" in host.outside([*as_other, host.binary, "ps"], cwd="/").err
    for opened in (path, *(it for it in path.parents if it.is_relative_to(host.home))):
        opened.chmod(0o777)
    knock = probe("control_peer", "client", path)
    assert host.outside([*as_other, *knock], cwd="/").ok().startswith(REFUSED)
    assert REFUSED in host.outside([*as_other, host.binary, "stop", "web"], cwd="/").err
    assert enter(host, "web", "echo in").ok() == "in"


@pytest.mark.portable
def test_a_detached_shell_is_attached_resized_left_and_taken_over(host):
    row = detach(host, "echo earlier; printf '\\033[6n'; PS1='ask> ' exec bash --norc")
    assert row["detached"]
    first = Terminal(host, rows=30, columns=90)
    settings = first.settings()
    first.start([host.binary, "attach", "web"]).expect("earlier")
    first.expect("ask> ")
    first.type("stty size\n")
    first.expect("30 90")
    first.resize(40, 120)
    first.type('until [ "$(stty size)" = "40 120" ]; do sleep 0.05; done; echo $((6 * 7))\n')
    first.expect("42\r")
    first.type("\x1c")
    assert (first.wait(), first.settings()) == (0, settings)

    second = Terminal(host).start([host.binary, "attach", row["id"]])
    second.expect("42\r")
    assert "\x1b[6n" not in second.screen
    third = Terminal(host).start([host.binary, "attach", "web"])
    third.expect("42\r")
    assert (second.wait(), "another terminal" in second.screen) == (0, True)
    third.type("exit 9\n")
    assert third.wait() == 9
    assert ps(host) == []
    assert logs(host, "web", "control")[-1]["message"] == "exited with 9"


def test_a_detached_sandbox_needs_no_viewer_and_ends_with_its_process(host):
    missing = host.tideyard("run", "--detach", "--", "no-such-program")
    assert (missing.code, missing.out, "not found" in missing.err) == (127, "", True)
    sleeper = Sleeper()
    row = detach(host, f"printf '\\033[?2004h'; seq 100000; {sleeper}")
    sleeper.wait_started()
    viewer = Terminal(host).start([host.binary, "attach", "web"])
    viewer.expect(r"\x1b\[\?2004h")
    viewer.expect("99999\r\n100000")
    assert "\n1000\r" not in viewer.screen
    assert os.getsid(row["pid"]) == row["pid"]
    os.kill(row["pid"], signal.SIGKILL)
    sleeper.assert_gone()
    assert viewer.wait() == 125

    detach(host, f"printf 'last \\033[1mwords\\n'; {sleeper}", name="other")
    sleeper.wait_started()
    host.tideyard("stop", "other").ok()
    assert logs(host, "other", "output")[0]["message"] == r"last \u{1b}[1mwords"


def test_the_sandboxes_of_mcp_and_wrap_are_controlled_too(host, lab):
    lab.site(API)
    server, child = host.mcp(), wrapped(host)
    launched = server.call("launch_sandbox")["sandbox_id"]
    assert evaluate(child, "1 + 1") == 2
    rows = {row["id"]: row for row in ps(host)}
    assert sorted(row["command"][:12] for row in rows.values()).count("tideyard mcp") == 2
    (third,) = (id for id, row in rows.items() if "probe.py" in row["command"])
    assert enter(host, third, "echo in").ok() == "in"

    host.tideyard("allow", launched, API).ok()
    assert host.tideyard("allow", launched, API, "--save").code == 2
    assert server.output(f"curl -sS {API}", sandbox_id=launched) == "hello"
    assert server.call("workspace_info", sandbox_id=launched)["allowed_hosts"] == [API]
    assert server.run(f"curl -sS {API}")["exit_code"] != 0
    assert [entry["message"] for entry in logs(host, launched, "connection")] == [f"{API}:80"]
    host.tideyard("stop", launched).ok()
    assert (
        "the operator stopped it"
        in server.error("run_command", command=":", sandbox_id=launched).message
    )


def metrics(server, **headers):
    reply = server.fetch("GET", "/metrics", headers=headers)
    assert reply.status == 200
    assert reply.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    families = list(text_string_to_metric_families(reply.text))
    assert all(it.documentation and it.type in ("counter", "gauge") for it in families)
    return {
        (it.name, *it.labels.values()): it.value for family in families for it in family.samples
    }


def test_metrics_of_mcp_count_what_happens_and_need_the_token(host, lab):
    lab.site(API)
    server = WebServer(host, *allow(API), "--max-sandboxes=5")
    assert server.fetch("GET", "/metrics", headers={"Authorization": None}).status == 401
    before = metrics(server)
    client = server.client("2025-11-25")
    client.call("launch_sandbox")
    client.run(f"curl -s {API} {API}:81")
    after = metrics(server)
    for key in [
        ("tideyard_sandboxes", "running"),
        ("tideyard_sandboxes_started_total",),
        ("tideyard_commands_total",),
        ("tideyard_connections_total", "allowed"),
        ("tideyard_connections_total", "denied"),
    ]:
        assert after[key] - before[key] == 1, key
    assert after["tideyard_sandboxes_limit",] == 5
    assert (
        min(after["tideyard_sandboxes_memory_bytes",], after["process_resident_memory_bytes",]) > 0
    )


def test_serve_has_metrics_and_its_paused_sandboxes_are_listed(host):
    api = E2bServer(host)
    assert api.fetch("GET", "/metrics", headers={"X-API-Key": None}).status == 401
    sandbox = Sandbox.create()
    assert enter(host, sandbox.sandbox_id, "pwd").ok() == "/home/user"
    sandbox.pause()
    assert [(row["id"], row["status"]) for row in ps(host)] == [(sandbox.sandbox_id, "paused")]
    assert "paused" in enter(host, sandbox.sandbox_id, "true").err
    bearer = {"X-API-Key": None, "Authorization": f"Bearer {api.env['E2B_API_KEY']}"}
    assert metrics(api, **bearer)["tideyard_sandboxes", "paused"] == 1
    host.tideyard("stop", sandbox.sandbox_id).ok()
    assert api.api("GET", f"/sandboxes/{sandbox.sandbox_id}")[0] == 404
