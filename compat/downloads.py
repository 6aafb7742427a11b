"""Real programs and packages, from the registries that whoever runs the suite has configured.

This is the only part of the suite that uses the machine's network.
"""

import hashlib
import json
import shutil
import subprocess
import sys
from abc import ABC, abstractmethod
from pathlib import Path

from bench.failure import Failure
from compat.home import SYSTEM_PATH

STORE = Path(__file__).resolve().parents[1] / "target/compat"


class Download(ABC):
    """A directory that is filled once, and kept until the packages that it names change."""

    def __init__(self, *packages: str) -> None:
        self.packages = packages
        digest = hashlib.sha256(" ".join(packages).encode()).hexdigest()
        self.path = STORE / f"{type(self).__name__.lower()}-{digest[:12]}"

    def fetch(self) -> None:
        finished = self.path.with_suffix(".finished")
        if finished.exists():
            return
        print(f"compat: fetching {', '.join(self.packages)}", file=sys.stderr)
        shutil.rmtree(self.path, ignore_errors=True)
        self.path.mkdir(parents=True)
        self._fill()
        finished.touch()

    @abstractmethod
    def _fill(self) -> None: ...

    def _run(self, *argv: str | Path) -> str:
        if not shutil.which(argv[0]):
            raise Failure(f"needs {argv[0]} on PATH, to fetch {self.packages[0]}")
        done = subprocess.run(argv, cwd=self.path, capture_output=True, text=True)
        if done.returncode != 0:
            raise Failure(f"could not fetch {', '.join(self.packages)}: {done.stderr[-300:]}")
        return done.stdout


class Wheels(Download):
    """With their dependencies, for the system's Python."""

    def _fill(self) -> None:
        python = shutil.which("python3", path=SYSTEM_PATH) or "python3"
        pip = (sys.executable, "-m", "pip", "--python", python)
        self._run(*pip, "download", "--only-binary=:all:", *self.packages)


class NpmPackages(Download):
    """Without their dependencies, which have to be named."""

    def _fill(self) -> None:
        self._run("npm", "pack", *self.packages)


class Crates(Download):
    """Each is `NAME@VERSION`, and has no dependencies."""

    def _fill(self) -> None:
        pins = (it.split("@") for it in self.packages)
        (self.path / "Cargo.toml").write_text(
            'package = { name = "wanted", edition = "2021" }\nlib.path = "lib.rs"\nworkspace = {}\n'
            + "".join(f'dependencies.{name} = "={version}"\n' for name, version in pins)
        )
        for package in json.loads(self._run("cargo", "metadata", "--format-version=1"))["packages"]:
            if package["source"]:
                # Cargo unpacks registry/cache/SOURCE/CRATE.crate into registry/src/SOURCE/CRATE.
                crate, source, _, registry = Path(package["manifest_path"]).parents[:4]
                shutil.copy(registry / "cache" / source.name / f"{crate.name}.crate", self.path)


class Rustup(Download):
    """Links to the rustup and the toolchain that build Tideyard."""

    def _fill(self) -> None:
        rustc = Path(self._run("rustup", "which", "rustc").strip())
        host = self._run(rustc, "--print=host-tuple").strip()
        (self.path / f"stable-{host}").symlink_to(rustc.parents[1])
        (self.path / "rustup").symlink_to(shutil.which("rustup") or "rustup")


class CondaPrefix(Download):
    """For programs whose makers publish them on their own sites, and in no package registry."""

    def _fill(self) -> None:
        channel = ("--override-channels", "--channel=conda-forge")
        # Without this, micromamba refuses a directory that exists.
        (self.path / "conda-meta").mkdir()
        self._run("micromamba", "install", "--yes", "--prefix", self.path, *channel, *self.packages)
        # A copy is to look like an unpacked release, and not like a conda environment.
        shutil.rmtree(self.path / "conda-meta")
