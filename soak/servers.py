"""The servers under test, and the home, the image and the TLS mock that they share."""

import json
import os
import re
import secrets
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from bench import https_mock, usage
from bench.failure import Failure, expect
from bench.lab import Lab
from soak import image
from soak.client import PATIENCE, wait_until

SECRET = "SOAK_KEY"
# The templates of the config file.
ON_IMAGE, OFFLINE = "on-image", "offline"


class Server:
    def __init__(self, argv: list[str], env: dict[str, str], log: Path) -> None:
        self.token = f"e2b_{secrets.token_hex(20)}"
        self.name = log.stem
        self._argv, self._env, self._log = argv, env | {"TIDEYARD_TOKEN": self.token}, log
        self._start()

    @property
    def pid(self) -> int:
        return self._process.pid

    def _start(self) -> None:
        with self._log.open("wb") as errors:
            self._process = subprocess.Popen(
                [*self._argv, "--listen=0"], env=self._env, stdout=errors, stderr=errors
            )

    def await_port(self) -> None:
        def address() -> re.Match[str] | None:
            return re.search(r"listening on http://\S+:(\d+)\S*\s", self._log.read_text())

        wait_until(lambda: address() or self._process.poll() is not None, f"{self.name} to start")
        if not (found := address()):
            raise Failure(f"{self.name} did not start: {self._log.read_text()}")
        self.port = int(found[1])

    def restart(self) -> None:
        """After a SIGKILL, which none of its processes may outlast."""
        family = usage.family(self.pid)
        self.kill()
        wait_until(lambda: not any(map(_is_alive, family)), "a killed server's processes to end")
        self._start()
        self.await_port()

    def stop(self) -> None:
        self._process.terminate()
        expect(f"the exit code of {self.name}", self._process.wait(PATIENCE), 0)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        if "panicked" in (log := self._log.read_text()):
            raise Failure(log)


def _is_alive(pid: int) -> bool:
    try:
        return (usage.PROC / f"{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@dataclass(frozen=True)
class Stage:
    home: Path
    env: dict[str, str]
    mock_port: int
    mcp: Server
    serve: Server
    # A second `serve`, which one client at a time kills. The first must last, to show its growth.
    restarted: Server
    restarting: threading.Lock = field(default_factory=threading.Lock)

    @property
    def servers(self) -> tuple[Server, ...]:
        return self.mcp, self.serve, self.restarted

    def tideyard(self, *arguments: str) -> None:
        _tideyard(self.env, *arguments)


def _tideyard(env: dict[str, str], *arguments: str) -> None:
    argv = [os.environ["TIDEYARD_BIN"], *arguments]
    result = subprocess.run(argv, env=env, capture_output=True, text=True, timeout=PATIENCE)
    if result.returncode:
        raise Failure(f"tideyard {' '.join(arguments)} failed: {result.stderr}")


@contextmanager
def open_stage(mcp_flags: list[str]) -> Iterator[Stage]:
    binary = os.environ["TIDEYARD_BIN"]
    with ExitStack() as stack:
        top = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="soak-", dir="/var/tmp")))
        home, config = top / "home", top / "config.toml"
        (home / "project").mkdir(parents=True)
        port, certificate = stack.enter_context(
            https_mock.serving(Lab(Path(binary), None, False, top))
        )
        env = {
            "HOME": str(home),
            "PATH": "/usr/local/bin:/usr/bin:/bin",
            "SSL_CERT_FILE": str(certificate),
            SECRET: https_mock.KEY,
        }
        config.write_text(
            f"[templates.{ON_IMAGE}]\nimage = {json.dumps(image.save(top / 'image.tar'))}\n"
            f"[templates.{OFFLINE}]\nnetwork = false\n"
        )
        # What has subordinate ids for its owners, an ordinary user cannot remove by other means.
        stack.callback(_tideyard, env, "clean", "--sandboxes", "--images")

        def start(name: str, command: str, *flags: str) -> Server:
            common = f"--config={config}", f"--secret={SECRET}@localhost:{port}"
            server = Server([binary, command, *common, *flags], env, top / f"{name}.log")
            stack.callback(server.kill)
            server.await_port()
            return server

        mcp = start("mcp", "mcp", f"--workspace={home}/project", *mcp_flags)
        stage = Stage(home, env, port, mcp, start("serve", "serve"), start("restarted", "serve"))
        yield stage
        for server in stage.servers:
            server.stop()
