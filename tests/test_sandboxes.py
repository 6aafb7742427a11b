"""The `sandboxes` tools: launching, using and ending many sandboxes of one server."""

import json
import os
import re
import signal
import time
from datetime import UTC, datetime

import pytest

from harness.client import text_of
from harness.observe import PATIENCE, Sleeper, snapshot, wait_until
from harness.sandboxes import Launched, cache_of, scratch_directories, statuses

pytestmark = pytest.mark.portable
once = pytest.mark.only_as("user")
# Valid arguments for each tool that works on a sandbox.
CALLS = {
    "run_command": {"command": "touch ran"},
    "start_process": {"command": "touch ran"},
    "read_output": {"process_id": "p1"},
    "send_input": {"process_id": "p1", "text": ""},
    "stop_process": {"process_id": "p1"},
    "list_processes": {},
    "expose_port": {"port": 8080},
    "workspace_info": {},
    "read_file": {"path": "file"},
    "write_file": {"path": "ran", "content": ""},
    "edit_file": {"path": "file", "old_text": "old", "new_text": "new"},
    "list_directory": {},
    "make_directory": {"path": "ran"},
    "remove_path": {"path": "file"},
    "execute_command": {"command": ["touch", "ran"]},
    "extend_sandbox": {"timeout_seconds": 60},
    "push_file": {"local_path": "file", "sandbox_path": "file"},
    "pull_file": {"local_path": "ran", "sandbox_path": "file"},
}


def expiry(data):
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z", data["expires_at"])
    return datetime.fromisoformat(data["expires_at"]).astimezone(UTC).timestamp()


def assert_expires_in(seconds, action):
    before = time.time()
    data = action()
    # The time may be rounded to a second.
    assert before + seconds - 1 <= expiry(data) <= time.time() + seconds + 1
    return data


def assert_every_call_fails(host, server, sandbox_id, code, named):
    host.write("file", "old")
    before = snapshot(host.workspace)
    for tool, arguments in CALLS.items():
        error = server.error(tool, sandbox_id=sandbox_id, **arguments)
        assert (tool, error.code) == (tool, code)
        assert named in error.message
    assert snapshot(host.workspace) == before, "it must not fall back to the default sandbox"


