"""What the servers hold while no client is at work."""

import os
import time
from contextlib import suppress
from pathlib import Path

from bench import usage
from bench.failure import Failure
from soak.servers import Stage

SETTLING_SECONDS = 15
# A server keeps a bounded history of output and of ended sandboxes, which the first half fills.
GROWTH = 1.15
MEMORY_NOISE, DISK_NOISE = 8 << 20, 1 << 20
# Checkpoints stay until `tideyard clean`, and a server keeps that from so many ended sandboxes' by
# a descriptor on each. So they are held to this bound, and left out of the other figures.
CHECKPOINTS, HELD_HISTORIES = ".local/share/tideyard/checkpoints", 100


def counts(stage: Stage) -> dict[str, int]:
    """What must be the same each time."""
    processes = [pid for it in stage.servers for pid in usage.family(it.pid)]
    return {
        "descriptors": sum(CHECKPOINTS not in it for it in open_files(stage)),
        "processes": len(processes),
        "mounts": _mounts(processes, stage.home),
        "files": len(files(stage)),
    }


def files(stage: Stage) -> set[str]:
    return {
        f"{directory}/{name}"
        for directory, directories, names in os.walk(stage.home)
        if CHECKPOINTS not in directory
        for name in directories + names
    }


def open_files(stage: Stage) -> list[str]:
    targets = []
    for server in stage.servers:
        for descriptor in (usage.PROC / f"{server.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                targets.append(os.readlink(descriptor))
    return targets


def clean_checkpoints(stage: Stage) -> int:
    """Returns how many sandboxes' are left."""
    stage.tideyard("clean", "--checkpoints")
    left = len(list(stage.home.glob(f"{CHECKPOINTS}/*/")))
    held = sum(CHECKPOINTS in it for it in open_files(stage))
    if max(left, held) > HELD_HISTORIES:
        raise Failure(f"{left} sandboxes' checkpoints are left, with {held} descriptors on them")
    return left


def _mounts(processes: list[int], home: Path) -> int:
    """Those of the sandboxes, and those of the host's that could be ours."""
    hosts = set((usage.PROC / "self/mountinfo").read_bytes().splitlines())
    seen = set[bytes]()
    for pid in processes:
        with suppress(OSError):  # It has ended meanwhile.
            seen.update((usage.PROC / f"{pid}/mountinfo").read_bytes().splitlines())
    return len(seen - hosts) + sum(bytes(home) in line for line in hosts)


def come_to_rest(stage: Stage, idle: dict[str, int]) -> dict[str, int]:
    """A call that its client has hung up on may still be running for a moment."""
    deadline = time.monotonic() + SETTLING_SECONDS
    while (held := counts(stage)) != idle and time.monotonic() < deadline:
        time.sleep(0.1)
    return held


class Sizes:
    """What may vary from round to round, but not grow."""

    def __init__(self) -> None:
        self._series: dict[tuple[str, int], list[int]] = {}

    def measure(self, stage: Stage) -> str:
        mcp, serve = usage.resident(stage.mcp.pid), usage.resident(stage.serve.pid)
        disk = sum(os.lstat(it).st_blocks for it in files(stage)) * 512
        for name, noise, size in (
            ("the bytes of mcp's memory", MEMORY_NOISE, mcp),
            ("the bytes of serve's memory", MEMORY_NOISE, serve),
            ("the bytes on the disk", DISK_NOISE, disk),
        ):
            self._series.setdefault((name, noise), []).append(size)
        return (
            f"mcp {mcp / 2**20:.1f} MiB, serve {serve / 2**20:.1f} MiB, disk {disk / 2**20:.1f} MiB"
        )

    def expect_flat(self) -> None:
        for (name, noise), sizes in self._series.items():
            early, late = max(sizes[: len(sizes) // 2]), min(sizes[-2:])
            if late > early * GROWTH + noise:
                raise Failure(f"{name} grew from {early} to {late}")
