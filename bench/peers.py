"""Other sandboxes, each set up to run `true` with a writable workspace and no network."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bench.failure import Failure
from bench.lab import Lab
from bench.process import Command
from bench.rows import Row, Target
from bench.sampling import Sampler, medians

# Where scripts/bench installs them.
FETCHED = Path(__file__).resolve().parents[1] / "target/peers"
# Links into /usr on most systems.
USR_ALIASES = [path for path in ("/bin", "/sbin", "/lib", "/lib64") if os.path.exists(path)]


@dataclass(frozen=True)
class Peer:
    name: str
    program: str | Path
    arguments: Callable[[Lab], list[str]]

    def describe(self, lab: Lab) -> str:
        try:
            first_line = self._command(lab, "--version").output().strip().partition("\n")[0]
            return f"{self.name} {first_line.split()[-1]}"
        except (Failure, OSError):
            return f"no {self.name}"

    def compare(
        self, lab: Lab, measure: str, ours: Sampler, rounds: int, target: Target | None = None
    ) -> Row:
        """Sets `ours` beside one run of this peer, or beside the reason why it cannot run."""
        try:
            theirs = self._command(lab, *self.arguments(lab), "--", "true")
            theirs.time()
        except (Failure, OSError) as error:
            (alone,) = medians(rounds, ours)
            return Row(measure, alone, target=target, skipped=f"no {self.name}: {error}")
        our_time, their_time = medians(rounds, ours, theirs.time)
        return Row(measure, our_time, (self.name, their_time), target)

    def _command(self, lab: Lab, *arguments: str) -> Command:
        if isinstance(self.program, Path):
            try:
                self.program.stat()
            except PermissionError:
                raise Failure("this user cannot reach target/peers") from None
            except FileNotFoundError:
                log = f"target/peers/{self.name}.log"
                raise Failure(f"it did not install; see {log}, and remove that to retry") from None
        return lab.command(self.program, *arguments)


def _bubblewrap(lab: Lab) -> list[str]:
    arguments = ["--unshare-all", "--ro-bind", "/usr", "/usr", "--ro-bind", "/etc", "/etc"]
    for path in USR_ALIASES:
        is_link = os.path.islink(path)
        arguments += (
            ["--symlink", os.readlink(path), path] if is_link else ["--ro-bind", path, path]
        )
    arguments += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    return [*arguments, "--bind", str(lab.workspace), str(lab.workspace)]


def _sandlock(lab: Lab) -> list[str]:
    readable = [word for path in ("/usr", "/etc", *USR_ALIASES) for word in ("-r", path)]
    return ["run", *readable, "-w", str(lab.workspace)]


def _srt(lab: Lab) -> list[str]:
    settings = {
        "network": {"allowedDomains": [], "deniedDomains": []},
        "filesystem": {"denyRead": [], "allowWrite": [str(lab.workspace)], "denyWrite": []},
    }
    path = lab.directory / "srt.json"
    path.write_text(json.dumps(settings))
    return ["--settings", str(path)]


BUBBLEWRAP = Peer("bubblewrap", "bwrap", _bubblewrap)
SANDLOCK = Peer("sandlock", FETCHED / "bin/sandlock", _sandlock)
SRT = Peer("srt", FETCHED / "node_modules/.bin/srt", _srt)
# A gateway for MCP servers, which only `groups.wrap` runs.
SUPERGATEWAY = Peer("supergateway", FETCHED / "node_modules/.bin/supergateway", lambda _: [])
# A proxy that ends TLS, which only `groups.secrets` runs.
MITMPROXY = Peer("mitmproxy", FETCHED / "mitmproxy/bin/mitmdump", lambda _: [])
PEERS = (BUBBLEWRAP, SANDLOCK, SRT, SUPERGATEWAY, MITMPROXY)
