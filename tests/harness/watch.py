"""A tree that is large enough for a server to watch, and that watch as seen from outside."""

import contextlib
import os
import signal
from pathlib import Path

from harness.observe import wait_until

FILES = 1200


def make_large_tree(host):
    """`tree/d0/s0/f0` and so on."""
    for number in range(FILES):
        host.write(f"tree/d{number // 120}/s{number // 20 % 6}/f{number % 20}", f"{number:08}")


def watches(server, kind="fanotify"):
    count = 0
    for path in Path(f"/proc/{server.process.pid}/fdinfo").iterdir():
        with contextlib.suppress(FileNotFoundError):
            count += path.read_text().count(f"{kind} {'ino' if kind == 'fanotify' else 'wd'}:")
    return count


def threads(server):
    return Path(f"/proc/{server.process.pid}/task").iterdir()


def wait_for_the_watch(server):
    """Until it vouches for all that it can: its thread then polls two descriptors for ever."""

    def is_idle(thread):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            is_watch = (thread / "comm").read_text() == "tree-watch\n"
            return is_watch and (thread / "syscall").read_text().split()[2:4] == ["0x2", "0x0"]

    wait_until(lambda: any(map(is_idle, threads(server))), "the watch to rest")


@contextlib.contextmanager
def overflowed(host, server):
    """While the server is stopped, and its queue is too full to take another event."""
    room = int(Path("/proc/sys/fs/fanotify/max_queued_events").read_text())
    os.kill(server.process.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, server.process.pid, os.WSTOPPED)
    try:
        host.write("flood0", "")
        for number in range(room + 1):
            os.rename(f"{host.workspace}/flood{number}", f"{host.workspace}/flood{number + 1}")
        host.path(f"flood{room + 1}").unlink()
        yield
    finally:
        os.kill(server.process.pid, signal.SIGCONT)
