"""Cells that run long, crash, flood or are cancelled, and `--stateless`."""

import pytest

from harness.client import text_of, warnings_of
from harness.code import cell, replies, value
from harness.observe import Sleeper, peak_memory, wait_until
from harness.sandboxes import Launched, scratch_directories

pytestmark = pytest.mark.only_as("user")
WAIT_FOR_GO = """import os, time
open('began', 'w').close()
while not os.path.exists('go'): time.sleep(0.01)
"""


def left_running(host, server, code, **arguments):
    """Starts a cell that waits for the file `go`, and returns its replies until it does."""
    found = [cell(server, code, **arguments)]
    while not host.path("began").exists():
        found.append(server.call("run_code"))
    assert found[-1]["running"]
    return found


@pytest.mark.portable
def test_timeout_interrupts_the_cell_and_keeps_the_variables(server):
    cell(server, "import asyncio, os, subprocess, time\nx = 1")
    sleeper = Sleeper()
    for endless in (
        "while True: pass",
        "time.sleep(99)",
        "await asyncio.sleep(99)",
        f"subprocess.run({sleeper.argv})",
        f"os.system('{sleeper}'); time.sleep(99)",
    ):
        result = cell(server, f"print('so far')\n{endless}", timeout_seconds=0.5)
        assert (result["killed"], result["stdout"]) == ("timeout", "so far\n")
        assert result["error"]["name"] == "KeyboardInterrupt"
        assert "state_lost" not in result
        assert value(server, "x") == "1"
    sleeper.assert_gone()


def test_interrupt_that_comes_late_does_not_hit_the_next_cell(server):
    cell(server, "import time")
    for _ in range(30):
        assert "state_lost" not in cell(server, "time.sleep(0.001)", timeout_seconds=0.001)
        assert value(server, "time.sleep(0.002); 1") == "1"


def test_cell_that_cannot_be_interrupted_costs_the_state(server):
    sleeper = Sleeper()
    cell(server, f"import subprocess\nx = subprocess.Popen(['setsid', *{sleeper.argv}])")
    result = cell(server, "print('so far'); sum(range(10**15))", timeout_seconds=0.5)
    assert (result["killed"], result["state_lost"], result["stdout"]) == (
        "timeout",
        True,
        "so far\n",
    )
    sleeper.assert_gone()
    after = cell(server, "'x' in dir()")
    assert (after["result"], "state_lost" in after) == ("False", False)


@pytest.mark.portable
def test_crash_is_reported_and_the_next_cell_works(server):
    for crash, words in (
        ("import ctypes; ctypes.string_at(0)", "segmentation fault"),
        ("import os; os.system('sleep 99 &'); os._exit(7)", "code 7"),
    ):
        result = cell(server, f"print('last words')\n{crash}", timeout_seconds=3600)
        assert (result["stdout"], result["state_lost"]) == ("last words\n", True)
        assert words in result["error"]["value"]
        assert value(server, "1") == "1"


def test_context_that_died_between_cells_says_so(server):
    pid = value(server, "import os; os.getpid()")
    server.output(f"kill -9 {pid}; while kill -0 {pid} 2>/dev/null; do sleep 0.01; done; sleep 0.2")
    result = cell(server, "2")
    assert (result["result"], result["state_lost"]) == ("2", True)


def test_memory_limit_is_named(host):
    server = host.mcp("--memory", "128m")
    result = cell(server, "import time\nheld = b'x' * (400 << 20)\ntime.sleep(30)")
    assert (result["killed"], result["state_lost"]) == ("memory_limit", True)
    assert value(server, "1") == "1"


@pytest.mark.requires("bulk")
def test_flood_is_stopped_in_flat_memory_and_keeps_the_variables(server):
    cell(server, "x = 1")
    result = cell(server, "while True: print('y' * 1_000_000)")
    assert result["killed"] == "output_limit"
    assert result["omitted_bytes"] > 255 << 20
    assert peak_memory(server.process.pid) < 100 << 20
    assert value(server, "x") == "1"


def test_long_cell_goes_on_and_later_calls_get_the_rest(host):
    server = host.mcp("--yield-after", "0.3")
    found = left_running(host, server, f"print('one')\n{WAIT_FOR_GO}print('two')\n3")
    assert "without code" in text_of(server.begin("run_code", {}).request.result())
    assert "still running" in server.error("run_code", code="4").message
    assert replies(server, cell(server, "5", context="other"))[-1]["result"] == "5"
    found.append(server.call("run_code"))
    host.write("go", "")
    found += replies(server, server.call("run_code"))
    assert "".join(reply["stdout"] for reply in found).endswith("two\n")
    assert found[-1]["result"] == "3"
    assert server.error("run_code").code == "not_running"


def test_long_script_can_be_waited_for_too(host):
    server = host.mcp("--yield-after", "0.3")
    files = {"slow.py": f"print('one')\n{WAIT_FOR_GO}print('two')"}
    found = [server.call("run_code", path="slow.py", files=files), server.call("run_code")]
    host.write("go", "")
    found += replies(server, found.pop())
    assert "".join(reply["stdout"] for reply in found) == "one\ntwo\n"


