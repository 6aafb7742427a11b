"""A small disk and a small memory for one test, so that no runaway can harm the machine."""

import os
import secrets
import socket
import struct
import subprocess
from pathlib import Path

import pytest

from harness.host import require
from harness.observe import wait_until

MIB = 1 << 20


class SmallDisk:
    """A file system over a directory, in a mount namespace that only this test's sandboxes use."""

    def __init__(self, host, path, *, mebibytes=64, inodes=20_000, kind="tmpfs"):
        if os.geteuid() != 0:
            pytest.skip("needs root, to mount a file system")
        require("nsenter", "setpriv", "unshare")
        self.host = host
        if "container" in host.backend.traits:
            self._pid = listener_of(host.backend.engine.socket)
        else:
            hold = ["unshare", "--mount", "sh", "-c", "echo; exec cat"]
            holder = host.spawn_as_tester(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            holder.stdout.readline()
            self._pid, host.lab = holder.pid, self
        if kind == "tmpfs":
            source = [
                "-t",
                "tmpfs",
                "-o",
                f"size={mebibytes}m,nr_inodes={inodes},mode=755",
                "small",
            ]
        else:
            require("mkfs.ext4")
            image = host.root / "disk.img"
            make = ["mkfs.ext4", "-qF", "-b4096", "-m0", f"-N{inodes}", image, f"{mebibytes}m"]
            subprocess.run(make, check=True, capture_output=True)
            source = ["-o", "loop", image]
        # It goes when the directory is removed.
        subprocess.run([*self.command_prefix(), "mount", *source, host.mkdir(path)], check=True)
        # The test's own way in.
        self.path = Path(f"/proc/{self._pid}/root{path}")
        if kind != "tmpfs":
            (self.path / "lost+found").rmdir()
        os.chown(self.path, host.user.uid, host.user.gid)

    def command_prefix(self):
        return ["nsenter", f"--target={self._pid}", "--mount"]

    def free(self):
        found = os.statvfs(self.path)
        return found.f_bavail * found.f_frsize

    def fill(self, leaving, name="filler"):
        """As a program of the user's would."""
        with open(self.path / name, "ab") as file:
            os.posix_fallocate(file.fileno(), file.tell(), self.free() - leaving)
        self.host.user.own(self.path / name)

    def assert_usable(self):
        (self.path / "users-own").write_bytes(bytes(MIB // 2))


def listener_of(path):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(path))
        return struct.unpack(
            "3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )[0]


class SmallMemory:
    """A new cgroup without swap, in which all of a host's processes start."""

    def __init__(self, host, mebibytes):
        top, size = Path("/sys/fs/cgroup"), str(mebibytes * MIB)
        if (top / "memory").is_dir():
            top, self._events = top / "memory", "memory.oom_control"
            limits = {"memory.limit_in_bytes": size, "memory.memsw.limit_in_bytes": size}
        else:
            self._events, limits = "memory.events", {"memory.max": size, "memory.swap.max": "0"}
        if not os.access(top, os.W_OK):
            pytest.skip("needs root, to make a cgroup")
        require("setpriv")
        self.path = top / f"ty-test-{secrets.token_hex(4)}"
        self.path.mkdir()
        host.callback(self._remove)
        if not (self.path / self._events).exists():
            pytest.skip("needs the memory controller")
        for name, value in limits.items():
            if (self.path / name).exists():
                (self.path / name).write_text(value)
        host.lab = self

    def command_prefix(self):
        return ["sh", "-c", f'echo $$ > {self.path}/cgroup.procs && exec "$@"', "sh"]

    def kernel_kills(self):
        lines = (self.path / self._events).read_text().splitlines()
        return int(dict(line.split() for line in lines)["oom_kill"])

    def _remove(self):
        wait_until(lambda: not (self.path / "cgroup.procs").read_text(), "the cgroup to empty")
        self.path.rmdir()
