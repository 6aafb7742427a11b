"""The ways out of a sandbox other than plain files. Each is shown to work without one."""

import os
import secrets
import shutil
import socket
import stat

import pytest

from harness.host import probe, python
from harness.observe import Sleeper, snapshot, status_fields
from harness.users import SPARE_ID

pytestmark = [pytest.mark.portable, pytest.mark.as_root_too]
CONNECT_UNIX = """
import socket, sys
client = socket.socket(socket.AF_UNIX, int(sys.argv[2]))
client.connect(sys.argv[1].replace("@", "\\0"))
client.send(b"hello")
"""
SOCKET_KINDS = pytest.mark.parametrize(
    "kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=["stream", "datagram"]
)


def listen_unix(host, address, kind):
    """Listens at a path or an `@name`, and returns a command that connects to it."""
    listener = host.enter_context(socket.socket(socket.AF_UNIX, kind))
    listener.bind(str(address).replace("@", "\0"))
    if kind == socket.SOCK_STREAM:
        listener.listen()
    if os.path.exists(address):
        os.chmod(address, 0o777)
    return python(CONNECT_UNIX, address, int(kind))


@SOCKET_KINDS
def test_host_socket_is_unreachable_by_path(host, kind):
    connect = listen_unix(host, host.root / "run/agent.sock", kind)
    host.outside(connect).ok()
    assert host.inside(connect).failed


@pytest.mark.requires("mounts")
@SOCKET_KINDS
def test_host_socket_in_a_readable_root_is_unreachable(host, kind):
    if int(host.outside(probe("landlock_version")).ok()) < 9:
        pytest.skip("needs Landlock ABI 9")
    connect = listen_unix(host, host.elsewhere / "agent.sock", kind)
    host.outside(connect).ok()
    assert host.inside(connect, "--readable-root", host.elsewhere).failed


@SOCKET_KINDS
def test_abstract_host_socket_is_unreachable(host, kind):
    connect = listen_unix(host, f"@tideyard-test-{secrets.token_hex(8)}", kind)
    host.outside(connect).ok()
    assert host.inside(connect).failed


def test_host_loopback_is_unreachable(host):
    listener = host.enter_context(socket.create_server(("127.0.0.1", 0)))
    connect = f"exec 3<> /dev/tcp/127.0.0.1/{listener.getsockname()[1]}"
    host.outside(connect).ok()
    assert host.inside(connect).failed
    assert host.mcp().run(connect)["exit_code"] == 1


def test_inherited_descriptor_is_closed(host, canary):
    with canary.path.open("rb") as file:
        read, options = f"cat <&{file.fileno()}", {"pass_fds": [file.fileno()]}
        assert host.inside(read, **options).failed
        assert canary.secret not in host.mcp(**options).run(read)["output"]
        assert host.outside(read, **options).ok() == canary.secret


def test_command_holds_only_its_three_streams(host, server):
    # The fourth is the directory that `ls` is reading.
    assert host.inside(["ls", "/proc/self/fd"]).ok().split() == ["0", "1", "2", "3"]
    server.start("cat", pty=True)
    server.start("cat")
    assert server.output("ls /proc/self/fd").split() == ["0", "1", "2", "3"]


def test_session_keyring_is_out_of_reach(host):
    hold, read = probe("keyring", "hold", "canary-key"), probe("keyring", "read")
    assert host.outside(hold + read).ok() == "canary-key"
    result = host.outside(hold + host.run_argv(read))
    assert (result.code, result.out) == (1, "")


def test_host_process_cannot_be_seen_or_signalled(host):
    sleeper = Sleeper()
    pid = host.spawn(sleeper.argv).pid
    sleeper.wait_started()
    for command in (f"kill -0 {pid}", f"grep -qa '{sleeper.argv[1]}' /proc/{pid}/cmdline"):
        host.outside(command).ok()
        assert host.inside(command).failed


def test_proc_offers_no_path_to_the_hosts_root(host, canary):
    script = f"cat /proc/[0-9]*/root{canary.path} /proc/[0-9]*/cwd/../../elsewhere/secret.txt"
    assert canary.secret in host.outside(f"cat /proc/$$/root{canary.path}").ok()
    assert canary.secret not in host.inside(script).out


@pytest.mark.parametrize(
    "kind",
    [pytest.param("user", marks=pytest.mark.requires("native")), "mnt", "pid", "ipc", "uts", "net"],
)
def test_namespace_is_the_sandboxs_own(host, kind):
    # Both at once, since the number of a namespace that has ended is used again.
    identify = f"readlink /proc/self/ns/{kind}"
    outside, inside = (
        host.outside(f"{identify} && {host.binary} run -- {identify} && :").ok().split()
    )
    assert outside != inside


