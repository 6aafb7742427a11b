"""Background processes: `start_process` and the tools that take a `process_id`."""

import time

import pytest

from harness.observe import Sleeper, peak_memory, wait_until

pytestmark = [pytest.mark.portable, pytest.mark.any_engine]
MIB = 1 << 20


def listed(server, process_id):
    processes = server.call("list_processes")["processes"]
    return next(process for process in processes if process["process_id"] == process_id)


def test_process_is_started_listed_and_stopped(host, server):
    assert server.call("list_processes")["processes"] == []
    folder, sleeper = host.seen(host.mkdir("app")), Sleeper()
    command = f"echo $GREETING; {sleeper}"
    started = server.call("start_process", command=command, cwd="app", env={"GREETING": "hello"})
    assert (started["cwd"], started["running"]) == (folder, True)
    process_id = started["process_id"]
    sleeper.wait_started()
    wanted = {"command": command, "cwd": folder, "running": True, "exit_code": None}
    assert wanted.items() <= listed(server, process_id).items()

    assert server.call("stop_process", process_id=process_id)["status"] == "stopped"
    assert not sleeper.pids()
    assert listed(server, process_id)["running"] is False
    assert server.call("stop_process", process_id=process_id)["status"] == "already_exited"
    assert server.finish(process_id)[0] == "hello\n"


def test_exit_code_and_output_outlast_the_process(server):
    process_id = server.start("echo out; echo err >&2; exit 6")
    assert server.finish(process_id) == ("out\nerr\n", 6)
    assert server.finish(process_id) == ("out\nerr\n", 6)
    assert listed(server, process_id)["exit_code"] == 6
    assert server.call("stop_process", process_id=process_id)["status"] == "already_exited"


def test_offsets_count_bytes(server):
    process_id = server.start("printf 'é1234'")
    server.finish(process_id)
    page = server.call("read_output", process_id=process_id, since=3)
    assert (page["output"], page["next_offset"]) == ("234", 6)
    assert "dropped_bytes" not in page


def test_read_returns_at_once_unless_asked_to_wait(server):
    process_id = server.start("read line; echo $line; read line")
    page = server.call("read_output", process_id=process_id)
    assert (page["output"], page["next_offset"], page["running"]) == ("", 0, True)

    waiting = server.begin("read_output", {"process_id": process_id, "wait_seconds": 40})
    server.call("send_input", process_id=process_id, text="news\n")
    assert waiting.data()["output"] == "news\n"

    arguments = {"process_id": process_id, "since": 5, "wait_seconds": 40}
    waiting = server.begin("read_output", arguments)
    server.call("send_input", process_id=process_id, text="\n")
    assert (waiting.data()["running"], waiting.data()["exit_code"]) == (False, 0)


def test_waiting_is_capped_by_yield_after(host):
    server = host.mcp("--yield-after", "1")
    page = server.call("read_output", process_id=server.start(Sleeper()), wait_seconds=600)
    assert page["running"]


def test_half_a_character_is_held_back_until_it_is_whole(server):
    process_id = server.start(r"printf 'a\342\202'; read; printf '\254'")
    page = server.call("read_output", process_id=process_id, wait_seconds=30)
    assert (page["output"], page["next_offset"]) == ("a", 1)
    server.call("send_input", process_id=process_id, text="\n")
    assert server.finish(process_id, since=1) == ("€", 0)


@pytest.mark.requires("bulk")
def test_background_flood_is_never_killed_and_keeps_the_newest_8_mib(server):
    server.output("true")
    before = peak_memory(server.process.pid)
    process_id = server.start("yes 1234567 | head -c 300M; echo the end")
    wait_until(lambda: not listed(server, process_id)["running"], "the flood to end", timeout=120)
    pages = list(server.pages(process_id))
    kept = "".join(page["output"] for page in pages)
    assert (kept[-8:], pages[-1]["exit_code"]) == ("the end\n", 0)
    assert 8 * MIB <= len(kept) < 9 * MIB
    assert pages[0]["dropped_bytes"] + len(kept) == 300 * MIB + 8 == pages[-1]["next_offset"]
    assert peak_memory(server.process.pid) - before < 50 * MIB


def test_other_calls_are_answered_during_a_flood(server):
    process_id = server.start("yes")
    server.expect(process_id, "y")
    assert server.output("echo alive") == "alive"
    assert server.call("stop_process", process_id=process_id)["status"] == "stopped"


def test_input_is_sent_as_given_and_can_be_closed(server):
    process_id = server.start("cat")
    assert server.call("send_input", process_id=process_id, text="no newline, ")["sent"]
    server.call("send_input", process_id=process_id, text="é", close=True)
    assert server.finish(process_id) == ("no newline, é", 0)
    assert server.error("send_input", process_id=process_id, text="x").code == "not_running"


