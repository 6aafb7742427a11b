"""Checkpoints and restores of a large repository, beside `cp -a` and `git status`.

A command scans the whole tree each time. A server watches it.
"""

import itertools
import os
import random
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path

from bench.failure import expect
from bench.lab import SPARE_ID, Lab
from bench.mcp import Client, Json, connect
from bench.process import Command
from bench.rows import Row, at_most
from bench.sampling import medians

FILES_IN_A_DIRECTORY = 20
# As in a source tree, most are small. The mean is 3.9 kB.
SIZES = (200, 400, 700, 1000, 1500, 2200, 3200, 5000, 8000, 17000)
CHANGED = 10
IN_MEMORY = Path("/dev/shm")
BYTES_FOR_A_FILE = 8192
# For so many seconds, ext4 may search past the inodes that were freed, which would slow `cp`.
INODE_REST = 6
MARK_LIMIT = Path("/proc/sys/fs/fanotify/max_user_marks")


class Project:
    """A tree of files that all differ, with a store of its own."""

    def __init__(self, lab: Lab, parent: Path, count: int) -> None:
        self.lab, self.count = lab, count
        self.root = parent / f"project-{count}"
        self._store = lab.directory / f"store-{count}"
        self._edits = itertools.count()
        noise = random.Random(0).randbytes(max(SIZES))
        for number in range(count):
            path = self._path(number)
            if number % FILES_IN_A_DIRECTORY == 0:
                os.makedirs(os.path.dirname(path))
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
            os.write(descriptor, b"%d\n" % number + noise[: SIZES[number % len(SIZES)]])
            os.close(descriptor)

    def _path(self, number: int) -> str:
        directory = number // FILES_IN_A_DIRECTORY
        return f"{self.root}/part{directory // 50}/module{directory % 50}/source{number}.c"

    def git(self, *arguments: str) -> Command:
        # Every file goes straight into a pack, as after a clone.
        settings = ["user.name=Bench", "user.email=b@example.test", "core.bigFileThreshold=1"]
        settings += ["gc.auto=0", "maintenance.auto=false"]
        options = [word for setting in settings for word in ("-c", setting)]
        git = self.lab.command("git", "-C", self.root, *options, *arguments)
        return Command(git.argv, {**git.env, "GIT_CONFIG_GLOBAL": os.devnull})

    def commit(self) -> None:
        # Git reads files again that are as young as its index.
        time.sleep(1)
        for step in (["init"], ["add", "."], ["commit", "--quiet", "--message=Start"]):
            self.git(*step).output()

    def _tideyard(self, *arguments: str) -> tuple[float, str]:
        command = self.lab.command(self.lab.binary, *arguments, "--workspace", self.root)
        return _timed(Command(command.argv, {**command.env, "XDG_DATA_HOME": str(self._store)}))

    def edit(self) -> None:
        for number in range(0, self.count, self.count // CHANGED):
            with open(self._path(number), "a") as file:
                file.write(f"{next(self._edits)}\n")

    def first_checkpoint(self) -> float:
        shutil.rmtree(self._store, ignore_errors=True)
        os.sync()
        return self._tideyard("checkpoint", "base")[0]

    def copy(self) -> float:
        """The copy goes before it reaches the disk, where removing it can take far longer."""
        os.sync()
        time.sleep(0 if self.lab.quick else INODE_REST)
        target = self.lab.directory / "copy"
        elapsed = self.lab.command("cp", "-a", self.root, target).time()
        self.lab.command("rm", "-rf", target).time()
        return elapsed

    def later_checkpoint(self) -> float:
        self.edit()
        return self._tideyard("checkpoint")[0]

    def restore(self) -> float:
        self.edit()
        elapsed, said = self._tideyard("restore", "base")
        expect("the restore", said.splitlines()[0], f"undid {CHANGED} changes since base")
        return elapsed

    def status(self) -> float:
        """It does not write the index, which would be one more change to restore."""
        self.edit()
        elapsed, said = _timed(self.git("--no-optional-locks", "status", "--porcelain"))
        expect("the files that git finds changed", len(said.splitlines()), CHANGED)
        return elapsed

    def remove(self) -> None:
        self.lab.command("rm", "-rf", self.root, self._store).time()


class Served:
    """A project in a running `tideyard mcp`."""

    def __init__(self, project: Project, client: Client) -> None:
        self._project, self._client = project, client

    def _call(self, tool: str, **arguments: str) -> tuple[float, Json]:
        self._project.edit()
        start = time.perf_counter()
        result = self._client.call(tool, **arguments)
        return time.perf_counter() - start, result

    def checkpoint(self) -> float:
        return self._call("create_checkpoint")[0]

    def restore(self) -> float:
        elapsed, result = self._call("restore_checkpoint", checkpoint="base")
        expect("the files that were restored", len(result["restored"]), CHANGED)
        return elapsed


@contextmanager
def _serve(lab: Lab, project: Project) -> Iterator[Served]:
    """After its first checkpoint, and the check of each file for a writer that follows."""
    store = lab.directory / f"served-{project.count}"
    command = lab.command(lab.binary, "mcp", "--workspace", project.root)
    with connect(Command(command.argv, {**command.env, "XDG_DATA_HOME": str(store)})) as client:
        client.call("create_checkpoint", name="base")
        os.sync()
        before = None
        while before != (before := _ticks(client.pid)):
            time.sleep(0.5)
        yield Served(project, client)
    lab.command("rm", "-rf", store).time()


def _ticks(pid: int) -> list[str]:
    """The processor time that a process has used, in its own code and in the kernel."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]


def _timed(command: Command) -> tuple[float, str]:
    start = time.perf_counter()
    output = command.output()
    return time.perf_counter() - start, output


STEPS = {
    "first checkpoint": Project.first_checkpoint,
    "later checkpoint": Project.later_checkpoint,
    f"restore of {CHANGED} files": Project.restore,
}
SERVED_STEPS = {
    "a server's checkpoint": Served.checkpoint,
    f"a server's restore of {CHANGED} files": Served.restore,
}


def measure(lab: Lab) -> Iterator[Row]:
    count = lab.size(50_000, quick=2_000)
    yield from _beside_peers(lab, count)
    with lab.as_spare_user() if os.geteuid() == 0 else nullcontext(lab) as user:
        yield from _served_beside_git(user, count)
    yield from _growth(lab, count)


def _beside_peers(lab: Lab, count: int) -> Iterator[Row]:
    project = Project(lab, lab.directory, count)
    project.commit()
    peers = (
        ("`cp -a`", project.copy, 1, lab.size(3, quick=1)),
        ("`git status`", project.status, 3, lab.size(9, quick=3)),
        ("`git status`", project.status, 5, lab.size(9, quick=3)),
    )
    for (name, step), (other, peer, ratio, rounds) in zip(STEPS.items(), peers, strict=True):
        ours, theirs = medians(rounds, partial(step, project), peer)
        yield Row(f"{name}, among {count:,} files", ours, (other, theirs), at_most(ratio))
    project.remove()


def _served_beside_git(lab: Lab, count: int) -> Iterator[Row]:
    project = Project(lab, lab.directory, count)
    project.commit()
    with _serve(lab, project) as served:
        for name, step in SERVED_STEPS.items():
            ours, git = medians(lab.size(21, quick=3), partial(step, served), project.status)
            yield Row(f"{name}, among {count:,} files", ours, ("`git status`", git), at_most(0.15))
    project.remove()


def _served_growth(lab: Lab, large: Project, small: Project) -> Iterator[Row]:
    """A user's server scans the files for which the kernel has no mark left."""
    marks = f"as a user with {int(MARK_LIMIT.read_text()):,} marks"
    who = "as root" if os.geteuid() == 0 else marks
    with ExitStack() as stack:
        # The small one first, or it might get none.
        servers = [stack.enter_context(_serve(lab, it)) for it in (small, large)]
        for name, step in SERVED_STEPS.items():
            fewer, ours = medians(lab.size(21, quick=3), *(partial(step, it) for it in servers))
            peer = (f"among {small.count:,}", fewer)
            yield Row(f"{name}, among {large.count:,} files, {who}", ours, peer, at_most(2))


def _growth(lab: Lab, count: int) -> Iterator[Row]:
    """A disk that discards takes minutes to remove the large tree, so both go in memory if they
    fit. Their stores are on the disk either way."""
    fits = shutil.disk_usage(IN_MEMORY).free > 11 * count * BYTES_FOR_A_FILE
    with tempfile.TemporaryDirectory(dir=IN_MEMORY if fits else lab.directory) as parent:
        projects = [Project(lab, Path(parent), files) for files in (10 * count, count)]
        for (name, step), rounds in zip(STEPS.items(), (3, 15, 15), strict=True):
            ours, fewer = medians(
                lab.size(rounds, quick=1), *(partial(step, project) for project in projects)
            )
            peer = (f"among {count:,}", fewer)
            yield Row(f"{name}, among {10 * count:,} files", ours, peer, at_most(12))
        yield from _served_growth(lab, *projects)
        if os.geteuid() == 0:
            lab.command("chown", "-R", f"{SPARE_ID}:{SPARE_ID}", parent).time()
            with lab.as_spare_user() as user:
                yield from _served_growth(user, *projects)
        for project in projects:
            project.remove()
