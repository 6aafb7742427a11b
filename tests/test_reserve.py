"""The host's reserve, and `--disk`: what keeps growing is killed and named, and nothing else is.

The writers are paced, so that a busy machine's late sample still finds some of the reserve.
"""

import shlex
import time
from pathlib import Path

import pytest
from e2b import Sandbox, SandboxException

from harness.client import warnings_of
from harness.code import cell, value
from harness.e2b import E2bServer, failure, out
from harness.host import TIDEYARD_FAILED, python
from harness.observe import Sleeper
from harness.sandboxes import Launched, data_of
from harness.scarcity import MIB, SmallDisk, SmallMemory
from harness.wrap import begin, wrapped

KILLED = 137
LANDLOCK = "--isolation=landlock"
once = pytest.mark.only_as("user")
on_the_host = pytest.mark.only_on("root", "user", "docker", "podman")
with_a_disk_limit = pytest.mark.only_on(
    "root", "user", "docker", "podman", "podman-rootless", "kubernetes"
)


def repeat(step, setup="", times=2000, pause=0.005):
    """Python that takes a step again and again. It ends by itself if nothing stops it."""
    return f"""
import ctypes, mmap, os, tempfile, time
kept, block = [], b"x" * (256 << 10)
{setup}
for n in range({times}):
    {step}
    time.sleep({pause})
"""


def script(source):
    return shlex.join(python(source))


LOG = repeat("log.write(block)", "log = open('log', 'ab', 0)")
DISK_FILLERS = {
    "log": script(LOG),
    "short-lived writers": "while head -c 512K /dev/zero >> log; do sleep .01; done",
    "small files": script(repeat("for m in range(16): open(f'{n}-{m}', 'wb').write(block[:9000])")),
    "inodes": script(repeat("for m in range(50): os.mkdir(f'{n}-{m}')", pause=0.01)),
    "deleted file": script(
        repeat("log.write(block)", "log = tempfile.TemporaryFile('wb', 0, dir='.')")
    ),
    "fallocate": "for n in $(seq 999); do fallocate -l 512K $n || exit; sleep .01; done",
}
MEMORY_FILLERS = {
    "heap": repeat("kept.append(block * 4)"),
    "tmp": repeat("log.write(block * 4)", "log = open('/tmp/log', 'ab', 0)"),
    "files in shm": repeat("open(f'/dev/shm/{n}', 'wb').write(block * 4)"),
    "memfd": repeat("os.write(fd, block * 4)", "fd = os.memfd_create('m')"),
    "System V": repeat(
        "at = c.shmat(c.shmget(0, 1 << 20, 0o600), None, 0); "
        "ctypes.memset(at, 1, 1 << 20); c.shmdt(ctypes.c_void_p(at))",
        "c = ctypes.CDLL(None); c.shmat.restype = ctypes.c_void_p",
    ),
}


def assert_killed(result, reason, words):
    assert (result.get("killed"), result.get("exit_code")) == (reason, None), result
    assert words in warnings_of(result)


@pytest.fixture
def disk(host):
    return SmallDisk(host, host.workspace)


