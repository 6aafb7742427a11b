"""`--memory`, `--cpus`, `--max-processes` and `--lifetime`: the reason is named, and work goes on.

Every load here has an end of its own, so a limit that fails to hold does not harm the machine.
"""

import json
import os
import shlex

import pytest

from harness.client import warnings_of
from harness.host import python
from harness.observe import Sleeper, wait_until
from harness.sandboxes import Launched

pytestmark = pytest.mark.portable
once = pytest.mark.only_as("user")
MIB = 1 << 20
KILLED = 137
COUNT_CORES = shlex.join(python("import os; print(len(os.sched_getaffinity(0)))"))
# Starts children until it is refused or has 500, prints how many, and ends them.
COUNT_FORKS = shlex.join(
    python("""
import subprocess
children = []
try:
    while len(children) < 500:
        children.append(subprocess.Popen(["sleep", "99"]))
except OSError:
    pass
for child in children:
    child.kill()
    child.wait()
print(len(children))
""")
)


def hold(mebibytes, seconds=20):
    """A command that keeps this much memory in use for a while."""
    source = f"import time; held = b'x' * ({mebibytes} << 20); time.sleep({seconds}); print('kept')"
    return shlex.join(python(source))


def fill_process_table(sleeper, then):
    """A command that starts as many sleepers as it can, again and again or only once."""
    source = f"""
import os, time
started = 0
while started < 500:
    try:
        os.posix_spawnp("sleep", {sleeper.argv}, os.environ)
        started += 1
    except OSError:
        {then}
"""
    return "exec " + shlex.join(python(source))


def limits(target):
    return target.call("workspace_info")["limits"]


def assert_out_of_memory(result):
    assert (result.get("killed"), result["exit_code"]) == ("memory_limit", None), result


def assert_goes_on(target):
    assert target.output("echo alive | cat | cat | cat") == "alive"


