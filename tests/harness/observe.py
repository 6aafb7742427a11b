"""Looking at the host: waiting for a state, finding processes, recording a directory."""

import contextlib
import glob
import os
import secrets
import time
from pathlib import Path

# Only a hang takes this long, even on a busy machine.
PATIENCE = 30


def matches(directory, pattern):
    """As `Path.glob`, which fails if a directory goes away meanwhile."""
    names = glob.glob(pattern, root_dir=directory, recursive=True, include_hidden=True)
    return sorted(directory / name for name in names)


def wait_until(condition, what, timeout=PATIENCE, pause=0.01):
    """Polls `condition` and returns its first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(pause)
    return value


class Sleeper:
    """A `sleep` command with a unique duration, by which the host can find its processes."""

    def __init__(self):
        self.argv = ["sleep", f"99.{secrets.randbelow(10**12):012}"]

    def __str__(self):
        return " ".join(self.argv)

    def pids(self):
        wanted = "".join(f"{word}\0" for word in self.argv).encode()
        found = []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if Path("/proc", pid, "cmdline").read_bytes() == wanted:
                    found.append(int(pid))
        return found

    def wait_started(self, count=1):
        wait_until(lambda: len(self.pids()) == count, f"{count} of `{self}` to start")

    def assert_gone(self, within=PATIENCE):
        wait_until(lambda: not self.pids(), f"every `{self}` to end", within)


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


def status_fields(text):
    """What a /proc/PID/status says."""
    fields = (line.partition(":") for line in text.splitlines())
    return {name: value.strip() for name, _, value in fields}


def peak_memory(pid):
    """The most that a process has had resident, in bytes."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM:"))


def resident_memory(pid):
    """What a process has resident now, in bytes."""
    return int(status_fields(Path(f"/proc/{pid}/status").read_text())["VmRSS"].split()[0]) * 1024


def snapshot(directory):
    """Each path under `directory`, with what would show that it was changed."""
    found = {}
    for path in directory.rglob("*"):
        info = path.lstat()
        found[str(path.relative_to(directory))] = (info.st_mode, info.st_size, info.st_mtime_ns)
    return found