class TestDisk:
    @on_the_host
    @pytest.mark.parametrize("filler", DISK_FILLERS)
    @pytest.mark.as_root_too
    def test_whatever_fills_it_is_killed(self, host, filler):
        # Each kind on the two file systems, between the two users.
        disk = SmallDisk(host, host.workspace, kind="ext4" if host.user.uid == 0 else "tmpfs")
        server = host.mcp()
        assert_killed(server.run(DISK_FILLERS[filler]), "disk_limit", host.seen())
        disk.assert_usable()
        assert (
            server.output("find . -mindepth 1 -delete; echo emptied > file; cat file") == "emptied"
        )

    @pytest.mark.parametrize("flags", [[], [LANDLOCK]], ids=["namespaces", "landlock"])
    @pytest.mark.as_root_too
    def test_run_names_the_reason(self, host, disk, flags):
        result = host.inside(python(LOG), *flags)
        assert (result.code, "disk_limit" in result.err) == (KILLED, True), result.err
        disk.assert_usable()

    @once
    @pytest.mark.parametrize("redirect", ["yes > log", "sh -c 'yes >&2' 2> log"])
    def test_output_that_the_users_shell_redirects_counts(self, host, disk, redirect):
        result = host.outside(f"cd {host.workspace}; {host.binary} run -- {redirect}")
        said = result.err.encode() + (disk.path / "log").read_bytes()[-400:]
        assert (result.code, b"disk_limit" in said) == (KILLED, True), result.err
        disk.assert_usable()

    @pytest.mark.only_on("e2b")
    def test_copying_back_leaves_the_reserve(self, host):
        disk = SmallDisk(host, host.workspace, mebibytes=16)
        disk.fill(leaving=4 * MIB)
        result = host.mcp().run("head -c 3900K /dev/zero > large; echo kept > small")
        assert "large was not copied back" in warnings_of(result)
        assert sorted(path.name for path in disk.path.iterdir()) == ["filler", "small"]

    def test_writer_at_full_speed_is_named(self, host, disk):
        assert_killed(host.mcp().run("yes > log"), "disk_limit", "nearly full")

    def test_most_of_the_disk_can_be_used(self, host, disk):
        result = host.inside(
            "yes | head -c 54M > large; sleep .1; rm large; yes | head -c 54M > large"
        )
        assert (result.code, result.err) == (0, "")

    @once
    @pytest.mark.parametrize("place", ["home", "volume", "writable root", "inner mount"])
    def test_every_writable_place_is_watched(self, host, place):
        directory, mounted = {
            "home": ("~", data_of(host)),
            "volume": ("/kept", data_of(host)),
            "writable root": (host.elsewhere, host.elsewhere),
            "inner mount": ("'build dir'", host.path("build dir")),
        }[place]
        disk = SmallDisk(host, mounted)
        server = host.mcp("--writable-root", host.elsewhere, "--volume", "kept")
        target = Launched(server, volumes={"/kept": "kept"}) if place == "volume" else server
        assert_killed(target.run(f"cd {directory}; {script(LOG)}"), "disk_limit", "nearly full")
        disk.assert_usable()

    @once
    def test_background_writer_is_killed_and_its_neighbours_are_not(self, host):
        disk = SmallDisk(host, host.workspace, kind="ext4")
        server, other, sleeper = host.mcp(), host.mcp(), Sleeper()
        busy = "while sleep .02; do head -c 1M /dev/zero | wc -c; done"
        neighbours = [(it, it.start(busy)) for it in (server, other)]
        server.output(f"{sleeper} & {script(LOG)} &")
        sleeper.wait_started()
        sleeper.assert_gone()
        disk.assert_usable()
        assert "disk_limit" in warnings_of(server.run("true"))
        for client, process in neighbours:
            assert client.call("read_output", process_id=process)["running"]

    @once
    def test_writers_in_several_sandboxes_are_all_killed(self, host, disk):
        command = {"command": f"cd $(mktemp -dp .); {script(LOG)}"}
        calls = [server.begin("run_command", command) for server in [host.mcp() for _ in range(3)]]
        assert [call.data().get("killed") for call in calls] == ["disk_limit"] * 3
        assert disk.free() > 0

    @once
    def test_command_outlives_a_program_of_the_users_that_fills_the_disk(self, host, disk):
        server = host.mcp()
        ticks = "head -c 20M /dev/zero > own; exec 3>> own; while sleep .01; do echo tick; done"
        process = server.start(ticks)
        server.expect(process, "tick")
        for leaving in range(14 * MIB, -1, -MIB):
            disk.fill(leaving)
            time.sleep(0.03)
        assert server.output("sleep .3; rm filler; echo freed > file; cat file") == "freed"
        assert server.call("read_output", process_id=process)["running"]

    @once
    def test_on_a_disk_that_is_low_already_a_command_gets_half_of_the_rest(self, host, disk):
        disk.fill(leaving=5 * MIB)
        server = host.mcp()
        server.output("head -c 1M /dev/zero > modest; sleep .1")
        slow = repeat("log.write(block)", "log = open('log', 'ab', 0)", pause=0.05)
        assert_killed(server.run(script(slow)), "disk_limit", "nearly full")
        assert disk.free() > 0

    @once
    def test_one_allocation_that_cannot_be_stopped_is_reported(self, host, disk):
        result = host.mcp().run("exec fallocate -l 60M large")
        assert "nearly full" in warnings_of(result)

    @once
    def test_cell_is_killed_and_the_context_starts_again(self, host, disk):
        server = host.mcp()
        result = cell(server, LOG)
        assert (result["killed"], result["state_lost"]) == ("disk_limit", True)
        assert value(server, "import os; os.remove('log'); 6 * 7") == "42"

    @once
    def test_wrapped_server(self, host, disk):
        client = wrapped(host, "--workspace", host.workspace)
        call = begin(client, f"exec({LOG!r}, {{}})")
        assert "disk_limit" in call.response()["error"]["message"]
        disk.assert_usable()

    @once
    def test_write_by_a_tool_is_refused(self, host):
        disk, server = SmallDisk(host, host.workspace, mebibytes=16), host.mcp()
        disk.fill(leaving=2 * MIB)
        assert (
            "reserve" in server.error("write_file", path="a", content="x" * (MIB * 3 // 2)).message
        )
        server.call("write_file", path="b", content="x" * (MIB // 2))
        assert sorted(path.name for path in disk.path.iterdir()) == ["b", "filler"]


@once
class TestMemory:
    @pytest.fixture
    def memory(self, host):
        return SmallMemory(host, mebibytes=320)

    @pytest.mark.parametrize("filler", MEMORY_FILLERS)
    def test_whatever_fills_it_is_killed_before_the_kernel_must(self, host, memory, filler):
        server = host.mcp()
        bystander = server.start("read line; echo got $line")
        assert_killed(server.run(script(MEMORY_FILLERS[filler])), "memory_limit", "out of memory")
        server.call("send_input", process_id=bystander, text="it\n")
        assert (server.finish(bystander), memory.kernel_kills()) == (("got it\n", 0), 0)

    @pytest.mark.parametrize("flags", [[], [LANDLOCK]], ids=["namespaces", "landlock"])
    def test_run_names_an_allocation_at_full_speed(self, host, memory, flags):
        result = host.inside(python("held = b'x' * (1 << 30)"), *flags)
        assert (result.code, "memory_limit" in result.err) == (KILLED, True), result.err

    def test_files_within_a_sandboxs_own_limit_count_too(self, host, memory):
        result = host.mcp("--memory=2G").run(script(MEMORY_FILLERS["files in shm"]))
        assert_killed(result, "memory_limit", "out of memory")
        assert memory.kernel_kills() == 0

    def test_large_context_outlives_a_smaller_runaway(self, host, memory):
        server = host.mcp()
        value(server, "held = b'x' * (170 << 20)")
        assert_killed(server.run(script(MEMORY_FILLERS["heap"])), "memory_limit", "out of memory")
        assert value(server, "len(held) >> 20") == "170"

    def test_page_cache_is_free(self, host, memory):
        assert host.inside("head -c 400M /dev/zero > large; wc -c < large").ok() == str(400 * MIB)


@pytest.mark.portable
@pytest.mark.requires("mounts")
def test_files_in_memory_can_take_half_of_it_at_most(host):
    total = int(Path("/proc/meminfo").read_text().split()[1])
    sizes = host.inside("df -k --output=size /tmp /dev/shm").ok().split()[1:]
    assert 0.49 < sum(map(int, sizes)) / total < 0.501


@pytest.mark.portable
@pytest.mark.requires("mounts")
@pytest.mark.as_root_too
def test_kernel_kills_a_command_first_and_then_its_guest(host, server):
    scores = "cat /proc/self/oom_score_adj; sleep .1; cat /proc/1/oom_score_adj"
    for output in (host.inside(scores).ok(), server.output(scores)):
        command, guest = map(int, output.split())
        assert command == 1000 > guest > 0


@pytest.mark.as_root_too
def test_kernel_kills_a_command_first_without_namespaces(host):
    assert host.inside(["cat", "/proc/self/oom_score_adj"], LANDLOCK).ok() == "1000"


@pytest.mark.only_as("root")
@pytest.mark.parametrize("prefix", ["", "setsid"])
def test_roots_fork_bomb_is_stopped_without_namespaces(host, prefix):
    """It has ten generations, so that it cannot take the machine if nothing stops it."""
    sleeper = Sleeper()
    again = f"{prefix} bash bomb $(($1 - 1)) &"
    host.write("bomb", f"echo >> births; (($1)) && {{ {again} {again} }}; exec {sleeper}")
    result = host.inside("bash bomb 10", LANDLOCK, "--max-processes=64")
    assert (result.code, "--max-processes" in result.err) == (KILLED, True)
    assert len(host.read("births")) < 1000
    assert sleeper.pids() == []


class TestDiskFlag:
    @with_a_disk_limit
    @pytest.mark.as_root_too
    def test_what_is_added_counts_and_deleting_makes_room(self, host):
        host.write("old", bytes(3 * MIB))
        server = host.mcp("--disk", "4m")
        assert server.call("workspace_info")["limits"]["disk"]["value"] == 4 * MIB
        server.output("head -c 3M /dev/zero > a; rm a; head -c 3M /dev/zero > ~/b")
        assert_killed(server.run("head -c 2M /dev/zero > c"), "disk_limit", "--disk")
        assert "--disk" in server.error("write_file", path="d", content="x").message
        server.output("ls; echo small > lock; sleep .1; rm lock")
        assert_killed(server.run("head -c 1M /dev/zero >> c"), "disk_limit", "--disk")
        server.output("rm c ~/b")
        server.call("write_file", path="d", content="x")
        server.output("head -c 3M /dev/zero > e")

    @once
    @pytest.mark.parametrize("filler", DISK_FILLERS)
    def test_whatever_adds_to_it_is_killed(self, host, filler):
        disk = SmallDisk(host, host.workspace, mebibytes=256, inodes=200_000)
        result = host.inside(DISK_FILLERS[filler], "--disk", "2m")
        assert (result.code, "--disk" in result.err) == (KILLED, True), result.err
        assert disk.free() > 128 * MIB

    def test_without_namespaces(self, host):
        assert host.inside("head -c 1M /dev/zero > $TMPDIR/a", LANDLOCK, "--disk=2m").code == 0
        assert host.inside("head -c 3M /dev/zero > $TMPDIR/a", LANDLOCK, "--disk=2m").code == KILLED

    @once
    def test_caller_can_narrow_it_and_not_widen_it(self, host):
        server = host.mcp("--config", host.config(host.elsewhere / "config.toml", 'disk = "8m"'))
        assert "--disk" in server.error("launch_sandbox", disk=9).message
        fill = "head -c 4M /dev/zero > a"
        Launched(server).output(fill)
        assert_killed(Launched(server, disk=2).run(fill), "disk_limit", "2 MiB")

    @once
    def test_served_sandbox(self, host):
        E2bServer(host, "--disk=4m")
        sandbox = Sandbox.create()
        with pytest.raises(SandboxException, match="quota"):
            sandbox.files.write("large", bytes(5 * MIB))
        assert "disk_limit" in failure(sandbox, "head -c 5M /dev/zero > large").stderr
        assert out(sandbox, "rm large; echo on") == "on"

    @pytest.mark.only_on("e2b", "modal")
    def test_provider_refuses_it_by_name(self, host):
        result = host.tideyard("run", "--disk=1G", "--", "true")
        assert (result.code, "--disk" in result.err) == (TIDEYARD_FAILED, True)
