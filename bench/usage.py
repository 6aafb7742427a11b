"""What processes use, by the kernel's own accounts."""

import os
import re
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from bench.failure import Failure

PROC = Path("/proc")


def family(pid: int) -> list[int]:
    """A process and all its descendants."""
    children = defaultdict(list)
    for entry in PROC.glob("[0-9]*"):
        with suppress(FileNotFoundError, ProcessLookupError):
            parent = (entry / "stat").read_bytes().rpartition(b")")[2].split()[1]
            children[int(parent)].append(int(entry.name))
    members = [pid]
    for member in members:
        members += children[member]
    return members


def resident(pid: int) -> int:
    return _bytes_in(f"{pid}/smaps_rollup", "Rss")


def private(pid: int) -> int:
    """What one more such process would cost: its own pages, and not the program's files'."""
    return _bytes_in(f"{pid}/smaps_rollup", "Anonymous")


def peak_resident(pid: int) -> int:
    return _bytes_in(f"{pid}/status", "VmHWM")


def proportional(pid: int) -> int:
    """PSS: each resident page, divided among the processes that share it."""
    return _bytes_in(f"{pid}/smaps_rollup", "Pss")


def slab() -> int:
    """The kernel's own objects, for the whole machine."""
    return _bytes_in("meminfo", "Slab")


def load(pids: list[int], seconds: float) -> float:
    """The share of one core that these processes use, watched for a while."""
    before = sum(map(_cpu_seconds, pids))
    time.sleep(seconds)
    return (sum(map(_cpu_seconds, pids)) - before) / seconds


def _cpu_seconds(pid: int) -> float:
    # The id that clock_getcpuclockid(3) gives. /proc counts in ticks, which hide brief wake-ups.
    return time.clock_gettime(~pid << 3 | 2)


def descriptors(pid: int) -> int:
    return len(os.listdir(PROC / f"{pid}/fd"))


def mounts(pid: int) -> int:
    return (PROC / f"{pid}/mountinfo").read_bytes().count(b"\n")


def _bytes_in(file: str, field: str) -> int:
    if match := re.search(rf"^{field}:\s+(\d+) kB", (PROC / file).read_text(), re.MULTILINE):
        return int(match[1]) * 1024
    raise Failure(f"{PROC / file} has no {field}")
