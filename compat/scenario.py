"""What a scenario is made of."""

import glob
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from compat.downloads import Download
from compat.home import SYSTEM_PATH
from compat.lab import Lab


@dataclass(frozen=True)
class Known:
    """A difference that docs/compatibility.md lists. One that goes away fails the suite too."""

    reason: str
    # A pattern in the output inside, so that a failure for another reason is not excused.
    sign: str
    # Flags with which the step must then do the same as outside.
    remedy: Sequence[str] = ()


@dataclass(frozen=True)
class Step:
    """One `tideyard run` of a bash script in the project. It builds on the steps before it."""

    name: str
    script: str
    # A pattern in stdout, which shows that it has done its job outside.
    prints: str
    # For `--allow-host`. With none, the servers are out of reach outside too.
    hosts: Sequence[str] = ()
    # It never runs in a sandbox: the user carries on from what the steps before it have left.
    on_host: bool = False
    known: Known | None = None


@dataclass(frozen=True)
class Scenario:
    name: str
    # Installs the tools, makes the project in the given directory, and works on it for a while.
    prepare: Callable[[Lab, Path], None]
    steps: Sequence[Step]
    # Programs or absolute globs, and the Debian package that has each.
    needs: Mapping[str, str] = field(default_factory=dict)
    downloads: Sequence[Download] = ()
    # What runs on the host during the steps.
    service: Callable[[Lab], AbstractContextManager[None]] = lambda _: nullcontext()

    def missing_packages(self) -> list[str]:
        def is_there(need: str) -> bool:
            found = glob.glob(need) if need[0] == "/" else shutil.which(need, path=SYSTEM_PATH)
            return bool(found)

        needs = {"git": "git", **self.needs}
        return sorted({package for need, package in needs.items() if not is_there(need)})