class TestMemory:
    @pytest.mark.as_root_too
    def test_run_is_killed_past_the_limit_and_not_below_it(self, host):
        result = host.inside(hold(400), "--memory", "128m")
        assert (result.code, result.out) == (KILLED, "")
        assert "--memory" in result.err
        assert host.inside(hold(400, seconds=1), "--memory", "1G").ok() == "kept"

    @once
    def test_run_does_not_blame_memory_for_another_kill(self, host):
        result = host.inside("kill -KILL $$", "--memory", "128m")
        assert (result.code, result.err) == (KILLED, "")

    @pytest.mark.as_root_too
    def test_one_process(self, host):
        server = host.mcp("--memory", "128m")
        result = server.run(f"echo before; {hold(400)}")
        assert_out_of_memory(result)
        assert result["output"].startswith("before\n")
        assert server.output(hold(64, seconds=1)) == "kept"

    @pytest.mark.as_root_too
    def test_many_processes_that_each_fit(self, host):
        server = host.mcp("--memory", "128m")
        result = server.run(f"for i in $(seq 8); do {hold(50, seconds=10)} & done; wait")
        if host.backend.id in ("docker", "podman"):
            # A cgroup kills single processes, and leaves the shell above them.
            assert result["output"].count("kept\n") <= 2
            assert "--memory" in warnings_of(result)
        else:
            assert_out_of_memory(result)
        assert server.output(hold(50, seconds=1)) == "kept"

    @pytest.mark.requires("mounts")
    def test_child_that_outlives_its_command_is_counted(self, host):
        server, sleeper = host.mcp("--memory", "128m"), Sleeper()
        source = """
import os, time
while not os.path.exists("go"):
    time.sleep(0.01)
held = b"x" * (400 << 20)
time.sleep(99)
"""
        server.output(f"({shlex.join(python(source))}; touch ended) & setsid {sleeper} & true")
        sleeper.wait_started()
        host.write("go", "")
        wait_until(lambda: host.path("ended").exists() or not sleeper.pids(), "the kill")
        assert_goes_on(server)

    @pytest.mark.as_root_too
    def test_command_that_holds_most_is_the_one_killed(self, host):
        server = host.mcp("--memory", "128m")
        modest = server.start("read line; echo got $line")
        greedy = server.start(hold(400))
        assert server.finish(greedy)[1] != 0
        page = server.call("read_output", process_id=greedy)
        assert page.get("killed") == "memory_limit"
        server.call("send_input", process_id=modest, text="it\n")
        assert server.finish(modest) == ("got it\n", 0)

    def test_pages_that_processes_share_count_once(self, host):
        source = """
import os, time
held = b"x" * (60 << 20)
for _ in range(3):
    os.fork()
time.sleep(1)
"""
        assert host.inside(python(source), "--memory", "128m").code == 0

    def test_address_space_that_is_never_touched_is_free(self, host):
        source = "import mmap, time; m = mmap.mmap(-1, 2 << 30); time.sleep(1); print('kept')"
        assert host.inside(python(source), "--memory", "128m").ok() == "kept"

    @pytest.mark.requires("bulk")
    def test_files_on_disk_are_free(self, host):
        script = "head -c 200M /dev/zero > big; sleep 1; wc -c < big"
        assert host.inside(script, "--memory", "128m").ok() == str(200 * MIB)

    @pytest.mark.parametrize("directory", ["/tmp", "/dev/shm"])
    @pytest.mark.requires("mounts")
    @pytest.mark.as_root_too
    def test_full_temporary_directory(self, host, directory):
        server = host.mcp("--memory", "128m")
        fill = f"head -c 200M /dev/zero > {directory}/big"
        result = server.run(fill)
        assert "No space left on device" in result["output"]
        assert "--memory" in warnings_of(result)
        assert int(server.output(f"stat -c %s {directory}/big")) <= 128 * MIB
        server.output(f"rm {directory}/big")
        assert server.output(hold(64, seconds=1)) == "kept"
        assert host.mcp("--memory", "1G").run(fill)["exit_code"] == 0

    def test_temporary_files_and_processes_add_up(self, host):
        server = host.mcp("--memory", "128m")
        server.output("head -c 60M /dev/zero > /tmp/big")
        assert_out_of_memory(server.run(hold(90)))
        server.output("rm /tmp/big")
        assert server.output(hold(90, seconds=1)) == "kept"

    @once
    def test_launched_sandboxes_each_get_the_limit_or_less(self, host):
        server = host.mcp("--memory", "256m")
        first, second, small = Launched(server), Launched(server), Launched(server, memory=64)
        calls = [s.begin("run_command", command=hold(150, seconds=2)) for s in (first, second)]
        assert [call.data()["output"] for call in calls] == ["kept\n", "kept\n"]
        assert_out_of_memory(first.run(hold(400)))
        result = small.execute(*shlex.split(hold(150)))
        assert (result["killed"], result["returncode"]) == ("memory_limit", KILLED)
        assert_goes_on(small)

    @pytest.mark.requires("native")
    @once
    def test_sizes(self, host):
        sizes = {"512m": 512, "512M": 512, "512MiB": 512, "2G": 2048, "2g": 2048, "2GiB": 2048}
        for text, mebibytes in sizes.items():
            assert limits(host.mcp("--memory", text))["memory"]["value"] == mebibytes * MIB


