"""Network, mount and PID namespaces, so that no step reaches a real host or outlives the suite."""

import ctypes
import fcntl
import os
import signal
import socket
import struct
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from bench.failure import Failure

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
CLONE_NEWPID, CLONE_NEWNET = 0x20000000, 0x40000000
MS_BIND, MS_REC, MS_PRIVATE = 0x1000, 0x4000, 0x40000
PR_SET_PDEATHSIG = 1
SIOCSIFFLAGS, SIOCSIFADDR, IFF_UP = 0x8914, 0x8916, 1

# The servers' address. It is on the loopback interface, but Tideyard lets no name lead into 127/8.
SERVERS = "10.77.0.5"

libc = ctypes.CDLL(None, use_errno=True)


def run_isolated(work: Callable[[], int]) -> int:
    """Returns the exit code of `work`, which runs in a child. Call it before starting a thread."""
    return _wait_for(_fork(lambda: _unshare_and_run(work)))


def _unshare_and_run(work: Callable[[], int]) -> int:
    uid, gid = os.geteuid(), os.getegid()
    namespaces = CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWPID | (CLONE_NEWUSER if uid else 0)
    _check("make namespaces", libc.unshare(namespaces))
    if uid:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")

    def init() -> int:
        _mount("none", "/", None, MS_REC | MS_PRIVATE)
        _mount("proc", "/proc", b"proc")
        _configure("lo", SIOCSIFFLAGS, struct.pack("H", IFF_UP))
        return _wait_for(_fork(work))

    return _wait_for(_fork(init))


def _fork(work: Callable[[], int]) -> int:
    sys.stdout.flush()
    return os.fork() or _finish(work)


def _finish(work: Callable[[], int]) -> NoReturn:
    code = 1
    try:
        libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        code = work()
    except Failure as failure:
        print(f"compat: {failure}", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(code)


def _wait_for(child: int) -> int:
    """Reaps orphans meanwhile, as an init must."""
    while True:
        pid, status = os.wait()
        if pid == child:
            return os.waitstatus_to_exitcode(status)


def set_online(online: bool) -> None:
    """Without their address, the servers are as unreachable as they are from an aeroplane."""
    address = struct.pack("HH4s", socket.AF_INET, 0, socket.inet_aton(SERVERS))
    _configure("lo:servers", SIOCSIFADDR, address)
    if not online:
        _configure("lo:servers", SIOCSIFFLAGS, struct.pack("H", 0))


def _configure(interface: str, request: int, value: bytes) -> None:
    with socket.socket() as handle:
        fcntl.ioctl(handle, request, struct.pack("16s24s", interface.encode(), value))


def bind(source: Path, target: str | Path) -> None:
    _mount(source, target, None, MS_BIND)


def _mount(source: str | Path, target: str | Path, kind: bytes | None, flags: int = 0) -> None:
    _check(f"mount {target}", libc.mount(os.fsencode(source), os.fsencode(target), kind, flags, 0))


def _check(step: str, result: int) -> None:
    if result != 0:
        cause = os.strerror(ctypes.get_errno())
        raise Failure(f"cannot {step}: {cause}; run the suite as root, or allow user namespaces")