def test_large_input_reaches_a_process_that_reads(server):
    process_id = server.start("wc -c")
    server.call("send_input", process_id=process_id, text="x" * 4 * MIB, close=True)
    assert server.finish(process_id) == (f"{4 * MIB}\n", 0)


def test_input_after_closing_is_an_error(server):
    process_id = server.start(f"cat; {Sleeper()}")
    server.call("send_input", process_id=process_id, text="", close=True)
    assert "input" in server.error("send_input", process_id=process_id, text="x").message


def test_input_to_a_process_that_never_reads_fails_promptly(server):
    process_id = server.start(Sleeper())
    started = time.monotonic()
    blocked = server.begin("send_input", {"process_id": process_id, "text": "x" * 8 * MIB})
    assert server.output("echo alive") == "alive"
    assert blocked.error().code == "input_blocked"
    assert time.monotonic() - started < 20
    assert server.call("stop_process", process_id=process_id)["status"] == "stopped"


def test_stop_lets_a_process_clean_up(server):
    process_id = server.start("trap 'echo tidy; exit' TERM; echo ready; sleep 99 & wait")
    server.expect(process_id, "ready")
    server.call("stop_process", process_id=process_id)
    assert "tidy" in server.finish(process_id)[0]


def test_stop_kills_a_tree_that_ignores_sigterm_and_no_other(server):
    stubborn, bystander = Sleeper(), Sleeper()
    server.start(bystander)
    process_id = server.start(f"trap '' TERM; setsid {stubborn} & ({stubborn} &); {stubborn}")
    stubborn.wait_started(3)
    assert server.call("stop_process", process_id=process_id)["status"] == "stopped"
    assert not stubborn.pids()
    assert bystander.pids()


def test_stop_ends_a_command_that_a_call_is_waiting_for(server):
    sleeper = Sleeper()
    call = server.begin("run_command", {"command": str(sleeper)})
    sleeper.wait_started()
    # The server may hear of the start after we have seen it.
    (process,) = wait_until(lambda: server.call("list_processes")["processes"], "the listing")
    server.call("stop_process", process_id=process["process_id"])
    assert (call.data()["killed"], call.data()["exit_code"]) == ("stopped", None)


def test_pty_is_given_only_on_request(server):
    check = "test -t 0 && test -t 1 && : < /dev/tty"
    assert server.finish(server.start(check, pty=True))[1] == 0
    assert server.finish(server.start(check))[1] == 1


@pytest.mark.parametrize("pty", [False, True])
def test_process_leads_its_group_and_gets_signals_as_usual(server, pty):
    script = """
        read -r pid _ _ _ group _ < /proc/$$/stat; test $pid = $group || exit 1
        yes | true; test ${PIPESTATUS[0]} = 141 || exit 2
        trap 'exit 7' TERM; kill -TERM $$; exit 3
    """
    assert server.finish(server.start(script, pty=pty))[1] == 7


def test_interactive_program_on_a_pty(server):
    process_id = server.start("python3 -q", pty=True)
    server.expect(process_id, ">>> ")
    server.call("send_input", process_id=process_id, text="print(6 * 7); input()\n")
    server.expect(process_id, "42")
    server.call("send_input", process_id=process_id, text="\x03")
    server.expect(process_id, r"(?s)KeyboardInterrupt.*>>> ")
    server.call("send_input", process_id=process_id, text="exit(5)\n")
    assert server.finish(process_id)[1] == 5


def test_closing_a_ptys_input_ends_a_reader(server):
    process_id = server.start("wc -l", pty=True)
    server.call("send_input", process_id=process_id, text="a\nb\n", close=True)
    output, code = server.finish(process_id)
    assert (output.split()[-1], code) == ("2", 0)


@pytest.mark.requires("native")
@pytest.mark.only_as("user")
@pytest.mark.parametrize(
    ("tool", "arguments"), [("read_output", {}), ("send_input", {"text": ""}), ("stop_process", {})]
)
def test_unknown_process(server, tool, arguments):
    error = server.error(tool, process_id="nobody", **arguments)
    assert error.code == "unknown_process"
    assert "list_processes" in error.message


@pytest.mark.requires("native")
@pytest.mark.only_as("user")
@pytest.mark.parametrize("name", ["since", "wait_seconds"])
def test_negative_number_is_refused(server, name):
    error = server.error("read_output", process_id=server.start("true"), **{name: -1})
    assert error.code == "invalid_argument"
    assert name in error.message


def test_python_servers_output_is_not_held_in_its_buffer(server):
    process_id = server.start("python3 -c 'import time; print(\"up\" * 2); time.sleep(99)'")
    assert "upup" in server.call("read_output", process_id=process_id, wait_seconds=30)["output"]