class TestLaunch:
    def test_new_sandbox_is_running_and_empty(self, host, server):
        host.write("operators-file", "")
        sandbox = Launched(server)
        assert re.fullmatch(r"sb[0-9a-f]{24,}", sandbox.id), "an id must be too long to guess"
        assert (sandbox.details["status"], sandbox.details["workdir"]) == ("running", "/workspace")
        assert sandbox.output("pwd; ls -A") == "/workspace"
        assert sandbox.call("workspace_info")["workspace"] == "/workspace"
        assert server.output("ls -A") == "operators-file"

    @once
    def test_list_has_launched_sandboxes_only(self, host, server):
        server.output("true")
        assert statuses(server) == {}
        first, second = Launched(server), Launched(server)
        first.call("terminate_sandbox")
        assert statuses(server) == {first.id: "stopped", second.id: "running"}
        assert second.listed()["backend"] == host.backend.name
        assert second.listed()["expires_at"] == second.details["expires_at"]

    @pytest.mark.requires("mounts")
    def test_workdir_is_where_the_empty_workspace_appears(self, server):
        sandbox = Launched(server, workdir="/app/my project")
        assert sandbox.details["workdir"] == "/app/my project"
        assert sandbox.output("pwd; ls -A; echo made > file") == "/app/my project"
        assert sandbox.call("read_file", path="/app/my project/file")["content"] == "made\n"

    @pytest.mark.requires("mounts")
    def test_workdir_that_names_a_host_directory_does_not_open_it(self, host, server, canary):
        sandbox = Launched(server, workdir=str(host.elsewhere))
        assert sandbox.output("ls -A; echo changed > secret.txt") == ""
        assert canary.intact

    @pytest.mark.requires("native")
    @once
    @pytest.mark.parametrize(
        "workdir",
        ["relative", "", "/", "/usr", "/usr/bin/x", "/etc", "/proc/1", "/dev", "/app/../usr"],
    )
    def test_workdir_over_a_system_path_is_refused(self, server, workdir):
        error = server.error("launch_sandbox", workdir=workdir)
        assert error.code == "invalid_argument"
        assert "workdir" in error.message
        assert statuses(server) == {}

    @once
    def test_environment_is_the_operators_and_the_callers(self, host):
        host.env["UNSHARED"] = "canary"
        server = host.mcp("--env", "OPERATOR=o")
        sandbox = Launched(server, env={"CALLER": "c d"}, secrets={"SECRET": "s"})
        show = "echo $OPERATOR,$CALLER,$SECRET,$UNSHARED"
        assert sandbox.output(show) == "o,c d,s,"
        assert Launched(server).output(show) == server.output(show) == "o,,,"

    @once
    def test_secrets_are_never_logged_or_echoed(self, host):
        log = host.elsewhere / "audit.jsonl"
        server = host.mcp("--audit-log", log)
        secrets = {"API_KEY": "canary-secret"}
        sandbox = Launched(server, secrets=secrets)
        assert sandbox.output("echo ${#API_KEY}") == "13"
        refusal = server.error("launch_sandbox", secrets=secrets, gpu_type="A100")
        told = [sandbox.details, sandbox.listed(), sandbox.call("workspace_info"), refusal.message]
        assert server.close() == 0
        assert "launch_sandbox" in log.read_text()
        assert sandbox.id in log.read_text()
        assert "canary-secret" not in log.read_text() + server.log + json.dumps(told)

    @pytest.mark.requires("native")
    @once
    @pytest.mark.parametrize(
        "arguments",
        [{"gpu_type": "A100"}, {"gpu_count": 1}],
        ids=lambda arguments: next(iter(arguments)),
    )
    def test_what_native_cannot_do_is_refused_with_a_back_end_that_can(self, server, arguments):
        error = server.error("launch_sandbox", **arguments)
        assert error.code == "unsupported"
        assert next(iter(arguments)) in error.message
        assert re.search("docker|podman|kubernetes|e2b|modal", error.message)
        assert statuses(server) == {}

    @once
    def test_asking_for_nothing_is_not_refused(self, server):
        nothing = {"apt_packages": [], "pip_packages": [], "gpu_count": 0, "volumes": {}, "env": {}}
        assert Launched(server, **nothing).output("echo ran") == "ran"

    @pytest.mark.requires("native")
    @once
    @pytest.mark.parametrize(
        ("arguments", "named"),
        [
            ({"timeout_seconds": 0}, "timeout_seconds"),
            ({"timeout_seconds": -1}, "timeout_seconds"),
            ({"timeout_seconds": 1e300}, "timeout_seconds"),
            ({"memory": 0}, "memory"),
            ({"memory": -1}, "memory"),
            ({"memory": 2**63}, "memory"),
            ({"cpu": 0}, "cpu"),
            ({"cpu": -1}, "cpu"),
            ({"env": {"A=B": "c"}}, "env"),
            ({"env": {"COLOUR": "b\0c"}}, "COLOUR"),
            ({"network": True}, "network"),
        ],
        ids=str,
    )
    def test_bad_argument_is_named(self, server, arguments, named):
        error = server.error("launch_sandbox", **arguments)
        assert error.code == "invalid_argument"
        assert named in error.message
        assert statuses(server) == {}

    @pytest.mark.requires("native")
    @once
    def test_group_can_be_offered_alone_or_left_out(self, host):
        server = host.mcp("--tools", "sandboxes")
        assert "run_command" not in server.tools
        assert Launched(server).execute("echo", "hi")["stdout"] == "hi\n"
        assert "launch_sandbox" not in host.mcp("--tools", "terminal,files").tools


