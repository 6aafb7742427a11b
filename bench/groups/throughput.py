"""What the sandbox costs work that takes a while."""

import os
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