def test_unread_end_of_a_cell_comes_with_the_next(host):
    server = host.mcp("--yield-after", "0.3")
    left_running(host, server, f"{WAIT_FOR_GO}print('unread')\n1 / 0")
    host.write("go", "")

    def next_cell():
        result = server.begin("run_code", {"code": "print('new')"}).request.result()
        return result.get("structuredContent")

    found = replies(server, wait_until(next_cell, "the cell to end"))
    assert "".join(reply["stdout"] for reply in found) == "unread\nnew\n"
    assert "ZeroDivisionError" in found[0]["stderr"]
    assert (found[-1]["error"], "before this one" in warnings_of(found[0])) == (None, True)


def test_running_cell_can_be_interrupted_or_restarted(host):
    server = host.mcp("--yield-after", "0.3")
    left_running(host, server, f"x = 1\n{WAIT_FOR_GO}")
    assert replies(server, server.call("run_code", interrupt=True))[-1]["killed"] == "stopped"
    for how, kept in (("interrupt", "True"), ("restart", "False")):
        host.path("began").unlink()
        left_running(host, server, WAIT_FOR_GO)
        last = replies(server, cell(server, "'x' in dir()", **{how: True}))[-1]
        assert (last["result"], last["error"]) == (kept, None)
        assert server.error("run_code").code == "not_running"


def test_cells_that_are_sent_together_take_turns(server):
    cell(server, "import time\nn = 0")
    code = {"code": "seen = n; time.sleep(0.01); n = seen + 1; print(n); n"}
    results = [call.data() for call in [server.begin("run_code", code) for _ in range(10)]]
    assert sorted(int(it["result"]) for it in results) == list(range(1, 11))
    assert all(it["stdout"] == it["result"] + "\n" for it in results)


def test_cancelling_a_call_interrupts_its_cell(server):
    cell(server, "import subprocess\nx = 1")
    sleeper = Sleeper()
    call = server.begin("run_code", {"code": f"print('old'); subprocess.run({sleeper.argv})"})
    sleeper.wait_started()
    call.request.cancel()
    sleeper.assert_gone()
    result = cell(server, "x")
    assert (result["result"], result["stdout"], result["stderr"]) == ("1", "", "")


def test_state_that_a_cancelled_cell_cost_is_reported_with_the_next(host, server):
    stuck = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)\n" + WAIT_FOR_GO
    call = server.begin("run_code", {"code": stuck})
    wait_until(host.path("began").exists, "the cell")
    call.request.cancel()
    assert cell(server, "1")["state_lost"]


def test_progress_shows_the_last_line(host, server):
    arguments = {"code": f"print('epoch 7')\n{WAIT_FOR_GO}"}
    call = server.begin("run_code", arguments, meta={"progressToken": 1})
    wait_until(lambda: "epoch 7" in str(server.notifications), "progress")
    host.write("go", "")
    assert call.data()["error"] is None


def test_end_of_the_sandbox_ends_the_cell(server):
    launched, sleeper = Launched(server), Sleeper()
    call = launched.begin("run_code", code=f"import os; os.system('{sleeper}')")
    sleeper.wait_started()
    launched.call("terminate_sandbox")
    assert call.error().code == "sandbox_not_running"
    sleeper.assert_gone()


@pytest.mark.portable
def test_stateless_calls_share_nothing_and_leave_nothing(host):
    server = host.connect([host.binary, "mcp", "--stateless"])
    before, sleeper = scratch_directories(host), Sleeper()
    places = "import os\nplaces = ['a', '/tmp/a', os.path.expanduser('~/a')]\n"
    cell(server, f"{places}x = [open(it, 'w') for it in places]; os.system('setsid {sleeper} &')")
    assert (sleeper.pids(), scratch_directories(host)) == ([], before)
    assert (
        value(server, f"{places}'x' in dir(), any(map(os.path.exists, places))") == "(False, False)"
    )
    assert server.call("run_code", path="m.py", files={"m.py": "print(1)"})["stdout"] == "1\n"
    assert "--stateless" in server.error("run_code", code="1", context="a").message
    assert "new sandbox" in server.tools["run_code"]["description"]


def test_stateless_call_sees_the_workspace_yields_and_counts_as_a_sandbox(host):
    server = host.mcp("--stateless", "--yield-after", "0.3", "--max-sandboxes", "1")
    first = left_running(host, server, f"{WAIT_FOR_GO}6")[-1]
    assert "--max-sandboxes" in server.error("run_code", code="1").message
    host.write("go", "")
    assert replies(server, first)[-1]["result"] == "6"
    assert replies(server, cell(server, "7"))[-1]["result"] == "7"


def test_stateless_cell_ends_with_the_server(host):
    server, sleeper = host.mcp("--stateless"), Sleeper()
    server.begin("run_code", {"code": f"import os; os.system('{sleeper}')"})
    sleeper.wait_started()
    server.process.terminate()
    assert server.process.wait(30) == 0
    sleeper.assert_gone()
    assert scratch_directories(host) == []