class TestSandboxId:
    def test_tools_act_on_the_named_sandbox(self, host, server):
        sandbox = Launched(server)
        sandbox.call("make_directory", path="notes")
        sandbox.call("write_file", path="notes/a", content="draft")
        sandbox.call("edit_file", path="notes/a", old_text="draft", new_text="final")
        assert sandbox.call("read_file", path="/workspace/notes/a")["content"] == "final"
        assert sandbox.output("cat a", cwd="notes") == "final"
        assert [entry["name"] for entry in sandbox.call("list_directory")["entries"]] == ["notes"]
        assert os.listdir(host.workspace) == []
        sandbox.call("remove_path", path="notes", recursive=True)
        assert sandbox.output("ls -A") == ""

        process = {"process_id": sandbox.start("cat")}
        sandbox.call("send_input", **process, text="echo")
        assert sandbox.call("read_output", **process, wait_seconds=PATIENCE)["output"] == "echo"
        assert any(entry["running"] for entry in sandbox.call("list_processes")["processes"])
        assert server.call("list_processes")["processes"] == []
        assert sandbox.call("stop_process", **process)["status"] == "stopped"

    @pytest.mark.requires("native")
    @once
    def test_every_tool_that_works_on_a_sandbox_takes_it(self, server):
        without = {
            name
            for name, tool in server.tools.items()
            if "sandbox_id" not in tool["inputSchema"].get("properties", {})
        }
        assert without == {"launch_sandbox", "list_sandboxes"}

    @pytest.mark.requires("native")
    @once
    @pytest.mark.parametrize("sandbox_id", ["sb" + "0" * 32, "", "../x"])
    def test_unknown_id_is_refused(self, host, server, sandbox_id):
        assert_every_call_fails(host, server, sandbox_id, "unknown_sandbox", sandbox_id)
        assert server.error("terminate_sandbox", sandbox_id=sandbox_id).code == "unknown_sandbox"

    @pytest.mark.requires("native")
    @once
    def test_id_means_nothing_to_another_server(self, host, server):
        sandbox = Launched(server)
        assert host.mcp().error("list_processes", sandbox_id=sandbox.id).code == "unknown_sandbox"
        assert sandbox.call("list_processes")["processes"] == []


@pytest.mark.any_engine
@once
class TestExecuteCommand:
    @pytest.fixture
    def sandbox(self, server):
        return Launched(server)

    def test_streams_are_apart_and_failure_is_a_result(self, sandbox):
        call = sandbox.begin(
            "execute_command", command=["sh", "-c", "echo o1; echo e2 >&2; exit 37"]
        )
        result = call.data()
        assert (result["stdout"], result["stderr"], result["returncode"]) == ("o1\n", "e2\n", 37)
        assert result["execution_time"] >= 0
        assert not {"killed", "omitted_bytes"} & result.keys()
        assert all(part in text_of(call.request.result()) for part in ("o1", "e2", "37"))

    def test_arguments_meet_no_shell(self, sandbox):
        words = ["$HOME", "*", "a b", "'q\"", "", "; touch ran", "é\n"]
        assert sandbox.execute("printf", "%s|", *words)["stdout"] == "|".join(words) + "|"
        assert sandbox.output("ls -A") == ""

    def test_stdin_is_empty(self, sandbox):
        result = sandbox.execute("cat")
        assert (result["stdout"], result["returncode"]) == ("", 0)

    def test_cwd_stays_in_the_workspace(self, sandbox):
        sandbox.output("mkdir sub")
        assert sandbox.execute("pwd", cwd="sub")["stdout"] == "/workspace/sub\n"
        error = sandbox.error("execute_command", command=["pwd"], cwd="/usr")
        assert error.code == "outside_workspace"

    def test_signal_is_128_and_its_number(self, sandbox):
        assert sandbox.execute("sh", "-c", "kill -USR1 $$")["returncode"] == 128 + signal.SIGUSR1

    def test_missing_program_is_named(self, sandbox):
        error = sandbox.error("execute_command", command=["frobnicate"])
        assert (error.code, "frobnicate" in error.message) == ("not_found", True)

    def test_timeout_keeps_the_output_and_leaves_no_survivor(self, sandbox):
        sleeper = Sleeper()
        script = f"echo partial; setsid {sleeper} & {sleeper}"
        result = sandbox.execute("sh", "-c", script, timeout_seconds=1)
        assert (result["killed"], result["stdout"]) == ("timeout", "partial\n")
        assert result["returncode"] == 128 + signal.SIGTERM
        sleeper.assert_gone()
        assert sandbox.execute("true")["returncode"] == 0

    def test_long_output_keeps_its_head_and_tail(self, sandbox):
        result = sandbox.execute("sh", "-c", "seq 200000; seq 200000 >&2")
        assert len(result["stdout"]) + len(result["stderr"]) <= 60_000
        assert result["omitted_bytes"] > 2_000_000
        for stream in (result["stdout"], result["stderr"]):
            assert stream.startswith("1\n2\n")
            assert stream.endswith("199999\n200000\n")

    def test_bytes_that_are_not_text_are_replaced(self, sandbox):
        assert sandbox.execute("printf", r"a\377b")["stdout"] == "a\ufffdb"

    def test_cancelling_ends_the_process_tree(self, sandbox):
        sleeper = Sleeper()
        script = f"setsid {sleeper} & {sleeper}"
        call = sandbox.begin("execute_command", command=["sh", "-c", script], timeout_seconds=99)
        sleeper.wait_started(2)
        call.request.cancel()
        sleeper.assert_gone()
        assert sandbox.execute("true")["returncode"] == 0

    @pytest.mark.requires("native")
    @pytest.mark.parametrize("command", [[], "echo hi", ["echo", 1], ["echo", "a\0b"]], ids=repr)
    def test_command_must_be_an_argv_list(self, sandbox, command):
        error = sandbox.error("execute_command", command=command)
        assert error.code == "invalid_argument"
        assert "command" in error.message


