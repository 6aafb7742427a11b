"""Child processes, with less overhead than `subprocess` adds."""

import os
import shutil
import signal
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from bench.failure import Failure, expect


@dataclass(frozen=True)
class Command:
    """`argv` starts with a path, so that no search of `PATH` is timed."""

    argv: Sequence[str]
    env: Mapping[str, str]

    def output(self) -> str:
        with Process(self) as process:
            return process.stdout.read().decode()

    def time(self) -> float:
        """Seconds from the spawn to the exit, which must be silent and successful."""
        start = time.perf_counter()
        output = self.output()
        seconds = time.perf_counter() - start
        expect(f"the output of {self.name}", output, "")
        return seconds

    @property
    def name(self) -> str:
        return os.path.basename(self.argv[0])


def find_program(name: str) -> str:
    if path := shutil.which(name):
        return path
    raise Failure(f"{name} is not installed")


class Process:
    """Has pipes for stdin and stdout, as under an agent. Leaving the block demands exit code 0."""

    def __init__(self, command: Command, stdin: int | None = None) -> None:
        self._name = command.name
        self._errors = os.memfd_create("stderr")
        (its_input, our_output), (our_input, its_output) = os.pipe(), os.pipe()
        self.stdin = os.fdopen(our_output, "wb", buffering=0)
        self.stdout = os.fdopen(our_input, "rb")
        streams = (its_input if stdin is None else stdin, its_output, self._errors)
        try:
            self.pid = os.posix_spawn(
                command.argv[0],
                list(command.argv),
                command.env,
                file_actions=[(os.POSIX_SPAWN_DUP2, fd, to) for to, fd in enumerate(streams)],
                setsigdef=[signal.SIGPIPE],
            )
        finally:
            os.close(its_input)
            os.close(its_output)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.stdin.close()
        if error_type:
            os.kill(self.pid, signal.SIGKILL)
        try:
            code = self._wait()
            if code != 0 and not error_type:
                raise self._failure(f"exited with {code}")
        finally:
            self.stdout.close()
            os.close(self._errors)

    def send_line(self, line: str) -> None:
        self.stdin.write(line.encode() + b"\n")

    def read_line(self) -> bytes:
        if line := self.stdout.readline():
            return line
        raise self._failure("ended without an answer")

    def _wait(self) -> int:
        try:
            return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        except BaseException:
            os.kill(self.pid, signal.SIGKILL)
            raise

    def _failure(self, what: str) -> Failure:
        errors = os.pread(self._errors, 1 << 16, 0).decode(errors="replace").strip()
        return Failure(f"{self._name} {what}: {errors[-300:] or 'no message'}")
