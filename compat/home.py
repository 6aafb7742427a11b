"""An ordinary user's throw-away home, and that user's commands."""

import os
import signal
import subprocess
import tempfile
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from bench.failure import Failure

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
USER = "dev"
# When root starts the suite. It has no account on the machine, and owns no files.
SPARE_ID = 60124
COMMAND_TIMEOUT = 600
# With a fixed date, a commit has the same id outside and inside.
PRELUDE = "set -euo pipefail; export GIT_{AUTHOR,COMMITTER}_DATE=2020-01-01T00:00:00Z\n"


@dataclass(frozen=True)
class Outcome:
    code: int
    stdout: str
    stderr: str

    def __str__(self) -> str:
        return f"exit code {self.code}\n{self.stdout[-3000:]}{self.stderr[-3000:]}".rstrip()


def shell(script: str) -> list[str]:
    return ["bash", "-c", PRELUDE + textwrap.dedent(script)]


class Home:
    """A relative path starts at the home."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.uid, self.gid = (os.geteuid(), os.getegid()) if os.geteuid() else (SPARE_ID, SPARE_ID)
        self.env = {
            "HOME": str(path),
            "LANG": "C.UTF-8",
            "LOGNAME": USER,
            "PATH": f"{path}/.local/bin:{SYSTEM_PATH}",
            "SHELL": "/bin/bash",
            "USER": USER,
        }

    def project(self, name: str) -> Path:
        return self.mkdir(f"src/{name}")

    def mkdir(self, path: str | Path) -> Path:
        path = self.path / path
        if not path.is_dir():
            self.mkdir(path.parent)
            path.mkdir()
            os.chown(path, self.uid, self.gid)
        return path

    def write(self, path: str | Path, text: str, mode: int = 0o644) -> Path:
        """Appends, since a tool's settings and its credentials often share a file."""
        path = self.path / path
        self.mkdir(path.parent)
        with path.open("a") as file:
            file.write(textwrap.dedent(text).lstrip("\n"))
        os.chown(path, self.uid, self.gid)
        path.chmod(mode)
        return path

    def write_all(self, directory: str | Path, files: Mapping[str, str]) -> None:
        for name, text in files.items():
            self.write(Path(directory, name), text)

    def install(self, source: Path, target: str | Path, *, follow_links: bool = False) -> Path:
        """Copies a file or a tree, as an installer would unpack it."""
        target = self.path / target
        self.mkdir(target.parent)
        subprocess.run(["cp", "-RL" if follow_links else "-RH", source, target], check=True)
        subprocess.run(["chown", "-hR", f"{self.uid}:{self.gid}", target], check=True)
        return target

    def prepend_path(self, directory: str | Path) -> None:
        self.env["PATH"] = f"{self.path / directory}:{self.env['PATH']}"

    def sh(self, script: str, cwd: str | Path = ".") -> str:
        """A part of the set-up, which must succeed."""
        outcome = self.run(shell(script), cwd)
        if outcome.code != 0:
            raise Failure(f"this failed: {textwrap.dedent(script).strip()}\n{outcome}")
        return outcome.stdout.strip()

    def run(self, argv: Sequence[str], cwd: str | Path = ".") -> Outcome:
        # A daemon that the command leaves would hold a pipe open.
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            with self.start(argv, cwd, stdout=stdout, stderr=stderr) as process:
                try:
                    process.wait(COMMAND_TIMEOUT)
                except subprocess.TimeoutExpired:
                    stderr.write(f"not finished after {COMMAND_TIMEOUT} s\n".encode())
            return Outcome(process.returncode, _read(stdout), _read(stderr))

    @contextmanager
    def start(
        self,
        argv: Sequence[str],
        cwd: str | Path = ".",
        *,
        env: Mapping[str, str] | None = None,
        stdin: int = subprocess.DEVNULL,
        stdout: int | IO[bytes] | None = None,
        stderr: int | IO[bytes] | None = None,
    ) -> Iterator[subprocess.Popen[bytes]]:
        """Leaving the block kills its process group."""
        with subprocess.Popen(
            argv,
            cwd=self.path / cwd,
            env={**self.env, **(env or {})},
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            user=self.uid,
            group=self.gid,
            extra_groups=None if os.geteuid() else [],
            start_new_session=True,
        ) as process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def _read(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