class TestEnding:
    def test_terminate_ends_its_processes_and_no_others(self, server):
        ended, kept = Sleeper(), Sleeper()
        sandbox, bystander = Launched(server), Launched(server)
        sandbox.start(f"trap '' TERM; setsid {ended} & {ended}")
        bystander.start(kept)
        ended.wait_started(2)
        kept.wait_started()
        assert sandbox.call("terminate_sandbox")["status"] == "stopped"
        ended.assert_gone()
        assert kept.pids()
        assert sandbox.call("terminate_sandbox")["status"] == "stopped"

    @once
    def test_call_on_a_terminated_sandbox_says_why(self, host, server):
        sandbox = Launched(server)
        sandbox.call("terminate_sandbox")
        assert_every_call_fails(host, server, sandbox.id, "sandbox_not_running", "terminated")

    @once
    @pytest.mark.parametrize("tool", ["run_command", "execute_command"])
    def test_call_in_flight_is_answered_when_its_sandbox_is_terminated(self, server, tool):
        sandbox, sleeper = Launched(server), Sleeper()
        call = sandbox.begin(tool, command=str(sleeper) if tool == "run_command" else sleeper.argv)
        sleeper.wait_started()
        sandbox.call("terminate_sandbox")
        assert call.error().code == "sandbox_not_running"
        assert "terminated" in call.error().message

    @once
    def test_lifetime_ends_a_sandbox_unprompted_and_leaves_the_reason(self, host, server):
        sandbox, sleeper = Launched(server, timeout_seconds=3), Sleeper()
        sandbox.start(sleeper)
        sleeper.wait_started()
        sleeper.assert_gone()
        assert time.time() >= expiry(sandbox.details) - 1
        sandbox.wait_stopped()
        assert sandbox.call("terminate_sandbox")["status"] == "stopped"
        assert_every_call_fails(host, server, sandbox.id, "sandbox_not_running", "lifetime")
        assert server.output("echo alive") == "alive"

    @pytest.mark.requires("native")
    @once
    def test_default_lifetime_is_ten_minutes_or_the_operators(self, host, server):
        assert_expires_in(600, lambda: server.call("launch_sandbox"))
        assert_expires_in(7200, lambda: server.call("launch_sandbox", timeout_seconds=7200))
        for lifetime, expected in [("100", 100), ("1000", 600)]:
            capped = host.mcp("--lifetime", lifetime)
            assert_expires_in(expected, lambda capped=capped: capped.call("launch_sandbox"))

    @once
    def test_extended_sandbox_outlives_its_twin(self, server):
        extended = Launched(server, timeout_seconds=3)
        data = assert_expires_in(90, lambda: extended.call("extend_sandbox", timeout_seconds=90))
        Launched(server, timeout_seconds=3).wait_stopped()
        assert extended.output("echo alive") == "alive"
        assert extended.listed()["expires_at"] == data["expires_at"]

    @once
    def test_extension_counts_from_now_so_it_can_shorten(self, server):
        sandbox = Launched(server)
        assert_expires_in(1, lambda: sandbox.call("extend_sandbox", timeout_seconds=1))
        sandbox.wait_stopped()
        assert "lifetime" in sandbox.error("list_processes").message

    @pytest.mark.requires("native")
    @once
    def test_extension_cannot_pass_the_operators_lifetime_counted_from_the_launch(self, host):
        sandbox = Launched(host.mcp("--lifetime", "100"), timeout_seconds=50)
        sandbox.output("sleep 2")
        error = sandbox.error("extend_sandbox", timeout_seconds=99)
        assert error.code == "permission_denied"
        assert "--lifetime" in error.message
        assert sandbox.listed()["expires_at"] == sandbox.details["expires_at"]
        assert_expires_in(60, lambda: sandbox.call("extend_sandbox", timeout_seconds=60))