class TestProcesses:
    @pytest.mark.requires("fork_limit")
    @pytest.mark.as_root_too
    def test_run_stops_at_the_limit(self, host):
        assert 48 <= int(host.inside(COUNT_FORKS, "--max-processes", "64").ok()) < 64
        assert host.inside(COUNT_FORKS).ok() == "500"

    @pytest.mark.as_root_too
    def test_run_names_the_limit(self, host):
        sleeper = Sleeper()
        script = fill_process_table(sleeper, then="time.sleep(2); raise")
        result = host.inside(script, "--max-processes", "64")
        assert result.failed
        assert "--max-processes" in result.err
        sleeper.assert_gone()

    def test_command_that_leaves_the_table_full_is_warned_and_the_next_works(self, host):
        server = host.mcp("--max-processes", "64")
        result = server.run(fill_process_table(Sleeper(), then="break"))
        assert_goes_on(server)
        assert "--max-processes" in warnings_of(result)

    @pytest.mark.requires("fork_limit")
    @pytest.mark.as_root_too
    def test_tree_that_keeps_the_table_full_makes_way_for_the_next_command(self, host):
        server, sleeper = host.mcp("--max-processes", "64"), Sleeper()
        bystander = server.start("read line; echo got $line")
        server.start(fill_process_table(sleeper, then="open('full', 'w'); time.sleep(0.01)"))
        wait_until(host.path("full").exists, "the table to fill")
        result = server.run("echo alive | cat | cat | cat")
        assert result["output"] == "alive\n"
        assert "--max-processes" in warnings_of(result)
        sleeper.assert_gone()
        server.call("send_input", process_id=bystander, text="it\n")
        assert server.finish(bystander) == ("got it\n", 0)

    def test_tree_in_which_every_process_forks(self, host):
        server, sleeper = host.mcp("--max-processes", "64"), Sleeper()
        script = f"f() {{ (($1)) && {{ f $(($1 - 1)) & f $(($1 - 1)) & }}; {sleeper}; }}; f 8"
        result = server.run(script, timeout_seconds=3)
        assert "--max-processes" in warnings_of(result)
        sleeper.assert_gone()
        assert_goes_on(server)

    @pytest.mark.requires("fork_limit")
    def test_threads_count(self, host):
        source = """
import threading, time
try:
    for count in range(500):
        threading.Thread(target=time.sleep, args=(99,), daemon=True).start()
except RuntimeError:
    pass
print(count)
"""
        assert int(host.inside(python(source), "--max-processes", "64").ok()) < 64
        assert host.inside(python(source)).ok() == "499"

    def test_processes_that_have_ended_do_not_count(self, host):
        server = host.mcp("--max-processes", "32")
        result = server.run("for i in $(seq 200); do (/bin/true &); /bin/true; done; echo done")
        assert (result["output"], warnings_of(result)) == ("done\n", "")

    @pytest.mark.requires("fork_limit")
    @pytest.mark.as_root_too
    def test_each_sandbox_has_a_count_of_its_own(self, host):
        server, sleeper = host.mcp("--max-processes", "64"), Sleeper()
        for target in (server, Launched(server), Launched(server)):
            result = target.run(f"for i in $(seq 40); do {sleeper} & done")
            assert (result["output"], warnings_of(result)) == ("", "")
        sleeper.wait_started(120)
        assert 48 <= int(Launched(server).output(COUNT_FORKS)) < 64


@pytest.mark.requires("cpu_limit")
class TestCpus:
    @pytest.fixture
    def cores(self):
        count = len(os.sched_getaffinity(0))
        if count < 2:
            pytest.skip("needs two cores")
        return count

    @staticmethod
    def by_affinity(host):
        server = host.mcp("--cpus", "1")
        means = limits(server)["cpus"]["enforced_by"]
        # A cluster sets a core aside for each such sandbox, and its node may have just two.
        server.close()
        return "affinity" in means

    @pytest.mark.as_root_too
    def test_whole_cores(self, host, cores):
        assert host.inside(COUNT_CORES).ok() == str(cores)
        expected = "1" if self.by_affinity(host) else str(cores)
        assert host.inside(COUNT_CORES, "--cpus", "1").ok() == expected
        server = host.mcp("--cpus", "1")
        assert server.output(COUNT_CORES) == Launched(server).output(COUNT_CORES) == expected
        server.close()
        unlimited = host.mcp()
        assert Launched(unlimited, cpu=1).output(COUNT_CORES) == expected
        assert Launched(unlimited).output(COUNT_CORES) == str(cores)

    @pytest.mark.as_root_too
    def test_command_cannot_take_more_cores(self, host, cores):
        source = f"""
import contextlib, os
with contextlib.suppress(OSError):
    os.sched_setaffinity(0, {os.sched_getaffinity(0)})
print(len(os.sched_getaffinity(0)))
"""
        expected = "1" if self.by_affinity(host) else str(cores)
        assert host.inside(python(source), "--cpus", "1").ok() == expected
        pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
        assert host.inside(python(pin + source)).ok() == str(cores)

    @once
    def test_fraction_is_refused_by_name_unless_a_cgroup_can_enforce_it(self, host):
        result = host.tideyard("run", "--cpus", "0.5", "--", "touch", "ran")
        if self.by_affinity(host):
            assert (result.code, host.path("ran").exists()) == (125, False)
            assert "--cpus" in result.err
            assert "cpu" in host.mcp().error("launch_sandbox", cpu=0.5).message
        else:
            assert (result.code, host.path("ran").exists()) == (0, True)


