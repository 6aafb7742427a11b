"""What the sandbox costs work that takes a while."""

import io
import os
import shutil
import tarfile
import time
from collections.abc import Iterator
from functools import partial

from bench import c_project
from bench.failure import expect
from bench.lab import Lab
from bench.process import Command, Process
from bench.rows import GIB, Row, at_most
from bench.sampling import medians

BLOCK = 1 << 20


def measure(lab: Lab) -> Iterator[Row]:
    yield _pipe(lab)
    yield _compile(lab)
    yield _unpack(lab)


def _pipe(lab: Lab) -> Row:
    source = lab.command("dd", "if=/dev/zero", f"bs={BLOCK}", f"count={GIB // BLOCK}")

    def time_pipe(cat: Command) -> float:
        buffer, total = bytearray(BLOCK), 0
        start = time.perf_counter()
        with Process(source) as producer, Process(cat, producer.stdout.fileno()) as process:
            while received := os.readv(process.stdout.fileno(), [buffer]):
                total += received
            producer.stdout.close()
        seconds = time.perf_counter() - start
        expect("the number of bytes through cat", total, GIB)
        return seconds

    inside, outside = medians(
        # Either side takes twice as long when the scheduler places the three processes badly.
        lab.size(21, quick=1),
        partial(time_pipe, lab.sandboxed("cat")),
        partial(time_pipe, lab.command("cat")),
    )
    return Row("1 GiB through `run -- cat`", inside, ("`cat`", outside), at_most(1.5))


def _compile(lab: Lab) -> Row:
    project, files = lab.workspace / "project", lab.size(12, quick=4)
    answer = c_project.generate(project, files)
    # On the command line, these beat the caller's variables, which only one side would inherit.
    make = ("make", "--silent", "--jobs=1", f"--directory={project}", "CC=cc", "CPPFLAGS=")

    def time_build(build: Command) -> float:
        c_project.clean(project)
        seconds = build.time()
        expect("the built program's output", lab.command(project / "program").output(), answer)
        return seconds

    inside, outside = medians(
        lab.size(7, quick=1),
        partial(time_build, lab.sandboxed(*make)),
        partial(time_build, lab.command(*make)),
    )
    return Row(f"compiling {files} C files", inside, ("outside", outside), at_most(1.05))


def _unpack(lab: Lab) -> Row:
    archive, tree = lab.workspace / "small.tar", lab.workspace / "small"
    files = lab.size(20_000, quick=500)
    with tarfile.open(archive, "w") as tar:
        for number in range(files):
            member = tarfile.TarInfo(f"{tree.name}/{number // 100}/{number}.txt")
            member.size = 100 + number % 2000
            tar.addfile(member, io.BytesIO(b"x" * member.size))
    # Root's tar would also set each file's owner, and only outside.
    unpack = ("tar", "--extract", "--no-same-owner", "--no-same-permissions", f"--file={archive}")

    def time_unpack(tar: Command) -> float:
        # Neither side pays for writing out what the other has left.
        os.sync()
        seconds = tar.time()
        expect("the number of files", sum(1 for _ in tree.glob("*/*.txt")), files)
        shutil.rmtree(tree)
        return seconds

    inside, outside = medians(
        lab.size(9, quick=1),
        partial(time_unpack, lab.sandboxed(*unpack)),
        partial(time_unpack, lab.command(*unpack)),
    )
    archive.unlink()
    name = f"unpacking {files:,} small files (goal: 1.1x)"
    return Row(name, inside, ("outside", outside), at_most(1.5))