@pytest.mark.requires("mounts")
class TestScratch:
    @staticmethod
    def litter(server, **arguments):
        sandbox = Launched(server, **arguments)
        sandbox.output("mkdir -p a/b && touch a/b/litter ~/litter /tmp/litter && chmod 0 a/b a")
        return sandbox

    @pytest.mark.parametrize("ending", ["terminate", "lifetime"])
    def test_ended_sandbox_leaves_none(self, host, server, ending):
        server.output("true")
        before = scratch_directories(host)
        sandbox = self.litter(server)
        assert scratch_directories(host) != before
        if ending == "terminate":
            sandbox.call("terminate_sandbox")
        else:
            sandbox.call("extend_sandbox", timeout_seconds=1)
        wait_until(lambda: scratch_directories(host) == before, "the scratch space to go")
        assert not list(host.root.rglob("litter"))

    @pytest.mark.parametrize("ending", ["stdin", "SIGTERM"])
    @pytest.mark.as_root_too
    def test_server_that_exits_leaves_none(self, host, server, ending):
        sleeper = Sleeper()
        for _ in range(3):
            self.litter(server).start(sleeper)
        sleeper.wait_started(3)
        assert scratch_directories(host)
        if ending == "stdin":
            server.close()
        else:
            server.process.terminate()
            server.process.wait(PATIENCE)
        sleeper.assert_gone()
        assert not list(cache_of(host).glob("scratch/*"))

    @pytest.mark.as_root_too
    def test_next_start_removes_what_a_killed_server_left_and_nothing_in_use(self, host):
        killed, living, sleeper = host.mcp(), Launched(host.mcp()), Sleeper()
        living.output("echo kept > file")
        in_use = set(scratch_directories(host))
        self.litter(killed).start(sleeper)
        sleeper.wait_started()
        abandoned = set(scratch_directories(host)) - in_use
        assert abandoned
        killed.process.kill()
        killed.process.wait(PATIENCE)
        sleeper.assert_gone(within=2)
        host.mcp().output("true")
        wait_until(lambda: not any(map(os.path.exists, abandoned)), "the abandoned space to go", 10)
        assert living.output("cat file") == "kept"

    def test_descriptors_return_after_many_sandboxes(self, server):
        def churn(count):
            for _ in range(count):
                sandbox = Launched(server)
                sandbox.execute("true")
                sandbox.call("terminate_sandbox")

        def descriptors():
            return len(os.listdir(f"/proc/{server.process.pid}/fd"))

        churn(2)
        before = descriptors()
        churn(10)
        wait_until(lambda: descriptors() <= before, "the descriptors to be closed")
        assert set(statuses(server).values()) == {"stopped"}
