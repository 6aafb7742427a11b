"""Where measurements happen: a git workspace, and the caller's environment with its own XDG_*."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from bench.process import Command, find_program

# Has no account and owns no files, so nothing on the machine needs setting up.
SPARE_ID = 60123
XDG_KINDS = ("CACHE", "CONFIG", "DATA", "STATE")


@dataclass(frozen=True)
class Lab:
    binary: Path
    baseline: Path | None
    quick: bool
    directory: Path
    own_home: bool = False

    @property
    def workspace(self) -> Path:
        return self.directory / "workspace"

    def xdg(self, kind: str) -> Path:
        return self.directory / kind.lower()

    def size(self, full: int, *, quick: int) -> int:
        return quick if self.quick else full

    def command(self, program: str | Path, *arguments: str | Path) -> Command:
        # A proxy would take traffic off loopback, and GIT_DIR would lead git out of the workspace.
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.upper().endswith("_PROXY") and not name.startswith(("GIT_", "TIDEYARD_"))
        }
        env |= {f"XDG_{kind}_HOME": str(self.xdg(kind)) for kind in XDG_KINDS}
        env["PWD"] = str(self.workspace)
        if self.own_home:
            env["HOME"] = str(self.directory / "home")
        return Command([find_program(str(program)), *map(str, arguments)], env)

    def sandboxed(self, *argv: str | Path, flags: tuple[str, ...] = ()) -> Command:
        return self.command(self.binary, "run", *flags, "--", *argv)

    @contextmanager
    def as_spare_user(self) -> Iterator["Lab"]:
        """For root. This process changes its own ids, so no `setpriv` is timed."""
        lab = replace(self, directory=self.directory.with_name("spare"), own_home=True)
        lab.directory.mkdir(exist_ok=True)
        os.chown(lab.directory, SPARE_ID, SPARE_ID)
        with ExitStack() as stack:
            stack.enter_context(chdir(lab.directory))
            stack.callback(os.setgroups, os.getgroups())
            stack.callback(os.setresgid, *os.getresgid())
            stack.callback(os.setresuid, *os.getresuid())
            os.setgroups([])
            os.setresgid(SPARE_ID, SPARE_ID, SPARE_ID)
            # The saved id is our way back. Children lose it at exec.
            os.setresuid(SPARE_ID, SPARE_ID, 0)
            _enter_workspace(lab)
            yield lab


@contextmanager
def open_lab(binary: Path, baseline: Path | None, *, quick: bool) -> Iterator[Lab]:
    with tempfile.TemporaryDirectory(prefix="tideyard-bench-") as name:
        top = Path(name).resolve()
        top.chmod(0o755)
        lab = Lab(
            binary=_install(binary, top / "tideyard"),
            baseline=_install(baseline, top / "baseline") if baseline else None,
            quick=quick,
            directory=top / "caller",
        )
        with chdir(top):
            _enter_workspace(lab)
            yield lab


def _install(binary: Path, copy: Path) -> Path:
    """Any user can run the copy, and a build in the meantime leaves it alone."""
    shutil.copyfile(binary, copy)
    copy.chmod(0o755)
    return copy


def _enter_workspace(lab: Lab) -> None:
    for directory in (lab.workspace, lab.directory / "home"):
        directory.mkdir(parents=True, exist_ok=True)
    os.chdir(lab.workspace)
    (lab.workspace / "README").write_text("A project.\n")
    identity = ("-c", "user.name=Bench", "-c", "user.email=bench@example.test")
    for step in (["init"], ["add", "README"], ["commit", "--allow-empty", "--message=Start"]):
        git = lab.command("git", *identity, *step)
        # The caller's settings could sign the commit or run hooks.
        Command(git.argv, {**git.env, "GIT_CONFIG_GLOBAL": os.devnull}).output()