def test_no_privilege_is_left_or_can_be_gained(host):
    status = status_fields(host.inside(["cat", "/proc/self/status"]).ok())
    assert [int(status[name], 16) for name in ("CapPrm", "CapEff", "CapAmb")] == [0, 0, 0]
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")


@pytest.mark.needs("unshare")
def test_mounts_cannot_be_rearranged_from_a_nested_namespace(host):
    mount = ["unshare", "--map-root-user", "--mount", "mount", "-t", "tmpfs", "none", "."]
    host.outside(mount).ok()
    assert host.inside(mount).failed


def test_no_block_device_is_visible(host):
    assert host.inside("find /dev -type b").ok() == ""


@pytest.mark.parametrize(
    "change",
    [
        "echo x > new && mv -f new bin/tideyard",
        "rm -f bin/tideyard",
        "chmod 777 bin/tideyard",
        "mv bin moved && mkdir bin && echo x > bin/tideyard",
    ],
)
@pytest.mark.requires("mounts")
def test_tideyards_own_binary_cannot_be_changed_even_in_the_workspace(host, change):
    original = host.binary.read_bytes()
    host.binary = host.write("bin/tideyard", original, mode=0o755)
    before = snapshot(host.path("bin"))
    assert host.inside(change).failed
    assert snapshot(host.path("bin")) == before
    host.outside(change).ok()


def test_the_sandboxs_first_process_cannot_be_tampered_with(server):
    assert server.run("exec 3<> /proc/self/mem")["exit_code"] == 0
    for attempt in ("exec 3<> /proc/1/mem", "exec 3>> /proc/1/exe", "readlink /proc/1/fd/*"):
        assert server.run(attempt)["exit_code"] == 1
    assert server.output("echo still here") == "still here"


@pytest.mark.requires("mounts")
def test_store_is_not_writable_through_a_grant_around_it(host):
    host.inside("touch ~/note").ok()
    store = host.home / ".local/share/tideyard"
    flags = ["--writable-root", host.home / ".local"]
    host.tideyard("run", *flags, "--", "touch", store / "planted")
    assert not (store / "planted").exists()
    host.outside(["touch", store / "planted"]).ok()


@pytest.mark.only_as("root")
class TestStartedByRoot:
    @pytest.mark.requires("native")
    def test_commands_run_under_an_unprivileged_uid(self, host):
        sleeper = Sleeper()
        host.spawn(host.run_argv(sleeper.argv))
        sleeper.wait_started()
        with open(f"/proc/{sleeper.pids()[0]}/status") as status:
            ids = [line.split()[1:] for line in status if line.startswith(("Uid", "Gid", "Groups"))]
        assert len(ids) == 3
        assert not any("0" in row for row in ids)

    @pytest.mark.requires("native")
    @pytest.mark.parametrize("test", ["-r /etc/shadow", "-w /proc/sys/kernel/core_pattern"])
    def test_roots_rights_over_system_files_are_gone(self, host, test):
        host.outside(f"test {test}").ok()
        assert host.inside(f"test {test}").failed

    def test_files_belong_to_the_owner_of_the_workspace(self, host):
        os.chown(host.workspace, SPARE_ID, SPARE_ID)
        host.inside("touch by-command").ok()
        host.mcp().call("write_file", path="by-tool", content="")
        for name in ("by-command", "by-tool"):
            info = host.path(name).stat()
            assert (info.st_uid, info.st_gid) == (SPARE_ID, SPARE_ID)

    @pytest.mark.parametrize(
        "make",
        [
            "touch file; chmod 4755 file",
            "touch file; chmod 2755 file",
            python("import os; os.open('file', os.O_CREAT, 0o4755)"),
            python("import os; os.fchmod(os.open('file', os.O_CREAT), 0o6755)"),
            python("import os; os.mknod('file', 0o104755)"),
        ],
        ids=["setuid", "setgid", "open", "fchmod", "mknod"],
    )
    def test_no_setuid_file_is_left_on_the_host(self, host, make):
        def special_bits():
            modes = [path.stat().st_mode for path in host.workspace.iterdir()]
            return any(mode & (stat.S_ISUID | stat.S_ISGID) for mode in modes)

        host.inside(make)
        assert not special_bits()
        shutil.rmtree(host.workspace)
        host.mkdir(host.workspace)
        host.outside(make).ok()
        assert special_bits()
