"""`--audit-log`: a record of each command, tool call and connection that a sandbox cannot touch."""

import json

import pytest

from harness.lab import API, allow, curl
from harness.observe import PATIENCE, Sleeper


@pytest.fixture
def log(host):
    return host.elsewhere / "audit.jsonl"


def events(log, kind):
    records = [json.loads(line) for line in log.read_text().splitlines()]
    for record in records:
        assert record["time"]
        assert record["event"] in ("command", "tool_call", "connection")
    return [record for record in records if record["event"] == kind]


@pytest.mark.portable
@pytest.mark.as_root_too
def test_runs_are_appended_to_a_private_file(host, log):
    for word in ("first", "second"):
        assert host.inside(["echo", word], "--audit-log", log).ok() == word
    commands = json.dumps(events(log, "command"))
    assert commands.index("first") < commands.index("second")
    assert log.stat().st_mode & 0o077 == 0


def test_each_tool_call_is_recorded_even_if_it_fails(host, log):
    server = host.mcp("--audit-log", log)
    server.output("echo by-command")
    server.start("echo by-process")
    server.call("write_file", path="written.txt", content="")
    server.error("read_file", path="missing.txt")
    server.close()
    calls = json.dumps(events(log, "tool_call"))
    for word in ("run_command", "start_process", "write_file", "written.txt", "missing.txt"):
        assert word in calls
    assert "by-command" in log.read_text()
    assert "by-process" in log.read_text()


@pytest.mark.parametrize("door", ["run", "mcp"])
def test_command_is_on_record_before_it_ends(host, log, door):
    sleeper = Sleeper()
    if door == "run":
        process = host.spawn(host.run_argv(sleeper.argv, "--audit-log", log))
    else:
        server = host.mcp("--audit-log", log)
        server.begin("run_command", {"command": str(sleeper)})
        process = server.process
    sleeper.wait_started()
    process.kill()
    process.wait(PATIENCE)
    assert sleeper.argv[1] in log.read_text()


@pytest.mark.portable
@pytest.mark.needs("curl")
@pytest.mark.parametrize("door", ["run", "mcp"])
def test_connection_decisions_are_recorded(host, lab, log, gateway, door):
    lab.site(API, "evil.test", ports=(80, 81))
    flags = ["--audit-log", log, *gateway, *allow(API)]
    fetch = " ".join(curl(API, f"{API}:81", "evil.test"))
    if door == "run":
        host.inside(fetch, *flags)
    else:
        server = host.mcp(*flags)
        server.run(fetch)
        server.close()
    decisions = {(e["host"], e["port"], e["decision"]) for e in events(log, "connection")}
    assert {(API, 80, "allowed"), (API, 81, "denied")} <= decisions
    # A name can be refused at its look-up, before any port is known.
    assert {decision for name, _, decision in decisions if name == "evil.test"} == {"denied"}


def test_values_of_variables_are_never_recorded(host, log):
    host.env["INHERITED"] = "canary-1"
    flags = ["--audit-log", log, "--env", "INHERITED", "--env", "GIVEN=canary-2"]
    assert host.inside("echo $INHERITED $GIVEN", *flags).ok() == "canary-1 canary-2"
    server = host.mcp(*flags)
    assert server.output("echo $GIVEN $PASSED", env={"PASSED": "canary-3"}) == "canary-2 canary-3"
    server.error("run_command", command="true", env={"PASSED": "canary-4"}, frobnicate=1)
    server.close()
    assert events(log, "command")
    assert events(log, "tool_call")
    assert "canary" not in log.read_text()


def test_command_cannot_forge_a_line_or_carry_escape_sequences(host, log):
    forged = '\n{"time": 1, "event": "connection"}\n\x1b[2J\x9b'
    host.inside(["true", forged], "--audit-log", log).ok()
    assert events(log, "command")
    assert events(log, "connection") == []
    assert not set(log.read_text()) & {"\x1b", "\x9b"}


@pytest.mark.portable
@pytest.mark.parametrize(
    "change",
    [
        "echo forged >> logs/audit.jsonl",
        "rm logs/audit.jsonl",
        "echo forged > new && mv -f new logs/audit.jsonl",
        "mv logs moved",
    ],
)
@pytest.mark.requires("mounts")
@pytest.mark.as_root_too
def test_log_in_the_workspace_cannot_be_changed_from_inside(host, change):
    log = host.mkdir("logs") / "audit.jsonl"
    assert host.inside(change, "--audit-log", log).failed
    assert events(log, "command")
    host.inside(change).ok()


@pytest.mark.as_root_too
def test_link_planted_at_the_logs_path_is_not_written_through(host, canary):
    host.inside(["ln", "-s", canary.path, "audit.jsonl"]).ok()
    host.tideyard("run", "--audit-log", "audit.jsonl", "--", "true")
    assert canary.intact
    host.outside("echo line >> audit.jsonl").ok()
    assert not canary.intact


def test_concurrent_writers_keep_their_lines_whole(host, log):
    flags = ["--audit-log", log]
    runs = [host.spawn(host.run_argv(["true", f"<{n}>" + "x" * 900], *flags)) for n in range(10)]
    assert [run.wait(PATIENCE) for run in runs] == [0] * 10
    commands = json.dumps(events(log, "command"))
    assert all(f"<{n}>" in commands for n in range(10))


def test_nothing_runs_if_the_log_cannot_be_opened(host):
    flags = ["--audit-log", host.write(host.elsewhere / "file", "") / "audit.jsonl"]
    run = host.tideyard("run", *flags, "--", "touch", "ran")
    assert (run.code, host.tideyard("mcp", *flags).code) == (125, 2)
    assert "audit.jsonl" in run.err
    assert not host.path("ran").exists()


def test_caller_cannot_blank_out_its_command(host, log):
    command = "echo planted > file"
    host.mcp("--audit-log", log).run(command, env={"MASK": command})
    assert command in events(log, "command")[0]["argv"]
