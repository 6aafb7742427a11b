"""`run_command` and `workspace_info`."""

import os
import time

import pytest

from harness.client import text_of
from harness.observe import Sleeper, peak_memory, wait_until

pytestmark = pytest.mark.portable
REPLY_LIMIT = 60_000
MIB = 1 << 20


def test_result_of_a_plain_command(host, server):
    result = server.run("echo hi")
    assert (result["exit_code"], result["output"], result["running"]) == (0, "hi\n", False)
    assert result["cwd"] == host.seen()
    assert isinstance(result["process_id"], str)
    assert result["execution_time"] >= 0
    assert not result.keys() & {"killed", "omitted_bytes"}


@pytest.mark.any_engine
@pytest.mark.parametrize(
    ("command", "code"), [("exit 3", 3), ("no-such-program", 127), ("if", 2), ("kill $$", 143)]
)
def test_failing_command_is_a_result(server, command, code):
    assert server.run(command)["exit_code"] == code


@pytest.mark.any_engine
def test_shell_is_bash(server):
    assert server.output("words=(a b); [[ ${words[1]} == b ]] && echo {1..3}") == "1 2 3"


def test_stdout_and_stderr_are_in_order(server):
    output = server.output("for n in {1..200}; do echo $n; echo -$n >&2; done")
    assert output.split() == [f"{sign}{n}" for n in range(1, 201) for sign in ("", "-")]


def test_standard_streams_open_by_name(server):
    script = "cat /dev/stdin > /dev/stdout; echo err > /dev/stderr"
    assert server.output(script, stdin="in\n") == "in\nerr"


def test_stdin_is_empty_unless_given(server):
    assert server.output("cat; echo end") == "end"
    assert server.output("wc -c", stdin="é" * MIB) == str(2 * MIB)
    assert server.output("echo unread", stdin="x" * MIB) == "unread"


@pytest.mark.any_engine
def test_command_longer_than_one_argument_is_refused_by_size(server):
    assert server.output(f"wc -c <<END\n{'x' * 100_000}\nEND") == "100001"
    error = server.error("run_command", command=f"wc -c <<END\n{'x' * 200_000}\nEND")
    assert error.code == "too_large"


def test_env_and_cwd_apply_to_one_call(host):
    server = host.mcp("--env", "A=operator")
    folder = host.seen(host.mkdir("a folder"))
    for cwd in ("a folder", folder, "a folder/../a folder/"):
        result = server.run("echo $A $B; pwd; cd /; export C=1", cwd=cwd, env={"B": "caller"})
        assert (result["output"], result["cwd"]) == (f"operator caller\n{folder}\n", folder)
    assert server.output("echo $A$B$C; pwd") == f"operator\n{host.seen()}"


def test_files_in_tmp_last_between_calls(server):
    server.output("echo kept > /tmp/note")
    assert server.output("cat /tmp/note") == "kept"


@pytest.mark.any_engine
@pytest.mark.parametrize("tool", ["run_command", "start_process"])
@pytest.mark.requires("mounts")
def test_cwd_outside_the_workspace_is_refused(host, tool):
    sibling = host.mkdir(f"{host.workspace}-2")
    host.symlink("link", "/usr")
    server = host.mcp("--writable-root", sibling)
    for cwd in ("..", "/", "/tmp", str(sibling), "../project-2", "link"):
        assert server.error(tool, command="touch ran", cwd=cwd).code == "outside_workspace", cwd
    assert not os.listdir(sibling)
    back_in = f"../{os.path.basename(host.seen())}"
    assert server.call(tool, command="true", cwd=back_in)["cwd"] == host.seen()


@pytest.mark.any_engine
def test_cwd_that_is_no_directory(host, server):
    host.write("file", "")
    missing = server.error("run_command", command="true", cwd="missing")
    assert missing.code == "not_found"
    assert "missing" in missing.message
    assert "directory" in server.error("run_command", command="true", cwd="file").message