@once
class TestLifetime:
    def test_run_ends_with_124(self, host):
        sleeper = Sleeper()
        result = host.inside(f"echo partial; setsid {sleeper} & {sleeper}", "--lifetime", "2")
        assert (result.code, result.out) == (124, "partial\n")
        assert "--lifetime" in result.err
        sleeper.assert_gone()
        assert host.inside("sleep 1; exit 7", "--lifetime", "99").code == 7

    def test_shorter_of_lifetime_and_timeout_ends_a_run(self, host):
        for lifetime, timeout in [("1", "999"), ("999", "1")]:
            result = host.inside(Sleeper().argv, "--lifetime", lifetime, "--timeout", timeout)
            assert (result.code, "--lifetime" in result.err) == (124, lifetime == "1")

    def test_default_sandbox_ends_and_the_server_goes_on(self, host):
        server, sleeper = host.mcp("--lifetime", "3"), Sleeper()
        server.start(sleeper)
        sleeper.wait_started()
        sleeper.assert_gone()
        error = server.error("run_command", command="echo alive")
        assert (error.code, "lifetime" in error.message) == ("sandbox_not_running", True)
        assert_goes_on(Launched(server))


@once
class TestReporting:
    @pytest.mark.requires("cpu_limit")
    def test_workspace_info_gives_each_limit_and_how_it_is_enforced(self, host):
        server = host.mcp("--memory=128m", "--cpus=1", "--max-processes=64", "--lifetime=999")
        assert {name: limit["value"] for name, limit in limits(server).items()} == {
            "memory": 128 * MIB,
            "disk": None,
            "cpus": 1,
            "max_processes": 64,
            "lifetime_seconds": 999,
        }
        assert all(limit["enforced_by"] for limit in limits(server).values())
        narrowed = limits(Launched(server, memory=64))
        assert (narrowed["memory"]["value"], narrowed["max_processes"]["value"]) == (64 * MIB, 64)

    def test_only_processes_are_limited_by_default(self, host, server):
        values = {name: limit["value"] for name, limit in limits(server).items() if limit["value"]}
        providers = {"lifetime_seconds": 23 * 3600} if host.backend.name == "modal" else {}
        assert values == {"max_processes": 4096} | providers

    @pytest.mark.requires("native")
    def test_doctor_says_how_each_is_enforced(self, host):
        nowhere = f"unix://{host.root}/none.sock"
        host.env |= {"DOCKER_HOST": nowhere, "CONTAINER_HOST": nowhere}
        for output in (host.tideyard("doctor").ok(), host.tideyard("doctor", "--json").ok()):
            assert all(word in output.lower() for word in ("memory", "cpu", "process", "cgroup"))
        assert json.loads(output)["ok"], "a missing cgroup is no failure"


@pytest.mark.requires("native")
@once
@pytest.mark.parametrize(
    ("flag", "values"),
    [
        ("--memory", ["", "lots", "0", "-1m", "12x", "m", "nanG", "99999999999999999999G"]),
        ("--disk", ["", "lots", "0", "500", "-1m", "99999999999999999999G"]),
        ("--cpus", ["", "all", "0", "-1", "nan", "inf"]),
        ("--max-processes", ["", "many", "0", "-1", "1.5"]),
        ("--lifetime", ["", "long", "0", "-1", "nan", "1e999"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_value_is_named_and_nothing_runs(host, flag, values):
    for value in values:
        run = host.tideyard("run", f"{flag}={value}", "--", "touch", "ran")
        mcp = host.tideyard("mcp", f"{flag}={value}")
        assert (value, run.code, mcp.code) == (value, 125, 2)
        for result in (run, mcp):
            assert flag in result.err
            assert "unexpected argument" not in result.err
    assert not host.path("ran").exists()
