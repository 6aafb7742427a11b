"""The machine that the scenarios see: a user, a home and some servers, all in one directory."""

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from bench.failure import Failure
from compat import credentials, namespaces
from compat.home import USER, Home
from compat.registries import GIT, HOSTS, Registries
from compat.server import Server

SERVICE_TIMEOUT = 60
GIT_CONFIG = """
    [user]
    name = Dev Eloper
    email = dev@example.test
    [init]
    defaultBranch = main
    [credential]
    helper = store
"""


class Lab:
    """To be made in the suite's own namespaces."""

    def __init__(self, top: Path, binary: Path) -> None:
        self.top = top
        # The checkout may be closed to the user.
        self.binary = Path(shutil.copy(binary, top / "tideyard"))
        # All that a step can change is in here.
        self._state = top / "state"
        self._state.mkdir()
        self.home = Home(self._state / "home")
        self.home.mkdir(".").chmod(0o700)
        # The files of other machines, which no sandbox sees.
        self.remote = self.home.mkdir(self._state / "remote")
        self.registries = Registries(top / "www")
        self._replace_system_files()
        self.home.write(".gitconfig", GIT_CONFIG)
        credentials.plant(self.home)
        namespaces.set_online(True)
        Server(self.registries, self.remote, self.home)

    def _replace_system_files(self) -> None:
        home = self.home
        self._add_account("/etc/passwd", home.uid, f"{home.gid}::{home.path}:/bin/bash")
        self._add_account("/etc/group", home.gid, "")
        self._replace("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n")
        self._replace("/etc/resolv.conf", "nameserver 127.0.0.1\n")
        self._replace(
            "/etc/hosts",
            f"127.0.0.1 localhost {socket.gethostname()}\n{namespaces.SERVERS} {' '.join(HOSTS)}\n",
        )
        # The machine's own daemons have their sockets in these two.
        self.empty("/run")
        self.empty("/tmp").chmod(0o1777)
        home.env["XDG_RUNTIME_DIR"] = str(home.mkdir(f"/run/user/{home.uid}"))

    def _add_account(self, path: str, number: int, rest: str) -> None:
        """Java and ssh take the home from here, and the first entry for a name or number counts."""
        self._replace(path, f"{USER}:x:{number}:{rest}\n{Path(path).read_text()}")

    def _replace(self, path: str, text: str) -> None:
        """Covers a file of the machine's, in the suite's mount namespace alone."""
        copy = self.top / path.replace("/", "_")
        copy.write_text(text)
        namespaces.bind(copy, path)

    def empty(self, path: str) -> Path:
        """The same for a directory."""
        directory = self.top / path.replace("/", "_")
        directory.mkdir()
        namespaces.bind(directory, path)
        return Path(path)

    def publish(self, name: str, files: Mapping[str, str]) -> str:
        """Puts a repository with the tag v1 on the git server, and returns its URL."""
        self.home.write_all(self.remote / name, files)
        self.home.sh(
            f"""
            git init -q && git add -A && git commit -qm 'First version' && git tag v1
            git clone -q --bare . ../{name}.git
            """,
            self.remote / name,
        )
        return f"http://{GIT}/{name}.git"

    @contextmanager
    def undoing_changes(self) -> Iterator[None]:
        """So that nothing works inside only because it has just been done outside."""
        saved = self.top / "saved"
        subprocess.run(["cp", "-a", "--reflink=auto", self._state, saved], check=True)
        yield
        self._state.rename(self.top / "used")
        saved.rename(self._state)

    @contextmanager
    def serving(self, script: str, address: str, port: int) -> Iterator[None]:
        """Runs a daemon as the user, from the time when it accepts connections."""
        namespaces.set_online(True)
        log, deadline = self.top / "service.log", time.monotonic() + SERVICE_TIMEOUT
        argv = ["bash", "-c", f"exec {script}"]
        with log.open("wb") as errors, self.home.start(argv, self.remote, stderr=errors) as daemon:
            while not _accepts(address, port):
                if daemon.poll() is not None or time.monotonic() > deadline:
                    raise Failure(f"{script} did not start: {log.read_text()}")
                time.sleep(0.1)
            yield
            daemon.terminate()
            daemon.wait(SERVICE_TIMEOUT)

    @contextmanager
    def watching_home(self) -> Iterator[list[str]]:
        """Yields a list that ends up with what changed, but for projects and Tideyard's store."""
        changed: list[str] = []
        stamp = self.top / "stamp"
        stamp.touch()
        yield changed
        skipped = ["(", "-path", "./src", "-o", "-name", "tideyard", ")", "-prune"]
        find = [
            "find",
            ".",
            *skipped,
            "-o",
            "!",
            "-type",
            "d",
            "-newer",
            os.fspath(stamp),
            "-print",
        ]
        changed += subprocess.check_output(find, cwd=self.home.path, text=True).splitlines()


def _accepts(address: str, port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((address, port)) == 0