@pytest.mark.requires("native")
@pytest.mark.only_as("user")
@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({}, "command"),
        ({"command": ["ls"]}, "command"),
        ({"command": "a\0b"}, "command"),
        ({"command": "true", "timeout_seconds": "soon"}, "timeout_seconds"),
        ({"command": "true", "timeout_seconds": -1}, "timeout_seconds"),
        ({"command": "true", "timeout_seconds": 3601}, "3600"),
        ({"command": "true", "env": {"A": 1}}, "env"),
        ({"command": "true", "env": {"A=B": "1"}}, "env"),
    ],
)
def test_bad_argument_is_named(server, arguments, named):
    error = server.error("run_command", **arguments)
    assert error.code == "invalid_argument"
    assert named in error.message
    assert server.output("echo alive", timeout_seconds=3600) == "alive"


def test_timeout_ends_the_whole_tree_and_keeps_the_output(server):
    sleeper = Sleeper()
    server.output("true")
    started = time.monotonic()
    result = server.run(f"echo so far; setsid {sleeper} & {sleeper}", timeout_seconds=1)
    assert 1 <= time.monotonic() - started < 2
    assert (result["killed"], result["exit_code"], result["running"]) == ("timeout", None, False)
    assert result["output"] == "so far\n"
    assert not sleeper.pids()


def test_timeout_catches_children_of_a_command_that_killed_its_parent(server):
    sleeper = Sleeper()
    server.run(f"setsid {sleeper} & kill -KILL $PPID; {sleeper}", timeout_seconds=1)
    sleeper.assert_gone()
    assert server.output("echo alive") == "alive"


def test_background_child_does_not_hold_the_call_and_lives_until_the_end(server):
    sleeper = Sleeper()
    result = server.run(f"{sleeper} & echo hi")
    assert (result["output"], result["exit_code"], result["running"]) == ("hi\n", 0, False)
    sleeper.wait_started()
    server.run("sleep 99", timeout_seconds=1)
    assert sleeper.pids()
    server.close()
    sleeper.assert_gone(within=2)


@pytest.mark.requires("mounts")
def test_background_child_can_go_on_printing(host, server):
    server.output("(until test -e go; do sleep 0.02; done; seq 100000 && touch survived) &")
    host.write("go", "")
    assert wait_until(host.path("survived").exists, "the child to finish printing")


def test_later_command_can_signal_an_earlier_ones_child(server):
    sleeper = Sleeper()
    pid = server.output(f"{sleeper} & echo $!")
    sleeper.wait_started()
    server.output(f"kill {pid}")
    sleeper.assert_gone()


def test_signal_to_the_own_process_group_harms_nothing_else(server):
    sleeper = Sleeper()
    server.start(sleeper)
    sleeper.wait_started()
    assert server.run("kill -KILL 0")["running"] is False
    assert sleeper.pids()
    assert server.output("echo alive") == "alive"


@pytest.mark.any_engine
def test_long_command_yields_and_is_followed_to_its_end(host):
    server = host.mcp("--yield-after", "1")
    call = server.begin(
        "run_command", {"command": "echo one; until test -e go; do sleep 0.02; done; seq 3; exit 4"}
    )
    result = call.data()
    assert (result["running"], result["exit_code"], result["output"]) == (True, None, "one\n")
    assert "read_output" in text_of(call.request.result())
    host.write("go", "")
    assert server.finish(result["process_id"], since=result["next_offset"]) == ("1\n2\n3\n", 4)


@pytest.mark.any_engine
def test_yielded_command_still_meets_its_timeout(host):
    server, sleeper = host.mcp("--yield-after", "1"), Sleeper()
    result = server.run(sleeper, timeout_seconds=3)
    assert result["running"]
    assert server.finish(result["process_id"]) == ("", None)
    assert not sleeper.pids()


@pytest.mark.any_engine
def test_yield_after_zero_never_yields(host):
    assert host.mcp("--yield-after", "0").output("sleep 1; echo done") == "done"


@pytest.mark.any_engine
def test_character_split_between_writes_stays_whole(server):
    assert server.output(r"printf '\342\202'; sleep .3; printf '\254'") == "€"


