"""When memory runs short, the interpreters that are parked for checkpoints go first."""

import pytest

from harness.client import warnings_of
from harness.code import cell, value
from harness.scarcity import SmallMemory

pytestmark = pytest.mark.only_as("user")
# Slowly enough for a busy machine's samples.
FILL = """
import time
held = []
for _ in range({mebibytes} // 4):
    held.append(bytes([{number}]) * (4 << 20))
    time.sleep(0.025)
"""


def fill(server, number, mebibytes):
    result = cell(server, FILL.format(number=number, mebibytes=mebibytes))
    assert (result["error"], result.get("state_lost")) == (None, None), number


def assert_oldest_give_way(server):
    for number in range(8):
        fill(server, number, 48)
        server.call("create_checkpoint", name=f"c{number}")
    oldest = server.call("restore_checkpoint", checkpoint="c0")
    assert (oldest["contexts"], "memory runs short" in warnings_of(oldest)) == ([], True)
    assert value(server, "held[0][0]") == "7"
    assert server.call("restore_checkpoint", checkpoint="c6")["contexts"] == ["default"]
    assert value(server, "held[0][0]") == "6"


@pytest.mark.portable(sampled=False)
@pytest.mark.any_engine
@pytest.mark.requires("mounts")
def test_at_the_memory_limit(host):
    assert_oldest_give_way(host.mcp("--memory=320m"))


def test_at_the_hosts_reserve(host):
    memory = SmallMemory(host, mebibytes=360)
    assert_oldest_give_way(host.mcp())
    assert memory.kernel_kills() == 0


def test_the_copy_that_an_interpreter_came_of_gives_way_and_still_reports_its_exit(host):
    server = host.mcp("--memory=256m")
    fill(server, 1, 140)
    server.call("create_checkpoint", name="base")
    server.call("restore_checkpoint")
    fill(server, 2, 160)
    assert server.call("restore_checkpoint")["contexts"] == []
    assert value(server, "held[0][0]") == "2"
    ended = cell(server, "import os; os._exit(3)")
    assert ended["error"]["value"] == "the interpreter exited with code 3"


def test_a_runaway_is_still_killed(host):
    server = host.mcp("--memory=128m")
    fill(server, 1, 20)
    server.call("create_checkpoint")
    assert cell(server, FILL.format(number=2, mebibytes=400))["killed"] == "memory_limit"