@pytest.mark.any_engine
def test_bytes_that_are_not_text_are_replaced(server):
    assert server.output(r"printf 'a\377b\0c\342\202'") == "a\ufffdb\0c\ufffd"


@pytest.mark.any_engine
def test_long_output_keeps_its_head_and_tail_and_can_be_paged(server):
    whole = "".join(f"{n}\n" for n in range(1, 50_001))
    result = server.run("seq 50000")
    assert len(result["output"]) <= REPLY_LIMIT
    assert result["output"].startswith(whole[:1000])
    assert result["output"].endswith(whole[-1000:])
    assert len(whole) - REPLY_LIMIT <= result["omitted_bytes"] < len(whole)
    assert result["output"].startswith(whole[: result["next_offset"]])
    assert server.finish(result["process_id"]) == (whole, 0)


@pytest.mark.any_engine
def test_output_at_the_limit_is_not_clipped(server):
    result = server.run(f"head -c {REPLY_LIMIT} /dev/zero | tr '\\0' x")
    assert result["output"] == "x" * REPLY_LIMIT
    assert "omitted_bytes" not in result


@pytest.mark.any_engine
@pytest.mark.parametrize("padding", ["", "a", "ab"])
def test_characters_stay_whole_at_a_clip_and_across_pages(server, padding):
    whole = padding + "€" * 100_000 + padding
    result = server.run("cat", stdin=whole)
    assert result["omitted_bytes"] > 0
    assert "\ufffd" not in result["output"]
    pages = [page["output"] for page in server.pages(result["process_id"])]
    assert max(map(len, pages)) <= REPLY_LIMIT
    assert "".join(pages) == whole


@pytest.mark.any_engine
@pytest.mark.requires("bulk")
def test_flood_is_cut_off_in_flat_memory(server):
    server.output("true")
    before = peak_memory(server.process.pid)
    result = server.run("head -c 1G /dev/zero")
    assert (result["killed"], result["exit_code"]) == ("output_limit", None)
    assert result["omitted_bytes"] > 255 * MIB
    assert len(result["output"]) <= REPLY_LIMIT
    assert peak_memory(server.process.pid) - before < 50 * MIB
    assert server.output("echo alive") == "alive"


def test_commands_leave_no_descriptors_or_zombies_behind(server):
    def descriptors():
        return len(os.listdir(f"/proc/{server.process.pid}/fd"))

    server.output("true")
    before = descriptors()
    for _ in range(50):
        server.output("(true &); true")
    wait_until(lambda: descriptors() <= before, "descriptors to be closed")
    zombies = "grep -l '^State:.Z' /proc/[0-9]*/status 2> /dev/null"
    wait_until(lambda: server.run(zombies)["output"] == "", "orphans to be reaped")


def test_workspace_info_reports_the_defaults(host, server):
    info = server.call("workspace_info")
    wanted = {
        "workspace": host.seen(),
        "sandbox_mode": "workspace-write",
        "network_access": False,
        "allowed_hosts": [],
        "backend": host.backend.name,
        "isolation": host.backend.isolation,
        "readable_roots": [],
    }
    assert {name: info.get(name) for name in wanted} == wanted
    assert {"writable_roots", "toolchains", "limits"} <= info.keys()


@pytest.mark.requires("mounts")
def test_workspace_info_reports_the_grants(host):
    readable, writable = (str(host.mkdir(host.elsewhere / name)) for name in "rw")
    info = host.mcp("--readable-root", readable, "--writable-root", writable).call("workspace_info")
    assert readable in info["readable_roots"]
    assert writable in info["writable_roots"]
    assert readable not in info["writable_roots"]


def test_without_a_workspace_each_server_gets_an_empty_scratch_one(host):
    first, second = (host.connect([host.binary, "mcp"]) for _ in range(2))
    assert first.call("workspace_info")["workspace"] == "/workspace"
    assert first.output("ls -A; touch scratch-file; pwd") == "/workspace"
    assert second.output("ls -A") == ""
    assert first.close() == 0
    assert not list(host.root.rglob("scratch-file"))
